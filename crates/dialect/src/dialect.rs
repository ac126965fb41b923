//! What a model's chat template can express, found by trying it, and conversations rewritten to suit that.

use rekindle_engine::Model;
use rekindle_models::{ChatTemplate, Conversation, Marker};
use serde_json::{Map, Value, json};

use super::call_format::{CALL_CLOSE, CALL_OPEN, CallFormat};
use super::message::{Message, Role};
use super::tool_prompt;

/// The special tokens with which Granite 3, Gemma 4 and Mistral start a call in a format of their own.
const OTHER_CALL_TOKENS: [&str; 3] = ["<|tool_call|>", "<|tool_call>", "[TOOL_CALLS]"];
/// In a system message, it makes SmolLM3's template leave out all that it would add there, the tools included.
const SYSTEM_OVERRIDE: &str = "/system_override";
/// The variable in which SmolLM3's first template, which many GGUF files have, takes tools in place of `tools`.
const XML_TOOLS: &str = "xml_tools";

#[derive(Clone, Copy, PartialEq, Eq)]
enum ToolSupport {
    /// The template describes tools, and writes earlier calls and their results.
    Full(CallFormat),
    /// The template describes tools and asks for Hermes' format, but drops earlier calls. SmolLM3's does.
    DescribesOnly,
    /// The template ignores tools, or has a format that the server cannot read. The tool prompt stands in.
    None,
}

#[derive(Clone, Copy)]
pub struct Dialect {
    tools: ToolSupport,
    takes_system_message: bool,
    /// The template puts the tool prompt's tags around a result by itself. Qwen3.5's then keeps the reasoning before it.
    tags_results: bool,
    /// The template drops them, or refuses them as Qwen3.5's does.
    lacks_later_system_messages: bool,
    /// The engine leaves special tokens out of the text unless it is told to keep them.
    pub has_special_call_tags: bool,
    /// Under the tool prompt, it would start a call that the client could only get as garbled content.
    pub other_call_token: Option<u32>,
}

impl Dialect {
    pub fn of(model: &Model) -> Self {
        let template = model.chat_template().ok();
        let special_token = |spelling| Marker::new(spelling, &model.tokenizer).special_token;
        let tools = template.map_or(ToolSupport::None, tool_support);
        let shows_system_message = |roles: &[&str]| template.and_then(|template| shows_system_message(template, roles));
        Self {
            tools,
            takes_system_message: shows_system_message(&["system", "user"]) == Some(true),
            tags_results: template.is_some_and(tags_results),
            lacks_later_system_messages: shows_system_message(&["user", "assistant", "system", "user"]) != Some(true),
            has_special_call_tags: [CALL_OPEN, CALL_CLOSE].into_iter().any(|tag| special_token(tag).is_some()),
            other_call_token: OTHER_CALL_TOKENS
                .into_iter()
                .find_map(special_token)
                .filter(|_| tools == ToolSupport::None),
        }
    }

    /// Whether the model is asked for calls in the format that it was trained on.
    pub fn has_native_calls(&self) -> bool {
        self.tools != ToolSupport::None
    }

    /// The tool prompt asks for Hermes' format.
    pub fn call_format(&self) -> CallFormat {
        match self.tools {
            ToolSupport::Full(format) => format,
            ToolSupport::DescribesOnly | ToolSupport::None => CallFormat::Hermes,
        }
    }

    /// Puts `messages` and `tools` into `conversation`, in a form that the template does not drop or refuse.
    pub fn arrange(&self, _: &Model, mut messages: Vec<Message>, mut conversation: Conversation) -> Conversation {
        let tools = &std::mem::take(&mut conversation.tools)[..];
        if self.lacks_later_system_messages {
            messages = one_system_message(messages);
        }
        let overrides_system = |first: &Message| first.role == Role::System && first.content.contains(SYSTEM_OVERRIDE);
        let (messages, tools) = match self.tools {
            ToolSupport::Full(CallFormat::Hermes) => (messages, tools.to_vec()),
            ToolSupport::Full(CallFormat::Llama) => (one_call_each(messages), tools.to_vec()),
            ToolSupport::DescribesOnly if !messages.first().is_some_and(overrides_system) => {
                conversation.variables.extend((!tools.is_empty()).then(|| (XML_TOOLS.to_owned(), tools.into())));
                (tool_prompt::spell_out_calls(messages, tool_prompt::as_trained, false), tools.to_vec())
            }
            ToolSupport::DescribesOnly | ToolSupport::None => {
                let messages = tool_prompt::spell_out_calls(messages, Value::to_string, self.tags_results);
                (tool_prompt::describe_tools(messages, tools, self.takes_system_message), Vec::new())
            }
        };
        Conversation { messages: messages.iter().map(for_template).collect(), tools, ..conversation }
    }
}

fn for_template(message: &Message) -> Value {
    let mut json = json!(message);
    for call in json.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        call["type"] = "function".into();
        let arguments = &mut call["function"]["arguments"];
        if let Ok(object) = serde_json::from_str(arguments.as_str().unwrap_or_default()) {
            *arguments = Value::Object(object);
        }
    }
    json
}

fn tool_support(template: &ChatTemplate) -> ToolSupport {
    let parameters =
        json!({"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]});
    let function = json!({"name": "probe", "description": "probe-description", "parameters": parameters});
    let call = json!({"id": "probe0000", "type": "function", "function": {"name": "probe", "arguments": {"x": "probe-argument"}}});
    let messages = vec![
        json!({"role": "user", "content": "Hello"}),
        json!({"role": "assistant", "content": "", "tool_calls": [call]}),
        json!({"role": "tool", "tool_call_id": "probe0000", "content": "probe-result"}),
    ];
    let tools = vec![json!({"type": "function", "function": function})];
    let variables = Map::from_iter([(XML_TOOLS.to_owned(), tools.clone().into())]);
    let rendered =
        template.render(&Conversation { tools, variables, ..Conversation::new(messages) }).unwrap_or_default();

    let dense = |text: &str| text.split_whitespace().collect::<String>();
    let has = |text: &str| dense(&rendered).contains(&dense(text));
    let written_format = [(CallFormat::Hermes, CALL_OPEN), (CallFormat::Llama, "")]
        .into_iter()
        .find(|(format, tag)| has(&format!(r#"{tag}{}{{"x""#, format.head("probe"))));
    match written_format {
        _ if !has("probe-description") => ToolSupport::None,
        Some((format, _)) if has("probe-result") => ToolSupport::Full(format),
        None if !has("probe-argument") && has(&format!(r#"{CALL_OPEN}{{"name":"#)) => ToolSupport::DescribesOnly,
        _ => ToolSupport::None,
    }
}

fn tags_results(template: &ChatTemplate) -> bool {
    let message = |role| json!({"role": role, "content": format!("probe-{role}")});
    let rendered = template.render(&Conversation::new(["user", "assistant", "tool"].map(message).into()));
    rendered.is_ok_and(|rendered| rendered.contains(&tool_prompt::tagged_result("probe-tool")))
}

/// Whether the system message among messages of these `roles` reaches the prompt. `None` if the template refuses them.
fn shows_system_message(template: &ChatTemplate, roles: &[&str]) -> Option<bool> {
    let messages = roles.iter().map(|role| json!({"role": role, "content": format!("probe-{role}")})).collect();
    template.render(&Conversation::new(messages)).ok().map(|rendered| rendered.contains("probe-system"))
}

/// Joins the system messages at the start, and makes any later one the user's.
fn one_system_message(messages: Vec<Message>) -> Vec<Message> {
    let mut arranged: Vec<Message> = Vec::new();
    for message in messages {
        match &mut arranged[..] {
            _ if message.role != Role::System => arranged.push(message),
            [] => arranged.push(message),
            [first] if first.role == Role::System => first.content.extend(["\n\n", &message.content]),
            _ => arranged.push(Message { role: Role::User, ..message }),
        }
    }
    arranged
}

/// Llama's templates refuse a message with several calls.
fn one_call_each(messages: Vec<Message>) -> Vec<Message> {
    let split = |mut message: Message| {
        let later = message.tool_calls.split_off(message.tool_calls.len().min(1));
        let alone = |call| Message { role: Role::Assistant, tool_calls: vec![call], ..Message::default() };
        std::iter::once(message).chain(later.into_iter().map(alone))
    };
    messages.into_iter().flat_map(split).collect()
}
