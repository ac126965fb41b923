//! From a request's conversation to the tokens of its prompt.

use std::mem::take;

use rekindle_engine::{Model, Prefix};
use rekindle_handoff::{Context, Prompt, Source};
use rekindle_models::Conversation;
use serde::Deserialize;
use serde_json::{Value, json};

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
    reasoning_effort: Option<String>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
}

pub struct Chat {
    pub prefix: Option<Prefix>,
    pub prompt: Vec<u32>,
    /// How many of the prompt's first tokens are a context's.
    pub shared_tokens: usize,
    pub tools: Tools,
    pub thinking: Thinking,
    /// The reply goes on from text that the client wrote.
    pub continues: bool,
    /// What that text has of the answer, which is all of it but its reasoning.
    pub begun_answer: String,
}

impl Chat {
    /// The messages go on from a `context`, if one is given with the request's salt.
    pub fn read(
        body: &JsonBody,
        model: &Model,
        dialect: &Dialect,
        context: Option<(&Context, Option<String>)>,
    ) -> Result<Self> {
        let fields: ConversationFields = body.parse()?;
        let mut messages = read_messages(fields.messages)?;
        let own_tools = context.as_ref().map_or(&[][..], |(context, _)| context.source().tools());
        // A model that was not trained on calls repeats one without end, if it may.
        let tools = body.parse::<ToolFields>()?.resolve(own_tools, dialect.native_calls.is_some())?;
        let mut begun_reply = String::new();
        let continues = fields.continue_final_message == Some(true);
        if continues {
            let last = messages.pop_if(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
            let reason = "needs a last message from the assistant, with no tool calls";
            begun_reply = last.ok_or_else(|| ApiError::invalid("continue_final_message", reason))?.content;
        }

        let mut variables = fields.chat_template_kwargs.unwrap_or_default();
        if let Some(effort) = fields.reasoning_effort {
            variables.entry("enable_thinking").or_insert((effort != "none").into());
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        let later = Conversation {
            variables,
            add_generation_prompt: continues || fields.add_generation_prompt != Some(false),
            ..Conversation::new(Vec::new())
        };
        let too_long = |error| ApiError::from(error).with_param("messages");
        model.check_text_fits("the conversation", &begun_reply).map_err(too_long)?;
        let (prefix, mut prompt, shared_tokens, text) = match context {
            Some((context, cache_salt)) => {
                let later = Conversation { messages: as_json(messages), tools: tools.offered.clone(), ..later };
                let Prompt { prefix, tokens, shared_tokens, .. } = context.continued(later, cache_salt)?;
                let text = model.tokenizer.decode(&tokens, true);
                (prefix, tokens, shared_tokens, text)
            }
            None => {
                let (template, conversation) =
                    (model.chat_template()?, dialect.arrange(messages, &tools.offered, later));
                let text = template.render(&conversation).map_err(unusable)?;
                model.check_text_fits("the conversation", &text).map_err(too_long)?;
                (None, template.encode(&model.tokenizer, &conversation).map_err(unusable)?, 0, text)
            }
        };
        prompt.extend(model.tokenizer.encode_text(&begun_reply).map_err(unusable)?);
        let (thinking, begun_answer) = dialect.after_prefill(&text, &begun_reply);
        Ok(Self { prefix, prompt, shared_tokens, tools, thinking, continues, begun_answer: begun_answer.to_owned() })
    }
}

/// The messages and tools of a request that makes a context of them.
pub fn stored_conversation(body: &JsonBody) -> Result<Source> {
    let messages = read_messages(body.parse::<ConversationFields>()?.messages)?;
    Ok(Source::conversation(as_json(messages), body.parse::<ToolFields>()?.resolve(&[], false)?.offered)?)
}

impl Dialect {
    /// Puts `messages` and `tools` into `conversation`, in a form that the template does not drop or refuse.
    fn arrange(&self, messages: Vec<Message>, tools: &[Value], conversation: Conversation) -> Conversation {
        let (messages, tools) = match self.native_calls {
            Some(CallFormat::Hermes) => (messages, tools.to_vec()),
            Some(CallFormat::Llama) => (one_call_each(messages), tools.to_vec()),
            None => (tool_prompt::spell_out(messages, tools, self.takes_system_message), Vec::new()),
        };
        Conversation { messages: as_json(messages), tools, ..conversation }
    }

    /// The same for a conversation that starts with a stored context, which may have come from anywhere.
    pub fn arrange_stored(&self, mut conversation: Conversation) -> rekindle_handoff::Result<Conversation> {
        let unusable = |reason| rekindle_handoff::Error::invalid("messages", format!("cannot be used: {reason}"));
        let (messages, tools) = (take(&mut conversation.messages), take(&mut conversation.tools));
        let messages = serde_json::from_value(messages.into()).map_err(|error| unusable(error.to_string()))?;
        let messages = read_messages(messages).map_err(|error| unusable(error.into_message()))?;
        Ok(self.arrange(messages, &tools, conversation))
    }
}

fn as_json(messages: Vec<Message>) -> Vec<Value> {
    messages.into_iter().map(|message| json!(message)).collect()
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
