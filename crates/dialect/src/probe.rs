//! What a chat template can express, found by trying it.

use rekindle_models::{ChatTemplate, Conversation, ENABLE_THINKING, REASONING_EFFORT, ReasoningFormat, Tokenizer};
use serde_json::{Map, Value, json};

use crate::format::{self, CallFormat, GRANITE_3, HERMES, LFM2, MODEL_ID};

/// The variable in which SmolLM3's first template, which many GGUF files have, takes tools in place of `tools`.
pub(crate) const XML_TOOLS: &str = "xml_tools";
/// The values of `reasoning_effort` that OpenAI and Anthropic have, from the lowest.
pub(crate) const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];
const CALL_ID: &str = "probe0000";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ToolSupport {
    /// The template describes tools, and writes earlier calls and their results.
    Full(&'static CallFormat),
    /// The template describes tools but drops earlier calls, as those of SmolLM3, Granite 3 and LFM2 do.
    DescribesOnly(&'static CallFormat),
    /// The template ignores tools, or has a format that is not known. The tool prompt stands in.
    #[default]
    None,
}

/// Where a template looks for the reasoning of an earlier reply.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ReasoningPlace {
    /// In `reasoning_content`, or nowhere.
    #[default]
    Usual,
    Field(&'static str),
    /// In a `thinking` part of the content, as Mistral's does.
    Part,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Abilities {
    pub tools: ToolSupport,
    pub reasoning: ReasoningPlace,
    pub takes_system_message: bool,
    /// Others drop later system messages, refuse them, or move them to the top, where they would spoil the cache.
    pub keeps_system_messages_in_place: bool,
    /// It refuses two messages of the user with no answer between them.
    pub insists_on_turns: bool,
    /// It puts the tool prompt's tags around a result by itself.
    pub tags_results: bool,
    pub takes_several_calls: bool,
    /// Gemma 4's writes it after the calls' results, and then ends the turn that the model should go on with.
    pub misplaces_text_before_calls: bool,
    /// Mistral Nemo's leaves it out unless the last message is the user's.
    pub loses_system_message: bool,
    /// It refuses a tool that has none.
    pub needs_descriptions: bool,
    /// Which of the [`EFFORTS`] it knows.
    pub efforts: [bool; EFFORTS.len()],
}

impl Abilities {
    pub fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let probe = Probe(template);
        let tools = probe.tool_support(tokenizer);
        let plain = |roles: &[&str]| probe.render(roles.iter().copied().map(message).collect(), None);
        let is_in_place = |rendered: Option<String>, before: &str| {
            rendered.is_some_and(|text| text.split_once(before).is_some_and(|(_, rest)| rest.contains("probe-system")))
        };
        let after_result = probe.render([tool_round(calling(1)), vec![message("system")]].concat(), Some(tool()));
        let mut remarking = calling(1);
        remarking["content"] = "probe-remark".into();
        let undescribed = json!({"type": "function", "function": {"name": "probe", "parameters": parameters()}});
        Self {
            tools,
            reasoning: probe.reasoning_place(),
            takes_system_message: is_in_place(plain(&["system", "user"]), ""),
            keeps_system_messages_in_place: is_in_place(
                plain(&["user", "assistant", "system", "user"]),
                "probe-assistant",
            ) && (!matches!(tools, ToolSupport::Full(_))
                || is_in_place(after_result, "probe-result")),
            insists_on_turns: plain(&["user", "user"]).is_none(),
            tags_results: plain(&["user", "assistant", "tool"])
                .is_some_and(|text| text.contains("<tool_response>\nprobe-tool\n</tool_response>")),
            misplaces_text_before_calls: probe.render(tool_round(remarking), Some(tool())).is_some_and(|text| {
                text.split_once("probe-result").is_some_and(|(_, rest)| rest.contains("probe-remark"))
            }),
            loses_system_message: probe
                .render([vec![message("system")], tool_round(calling(1))].concat(), Some(tool()))
                .is_some_and(|text| !text.contains("probe-system")),
            takes_several_calls: probe.shows(tool_round(calling(2)), "probe-argument-1"),
            efforts: EFFORTS.map(|effort| probe.knows_effort(effort)),
            needs_descriptions: probe.render(vec![message("user")], Some(undescribed)).is_none(),
        }
    }
}

struct Probe<'a>(&'a ChatTemplate);

impl Probe<'_> {
    /// `None` if the template refuses them.
    fn render(&self, messages: Vec<Value>, tool: Option<Value>) -> Option<String> {
        let variables = Map::from_iter(tool.iter().map(|tool| (XML_TOOLS.to_owned(), json!([tool]))));
        self.0.render(&Conversation { tools: Vec::from_iter(tool), variables, ..Conversation::new(messages) }).ok()
    }

    fn shows(&self, messages: Vec<Value>, text: &str) -> bool {
        self.render(messages, Some(tool())).is_some_and(|rendered| rendered.contains(text))
    }

    fn tool_support(&self, tokenizer: &Tokenizer) -> ToolSupport {
        let dense = |text: &str| text.split_whitespace().collect::<String>();
        let rendered = dense(&self.render(tool_round(calling(1)), Some(tool())).unwrap_or_default());
        let has = |text: &str| rendered.contains(&dense(text));
        let is_written = |format: &&CallFormat| {
            let head = [format.open, format.before_calls, format.before_name, "probe", format.after_name].concat();
            has(&head.replace(MODEL_ID, CALL_ID))
        };
        let is_in_vocabulary = |format: &&CallFormat| tokenizer.added_token_id(format.open).is_some();
        let found = match (has("probe-description") && has("probe-result"), has("probe-argument")) {
            (false, _) => None,
            (true, true) => format::ALL.into_iter().find(is_written).map(ToolSupport::Full),
            (true, false) if has(&[HERMES.open, r#"{"name":"#].concat()) => Some(ToolSupport::DescribesOnly(&HERMES)),
            (true, false) => [&GRANITE_3, &LFM2].into_iter().find(is_in_vocabulary).map(ToolSupport::DescribesOnly),
        };
        found.unwrap_or(ToolSupport::None)
    }

    fn knows_effort(&self, effort: &str) -> bool {
        // gpt-oss's template prints any word, but the model was trained on three.
        if matches!(self.0.reasoning(), ReasoningFormat::Harmony(_)) {
            return matches!(effort, "low" | "medium" | "high");
        }
        let variables =
            Map::from_iter([(ENABLE_THINKING.into(), true.into()), (REASONING_EFFORT.into(), effort.into())]);
        self.0.render(&Conversation { variables, ..Conversation::new(vec![message("user")]) }).is_ok()
    }

    fn reasoning_place(&self) -> ReasoningPlace {
        let shows = |key: &str, value: Value| {
            let mut reply = calling(1);
            reply[key] = value;
            self.shows(tool_round(reply), "probe-thought")
        };
        let part = json!([{"type": "thinking", "thinking": "probe-thought"}]);
        match ["reasoning_content", "reasoning", "thinking"].into_iter().find(|key| shows(key, "probe-thought".into()))
        {
            Some("reasoning_content") => ReasoningPlace::Usual,
            Some(key) => ReasoningPlace::Field(key),
            // A template that does not know parts may print the list as it is.
            None if shows("content", part) && self.0.source().contains("[THINK]") => ReasoningPlace::Part,
            None => ReasoningPlace::Usual,
        }
    }
}

fn message(role: &str) -> Value {
    json!({"role": role, "content": format!("probe-{role}")})
}

fn parameters() -> Value {
    json!({"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]})
}

fn tool() -> Value {
    let function = json!({"name": "probe", "description": "probe-description", "parameters": parameters()});
    json!({"type": "function", "function": function})
}

/// A reply with so many calls.
fn calling(count: usize) -> Value {
    let function = |index| json!({"name": "probe", "arguments": {"x": format!("probe-argument-{index}")}});
    let calls = (0..count).map(|index| json!({"id": CALL_ID, "type": "function", "function": function(index)}));
    json!({"role": "assistant", "content": "", "tool_calls": Value::from_iter(calls)})
}

fn tool_round(reply: Value) -> Vec<Value> {
    vec![message("user"), reply, json!({"role": "tool", "tool_call_id": CALL_ID, "content": "probe-result"})]
}
