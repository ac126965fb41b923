//! From a request's conversation to the tokens of its prompt.

use rekindle_engine::Model;
use rekindle_models::Conversation;
use serde::Deserialize;
use serde_json::json;

use super::dialect::{CallFormat, Dialect, Thinking};
use super::messages::{Message, Role, WireMessage, read_messages};
use super::tool_prompt;
use super::tools::{ToolFields, Tools};
use crate::body::JsonBody;
use crate::error::{ApiError, Result};
use crate::wire::Object;

#[derive(Deserialize)]
struct ConversationFields {
    messages: Vec<WireMessage>,
    chat_template_kwargs: Option<Object>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
}

pub struct Chat {
    pub prompt: Vec<u32>,
    pub tools: Tools,
    pub thinking: Thinking,
    /// The reply goes on from text that the client wrote.
    pub continues: bool,
}

impl Chat {
    pub fn read(body: &JsonBody, model: &Model, dialect: &Dialect) -> Result<Self> {
        let fields: ConversationFields = body.parse()?;
        let mut messages = read_messages(fields.messages)?;
        let tools = body.parse::<ToolFields>()?.resolve()?;
        let mut begun_reply = String::new();
        let continues = fields.continue_final_message == Some(true);
        if continues {
            let last = messages.pop_if(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
            let reason = "needs a last message from the assistant, with no tool calls";
            begun_reply = last.ok_or_else(|| ApiError::invalid("continue_final_message", reason))?.content;
        }

        let (messages, template_tools) = match dialect.native_calls {
            Some(CallFormat::Hermes) => (messages, tools.offered.clone()),
            Some(CallFormat::Llama) => (one_call_each(messages), tools.offered.clone()),
            None => (tool_prompt::spell_out(messages, &tools.offered, dialect.takes_system_message), Vec::new()),
        };
        let conversation = Conversation {
            messages: messages.into_iter().map(|message| json!(message)).collect(),
            tools: template_tools,
            variables: fields.chat_template_kwargs.unwrap_or_default(),
            add_generation_prompt: continues || fields.add_generation_prompt != Some(false),
        };

        let template = model.chat_template()?;
        let text = template.render(&conversation).map_err(unusable)? + &begun_reply;
        model
            .check_text_fits("the conversation", &text)
            .map_err(|error| ApiError::from(error).with_param("messages"))?;
        let mut prompt = template.encode(&model.tokenizer, &conversation).map_err(unusable)?;
        prompt.extend(model.tokenizer.encode_text(&begun_reply).map_err(unusable)?);
        Ok(Self { prompt, tools, thinking: dialect.thinking_after(&text), continues })
    }
}

fn unusable(error: rekindle_models::Error) -> ApiError {
    ApiError::invalid("messages", format!("cannot be used: {error}"))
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
