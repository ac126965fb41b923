//! Chat templates: conversations to tokens, as `apply_chat_template` makes them.

mod ending;
mod final_message;
mod frame;
mod harmony;
mod jinja;
mod source;
mod switches;
mod tojson;
mod value;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use minijinja::Environment;
use serde_json::{Map, Value, json};

use self::ending::NewEnding;
use self::final_message::OpenEnd;
pub use self::frame::{Frame, Seam};
pub use self::harmony::CONSTRAINED_JSON;
pub(crate) use self::source::TemplateSource;
use self::switches::TextSwitches;
pub use self::tojson::python_json;
pub use self::value::spelled;
use crate::tokenizer::Marks;
use crate::{Error, ReasoningFormat, Result, Tags, Thinking, Tokenizer};

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// The variable with which a request turns reasoning on or off.
pub const ENABLE_THINKING: &str = "enable_thinking";
pub const REASONING_EFFORT: &str = "reasoning_effort";

/// What a template renders. All of it is users' text, which never becomes a special token.
#[derive(Debug, Clone)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Whether to end with the start of the assistant's turn.
    pub add_generation_prompt: bool,
    /// Ends inside the last message instead, for the model to go on with it.
    pub continue_final_message: bool,
    /// Gives `strftime_now` a date that never changes, so that the tokens, and with them their KV, outlast the day.
    pub has_fixed_date: bool,
    /// A tag that a user or a tool has spelled stays text in the assistant's later messages, which may quote it.
    pub keeps_quoted_tags: bool,
}

impl Conversation {
    /// A conversation without tools, for the assistant to answer.
    pub fn new(messages: Vec<Value>) -> Self {
        Self {
            messages,
            tools: Vec::new(),
            variables: Map::new(),
            add_generation_prompt: true,
            continue_final_message: false,
            has_fixed_date: false,
            keeps_quoted_tags: false,
        }
    }
}

/// A compiled chat template. Use it only with the tokenizer that it was made for.
pub struct ChatTemplate {
    source: String,
    environment: Environment<'static>,
    marks: Arc<Marks>,
    switches: TextSwitches,
    reasoning: ReasoningFormat,
    /// Turns thinking off where the template does not obey `enable_thinking`.
    thinking_off: NewEnding,
    /// The same for a conversation with tools, where that differs.
    thinking_off_with_tools: Option<NewEnding>,
    expects_reasoning: bool,
    opens_reasoning: bool,
}

impl ChatTemplate {
    /// Compiles a Jinja template.
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        Self::with_tool_variant(source, source, tokenizer)
    }

    /// `tool_use` renders the conversations that have tools.
    pub(crate) fn with_tool_variant(default: &str, tool_use: &str, tokenizer: &Tokenizer) -> Result<Self> {
        if default.trim().is_empty() {
            return Err(Error::Template("it is empty".into()));
        }
        let marks = Arc::new(Marks::new(tokenizer, &[default, tool_use])?);
        let unusable = |error: minijinja::Error| Error::Template(jinja::describe(&error, &marks));
        let mut environment = jinja::environment().map_err(unusable)?;
        for (name, source) in [(DEFAULT, default), (TOOL_USE, tool_use)] {
            environment.add_template_owned(name, jinja::portable(&marks.mark_source(source))).map_err(unusable)?;
        }
        for (name, spelling) in tokenizer.named_tokens() {
            environment.add_global(*name, marks.mark_source(spelling));
        }
        let both = [default, tool_use].concat();
        let mut template = Self {
            source: tool_use.to_owned(),
            environment,
            marks,
            switches: TextSwitches::of(&both),
            reasoning: ReasoningFormat::detect(&both, tokenizer),
            thinking_off: NewEnding::default(),
            thinking_off_with_tools: None,
            expects_reasoning: false,
            opens_reasoning: false,
        };
        template.refuse_assembled_tokens()?;
        template.probe_thinking_switch();
        Ok(template)
    }

    /// How the model's replies set their reasoning apart.
    pub fn reasoning(&self) -> ReasoningFormat {
        self.reasoning
    }

    /// Whether the template switches reasoning, asks for it, or takes it out of earlier replies. Granite 4 has the
    /// tags in its vocabulary, for example, but was not trained to reason.
    pub fn expects_reasoning(&self) -> bool {
        self.expects_reasoning
    }

    /// Whether its generation prompt ends inside a reasoning block while thinking is on, as Qwen3.5's does.
    pub fn opens_reasoning(&self) -> bool {
        self.opens_reasoning
    }

    /// The Jinja source. Where a model has a separate template for tools, it is that one.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The prompt's tokens. Only the template's own control tokens become tokens, and in assistant messages also the
    /// tags that are not special, such as `<think>`.
    pub fn encode(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Vec<u32>> {
        self.encode_checked(tokenizer, conversation, |_| Ok(()))
    }

    /// The same, unless `check` refuses the prompt's text, as it may one that is too long to tokenize.
    pub fn encode_checked<E: From<Error>>(
        &self,
        tokenizer: &Tokenizer,
        conversation: &Conversation,
        check: impl FnOnce(&str) -> Result<(), E>,
    ) -> Result<Vec<u32>, E> {
        let rendered = self.render_marked(conversation, "")?;
        check(&self.marks.remove(&rendered))?;
        Ok(self.marks.encode(tokenizer, &rendered)?)
    }

    /// The prompt as text, for people. Tokenizing it would turn users' spellings of special tokens into tokens.
    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        Ok(self.marks.remove(&self.render_marked(conversation, "")?))
    }

    /// Lets the control tokens in `text` be tokens in any message, as if the template had written them. It is for
    /// Rekindle's own words, never for users'.
    pub fn markup(&self, text: &str) -> String {
        self.marks.mark_source(text)
    }

    /// `seam` is the [`Seam`] that the conversation holds, or else empty.
    fn render_marked(&self, conversation: &Conversation, seam: &str) -> Result<String> {
        if !conversation.continue_final_message {
            return self.render_whole(conversation, seam);
        }
        let end = OpenEnd::default();
        end.cut(self.render_whole(&end.mark(conversation), seam)?)
    }

    fn render_whole(&self, conversation: &Conversation, seam: &str) -> Result<String> {
        let Conversation { messages, tools, variables, add_generation_prompt, has_fixed_date, .. } = conversation;
        let plain = |value| value::from_json(value, &str::to_owned);
        let mut quoted = HashSet::new();
        let messages = messages.iter().map(|message| match message["role"].as_str() {
            Some("assistant") => value::from_json(message, &|text| self.marks.mark_tags(text, &quoted)),
            role => {
                if conversation.keeps_quoted_tags && role != Some("system") {
                    quoted.extend(self.marks.unmarked_tags(message["content"].as_str().unwrap_or_default()));
                }
                value::from_json(message, &|text| self.switches.hide_embedded(text, seam))
            }
        });
        let none = || minijinja::Value::from(());
        let fixed = [
            ("messages", messages.collect()),
            ("tools", if tools.is_empty() { none() } else { tools.iter().map(plain).collect() }),
            ("add_generation_prompt", (*add_generation_prompt).into()),
        ];
        let date = has_fixed_date.then(jinja::fixed_clock);
        let skips_reasoning = *add_generation_prompt && variables.get(ENABLE_THINKING).is_some_and(|on| on == false);
        // The harmony format knows no such effort. `enable_thinking` is what turns its reasoning off.
        let is_harmony = matches!(self.reasoning, ReasoningFormat::Harmony(_));
        let is_usable =
            |&(name, value): &(&String, &Value)| !(is_harmony && name == REASONING_EFFORT && value == "none");
        // Granite 3.3, which also wraps its answers, has a name of its own for the switch.
        let wraps_answers = matches!(self.reasoning, ReasoningFormat::Tags(Tags { around_answer: Some(_), .. }));
        let switch = variables.get(ENABLE_THINKING).filter(|_| wraps_answers).map(|on| ("thinking", plain(on)));
        let variables = variables.iter().filter(is_usable).map(|(name, value)| (name.as_str(), plain(value)));
        let context = [("documents", none())].into_iter().chain(switch).chain(variables).chain(date).chain(fixed);
        let context = minijinja::Value::from_pairs(context);

        let thinking_off =
            self.thinking_off_with_tools.as_ref().filter(|_| !tools.is_empty()).unwrap_or(&self.thinking_off);
        let template = self.environment.get_template(if tools.is_empty() { DEFAULT } else { TOOL_USE });
        let rendered = template.and_then(|template| template.render(context)).map(|text| self.switches.restore(&text));
        match rendered.map(|text| if is_harmony { harmony::move_recipients(&text, &self.marks) } else { text }) {
            Ok(rendered) if skips_reasoning => Ok(self.marks.settle(thinking_off.apply(rendered))),
            Ok(rendered) => Ok(self.marks.settle(rendered)),
            Err(error) => Err(match jinja::refusal(&error) {
                Some(reason) => Error::TemplateRefused(jinja::one_line(&self.switches.restore(reason), &self.marks)),
                None => Error::TemplateFailed(jinja::describe(&error, &self.marks)),
            }),
        }
    }

    /// Finds out what `enable_thinking` does in this template, and makes up for what it does not do.
    fn probe_thinking_switch(&mut self) {
        const MESSAGE: &str = "probe-message";
        let probe = |message: &str, enabled: bool| {
            let variables = Map::from_iter([(ENABLE_THINKING.to_owned(), enabled.into())]);
            let conversation = Conversation::new(vec![json!({"role": "user", "content": message})]);
            self.render(&Conversation { variables, has_fixed_date: true, ..conversation }).unwrap_or_default()
        };
        let (on, off) = (probe(MESSAGE, true), probe(MESSAGE, false));
        // Nemotron Nano 2 knows only this switch. Its template takes it out of the message, and ends the prompt otherwise.
        let asked_in_text = probe(&format!("{MESSAGE} /no_think"), false);
        let obeys_text = asked_in_text != off && !asked_in_text.contains("/no_think");
        let for_answer = if on == off && obeys_text && asked_in_text.starts_with(off.trim_end()) {
            asked_in_text
        } else {
            off.clone() + &self.reasoning.answer_prefix(&off)
        };
        // SmolLM3 and Gemma 4 write the switch into the system prompt, which a document's KV then depends on. With
        // thinking off unless it is asked for, questions, decisions and summaries all share that KV.
        if on.split(MESSAGE).next() != off.split(MESSAGE).next() {
            self.environment.add_global(ENABLE_THINKING, false);
        }
        self.thinking_off = NewEnding::between(&off, &for_answer, &self.marks);
        self.thinking_off_with_tools = self.reasoning.call_prefix().and_then(|(of_answer, of_call)| {
            Some(NewEnding::between(&off, &[for_answer.strip_suffix(of_answer)?, of_call].concat(), &self.marks))
        });
        self.opens_reasoning = self.reasoning.thinking_after_text(&on) == Thinking::Begun;
        self.expects_reasoning = on != off || for_answer != off || self.drops_earlier_reasoning();
    }

    fn drops_earlier_reasoning(&self) -> bool {
        let ReasoningFormat::Tags(Tags { open, close, .. }) = self.reasoning else { return false };
        let reply = format!("{}probe-thought{}Hi", open.spelling, close.spelling);
        let turns = [("user", "Hello"), ("assistant", &reply), ("user", "Hello")];
        let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
        self.render(&Conversation::new(messages.into())).is_ok_and(|rendered| !rendered.contains("probe-thought"))
    }

    /// A control token that a template puts together from parts has no mark, and would reach the model as text.
    fn refuse_assembled_tokens(&self) -> Result<()> {
        let turns = ["user", "assistant", "user"].map(|role| json!({"role": role, "content": "Hello"}));
        let rendered = self.render_marked(&Conversation::new(turns.into()), "").unwrap_or_default();
        match self.marks.unmarked_control(&rendered) {
            Some(token) => Err(Error::Template(format!("it builds {token} from parts instead of spelling it out"))),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatTemplate").field("source", &self.source).finish_non_exhaustive()
    }
}
