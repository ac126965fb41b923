//! Chat templates: conversations to tokens, as `apply_chat_template` makes them.

mod frame;
mod jinja;
mod tojson;

use std::fmt;
use std::sync::Arc;

use minijinja::Environment;
use serde_json::{Map, Value, json};

pub use self::frame::{Frame, Seam};
pub use self::tojson::python_json;
use crate::tokenizer::Marks;
use crate::{Error, Result, Tokenizer};

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// What a template renders. All of it is users' text, which never becomes a special token.
#[derive(Debug, Clone)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Whether to end with the start of the assistant's turn.
    pub add_generation_prompt: bool,
}

impl Conversation {
    /// A conversation without tools, for the assistant to answer.
    pub fn new(messages: Vec<Value>) -> Self {
        Self { messages, tools: Vec::new(), variables: Map::new(), add_generation_prompt: true }
    }
}

/// A compiled chat template. Use it only with the tokenizer that it was made for.
pub struct ChatTemplate {
    source: String,
    environment: Environment<'static>,
    marks: Arc<Marks>,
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
        let template = Self { source: tool_use.to_owned(), environment, marks };
        template.refuse_assembled_tokens()?;
        Ok(template)
    }

    /// The Jinja source. Where a model has a separate template for tools, it is that one.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The prompt's tokens. Only the template's own control tokens become tokens, and in assistant messages also the
    /// tags that are not special, such as `<think>`.
    pub fn encode(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Vec<u32>> {
        self.marks.encode(tokenizer, &self.render_marked(conversation)?)
    }

    /// The prompt as text, for people. Tokenizing it would turn users' spellings of special tokens into tokens.
    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        Ok(self.marks.remove(&self.render_marked(conversation)?))
    }

    fn render_marked(&self, conversation: &Conversation) -> Result<String> {
        let Conversation { messages, tools, variables, add_generation_prompt } = conversation;
        let plain = |value| jinja::value(value, &str::to_owned);
        let messages = messages.iter().map(|message| match message["role"].as_str() {
            Some("assistant") => jinja::value(message, &|text| self.marks.mark_tags(text)),
            _ => plain(message),
        });
        let none = || minijinja::Value::from(());
        let fixed = [
            ("messages", messages.collect()),
            ("tools", if tools.is_empty() { none() } else { tools.iter().map(plain).collect() }),
            ("add_generation_prompt", (*add_generation_prompt).into()),
        ];
        let variables = variables.iter().map(|(name, value)| (name.as_str(), plain(value)));
        let context = minijinja::Value::from_pairs([("documents", none())].into_iter().chain(variables).chain(fixed));

        let template = self.environment.get_template(if tools.is_empty() { DEFAULT } else { TOOL_USE });
        match template.and_then(|template| template.render(context)) {
            Ok(rendered) => Ok(self.marks.settle(rendered)),
            Err(error) => Err(match jinja::refusal(&error) {
                Some(reason) => Error::TemplateRefused(jinja::one_line(reason, &self.marks)),
                None => Error::TemplateFailed(jinja::describe(&error, &self.marks)),
            }),
        }
    }

    /// A control token that a template puts together from parts has no mark, and would reach the model as text.
    fn refuse_assembled_tokens(&self) -> Result<()> {
        let turns = ["user", "assistant", "user"].map(|role| json!({"role": role, "content": "Hello"}));
        let rendered = self.render_marked(&Conversation::new(turns.into())).unwrap_or_default();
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
