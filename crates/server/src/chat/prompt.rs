//! From a request's conversation to the tokens of its prompt.

use rekindle_engine::{Model, Prefix};
use rekindle_handoff::{Context, Prompt, Source};
use rekindle_models::{ChatTemplate, Conversation, ENABLE_THINKING, ReasoningFormat, Tags, Thinking};
use serde::Deserialize;

use super::dialect::Dialect;
use super::messages::{Role, WireMessage, as_json, read_messages};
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
        let tools = body.parse::<ToolFields>()?.resolve(own_tools, dialect.has_native_calls())?;
        let mut begun_reply = String::new();
        let continues = fields.continue_final_message == Some(true);
        if continues {
            let last = messages.pop_if(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
            let reason = "needs a last message from the assistant, with no tool calls";
            begun_reply = last.ok_or_else(|| ApiError::invalid("continue_final_message", reason))?.content;
        }

        let mut variables = fields.chat_template_kwargs.unwrap_or_default();
        if let Some(effort) = fields.reasoning_effort {
            variables.entry(ENABLE_THINKING).or_insert((effort != "none").into());
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        if needs_thinking_off(model, &begun_reply) {
            variables.insert(ENABLE_THINKING.to_owned(), false.into());
        }
        let later = Conversation {
            variables,
            add_generation_prompt: continues || fields.add_generation_prompt != Some(false),
            ..Conversation::new(Vec::new())
        };
        let too_long = |error| ApiError::from(error).with_param("messages");
        model.check_text_fits("the conversation", &begun_reply).map_err(too_long)?;
        let (prefix, mut prompt, shared_tokens) = match context {
            Some((context, cache_salt)) => {
                let later = Conversation { messages: as_json(messages), tools: tools.offered.clone(), ..later };
                let Prompt { prefix, tokens, shared_tokens, .. } = context.continued(later, cache_salt)?;
                (prefix, tokens, shared_tokens)
            }
            None => {
                let (template, conversation) =
                    (model.chat_template()?, dialect.arrange(messages, &tools.offered, later));
                let text = template.render(&conversation).map_err(unusable)?;
                model.check_text_fits("the conversation", &text).map_err(too_long)?;
                (None, template.encode(&model.tokenizer, &conversation).map_err(unusable)?, 0)
            }
        };
        let thinking = model.reasoning().thinking_after(&model.tokenizer, &prompt);
        let added_text = match (model.reasoning(), thinking) {
            // The prompt has the opening tag already.
            (ReasoningFormat::Tags(Tags { open, .. }), Thinking::Begun) => {
                begun_reply.trim_start().strip_prefix(open.spelling).map_or(&*begun_reply, str::trim_start)
            }
            _ => &begun_reply,
        };
        let (thinking, begun_answer) = after_prefill(model.reasoning(), thinking, &begun_reply);
        prompt.extend(model.tokenizer.encode_text(added_text).map_err(unusable)?);
        Ok(Self { prefix, prompt, shared_tokens, tools, thinking, continues, begun_answer: begun_answer.to_owned() })
    }
}

/// The messages and tools of a request that makes a context of them.
pub fn stored_conversation(body: &JsonBody) -> Result<Source> {
    let messages = read_messages(body.parse::<ConversationFields>()?.messages)?;
    Ok(Source::conversation(as_json(messages), body.parse::<ToolFields>()?.resolve(&[], false)?.offered)?)
}

/// A `prefill` without reasoning is the start of the answer. So it must stand in harmony's final channel, and not in a
/// block that the template opens.
fn needs_thinking_off(model: &Model, prefill: &str) -> bool {
    match model.reasoning() {
        ReasoningFormat::None => false,
        ReasoningFormat::Harmony(_) => !prefill.is_empty(),
        ReasoningFormat::Tags(_) => {
            let (_, answer) = after_prefill(model.reasoning(), Thinking::Begun, prefill);
            let is_all_answer = !answer.is_empty() && answer == prefill;
            is_all_answer && model.chat_template().is_ok_and(ChatTemplate::opens_reasoning)
        }
    }
}

/// Whether a reply that would start with `thinking` reasons after `prefill`, and the part of that which is its answer.
fn after_prefill(format: ReasoningFormat, thinking: Thinking, prefill: &str) -> (Thinking, &str) {
    if prefill.trim().is_empty() {
        return (thinking, "");
    }
    let ReasoningFormat::Tags(Tags { open, close, .. }) = format else { return (Thinking::Never, prefill) };
    match (prefill.split_once(close.spelling), prefill.trim_start().strip_prefix(open.spelling)) {
        (Some((_, answer)), thought) if thought.is_some() || thinking == Thinking::Begun => {
            (Thinking::Never, answer.trim_start())
        }
        (_, Some(thought)) if thought.trim().is_empty() => (Thinking::Begun, ""),
        (_, Some(_)) => (Thinking::Continued, ""),
        _ => (Thinking::Never, prefill),
    }
}

fn unusable(error: rekindle_models::Error) -> ApiError {
    ApiError::invalid("messages", format!("cannot be used: {error}"))
}
