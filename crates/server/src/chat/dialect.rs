//! How a model writes tool calls and reasoning, found by trying its chat template.

use rekindle_engine::Model;
use rekindle_models::{ChatTemplate, Conversation, Tokenizer};
use serde_json::json;

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";
pub const CALL_OPEN: &str = "<tool_call>";
pub const CALL_CLOSE: &str = "</tool_call>";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`, anywhere in a reply.
    Hermes,
    /// A reply that is `{"name": …, "parameters": {…}}`.
    Llama,
}

impl CallFormat {
    /// A call's JSON up to its arguments.
    pub fn head(self, name: &str) -> String {
        let key = match self {
            Self::Hermes => "arguments",
            Self::Llama => "parameters",
        };
        format!(r#"{{"name": {}, "{key}": "#, json!(name))
    }
}

/// Whether a reply starts with a reasoning block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Thinking {
    Never,
    Possible,
    /// The prompt has opened it.
    Begun,
    /// The prompt ends in the middle of its text.
    Continued,
}

#[derive(Clone, Copy)]
pub struct Dialect {
    /// The format in which the template itself writes calls, if it takes tools and that is a known one.
    pub native_calls: Option<CallFormat>,
    pub takes_system_message: bool,
    reasons: bool,
    special_call_markers: bool,
    special_think_markers: bool,
}

impl Dialect {
    pub fn of(model: &Model) -> Self {
        let (template, tokenizer) = (model.chat_template().ok(), &model.tokenizer);
        let any_special = |markers: [&str; 2]| markers.iter().any(|text| special_token(tokenizer, text).is_some());
        Self {
            native_calls: template.and_then(native_calls),
            takes_system_message: template.is_some_and(takes_system_message),
            reasons: tokenizer.token_id(THINK_CLOSE).is_some()
                || template.is_some_and(|template| {
                    [THINK_OPEN, THINK_CLOSE].iter().any(|text| template.source().contains(text))
                }),
            special_call_markers: any_special([CALL_OPEN, CALL_CLOSE]),
            special_think_markers: any_special([THINK_OPEN, THINK_CLOSE]),
        }
    }

    /// The tool prompt asks for Hermes' format.
    pub fn call_format(&self) -> CallFormat {
        self.native_calls.unwrap_or(CallFormat::Hermes)
    }

    /// Whether a reply reasons after `prompt` and then `prefill`, and the part of `prefill` that is already its answer.
    pub fn after_prefill<'a>(&self, prompt: &str, prefill: &'a str) -> (Thinking, &'a str) {
        let thinking = self.thinking_after(prompt);
        let thought = prefill.trim_start().strip_prefix(THINK_OPEN).filter(|_| self.reasons);
        match (prefill.split_once(THINK_CLOSE), thought) {
            (Some((_, answer)), _) if thought.is_some() || thinking == Thinking::Begun => {
                (Thinking::Never, answer.trim_start())
            }
            (_, Some(thought)) if thought.trim().is_empty() => (Thinking::Begun, ""),
            (_, Some(_)) => (Thinking::Continued, ""),
            _ if prefill.trim().is_empty() => (thinking, ""),
            _ => (Thinking::Never, prefill),
        }
    }

    fn thinking_after(&self, prompt: &str) -> Thinking {
        match prompt.trim_end() {
            _ if !self.reasons => Thinking::Never,
            prompt if prompt.ends_with(THINK_OPEN) => Thinking::Begun,
            prompt if prompt.ends_with(THINK_CLOSE) => Thinking::Never,
            _ => Thinking::Possible,
        }
    }

    /// Whether the reply's parser needs markers that the engine hides unless it is told to keep special tokens.
    pub fn has_special_markers(&self, may_call: bool, thinking: Thinking) -> bool {
        (may_call && self.special_call_markers) || (thinking != Thinking::Never && self.special_think_markers)
    }
}

pub fn special_token(tokenizer: &Tokenizer, spelling: &str) -> Option<u32> {
    tokenizer.token_id(spelling).filter(|&id| tokenizer.is_special(id))
}

fn native_calls(template: &ChatTemplate) -> Option<CallFormat> {
    let parameters =
        json!({"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]});
    let function = json!({"name": "probe", "description": "probe-description", "parameters": parameters});
    let call = json!({"id": "probe0000", "type": "function", "function": {"name": "probe", "arguments": {"x": "y"}}});
    let messages = vec![
        json!({"role": "user", "content": "Hello"}),
        json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": "probe0000", "content": "probe-result"}),
    ];
    let tools = vec![json!({"type": "function", "function": function})];
    let rendered = template.render(&Conversation { tools, ..Conversation::new(messages) }).ok()?;

    let dense = |text: &str| text.split_whitespace().collect::<String>();
    let has = |text: &str| dense(&rendered).contains(&dense(text));
    [(CallFormat::Hermes, CALL_OPEN), (CallFormat::Llama, "")]
        .into_iter()
        .find(|(format, tag)| has(&format!(r#"{tag}{}{{"x""#, format.head("probe"))))
        .filter(|_| has("probe-description") && has("probe-result"))
        .map(|(format, _)| format)
}

fn takes_system_message(template: &ChatTemplate) -> bool {
    let messages =
        vec![json!({"role": "system", "content": "probe-system"}), json!({"role": "user", "content": "Hello"})];
    template.render(&Conversation::new(messages)).is_ok_and(|rendered| rendered.contains("probe-system"))
}
