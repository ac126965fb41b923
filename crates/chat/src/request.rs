//! What a caller asks for.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rekindle_dialect::{Message, Role, ShapeLimit};
use rekindle_engine::Request;
use rekindle_handoff::{Context, Source};
use serde_json::{Map, Value, json};

use crate::tools::Tools;
use crate::{Constraint, Error, Result, Tool, ToolChoice};

const MAX_MESSAGES: usize = 16_384;
/// Claude Code starts its system prompt with such a line. It differs between conversations and means nothing to a model.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Clone, Default)]
pub struct ChatRequest {
    pub messages: Vec<Message>,
    /// With none, the tools of the `context` are offered.
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// `None` allows several calls in a reply if the model was trained on calls.
    pub parallel_tool_calls: Option<bool>,
    /// What a reply that calls no tool must match.
    pub constraint: Option<Constraint>,
    /// `none` turns reasoning off, and any other turns it on.
    pub reasoning_effort: Option<String>,
    /// Further variables for the chat template, such as `enable_thinking`.
    pub template_variables: Map<String, Value>,
    pub ending: Ending,
    /// What the messages go on from.
    pub context: Option<Context>,
    /// Sampling, limits, stops and the cache salt. The prompt and the grammar are filled in.
    pub settings: Request,
    /// Once set, it ends a search of the context's files.
    pub interrupt: Option<Arc<AtomicBool>>,
}

/// How a prompt ends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Ending {
    /// With the start of the assistant's turn.
    #[default]
    NewTurn,
    /// Inside the last message, which is the assistant's.
    ContinueFinalMessage,
    /// After the last message.
    AsItIs,
}

impl Ending {
    /// From vLLM's request fields of these names.
    pub fn from_flags(continue_final_message: Option<bool>, add_generation_prompt: Option<bool>) -> Self {
        match (continue_final_message, add_generation_prompt) {
            (Some(true), _) => Self::ContinueFinalMessage,
            (_, Some(false)) => Self::AsItIs,
            _ => Self::NewTurn,
        }
    }
}

impl ChatRequest {
    /// Its messages and tools, to be stored as a context.
    pub fn into_source(self) -> Result<Source> {
        let messages = checked_messages(self.messages)?.into_iter().map(|message| json!(message)).collect();
        Ok(Source::conversation(messages, Tools::resolve(self.tools, &self.tool_choice, false)?.offered)?)
    }
}

/// Checks the limits on `messages`, and drops a billing header.
pub(crate) fn checked_messages(mut messages: Vec<Message>) -> Result<Vec<Message>> {
    if !(1..=MAX_MESSAGES).contains(&messages.len()) {
        return Err(Error::invalid("messages", format!("must have 1 to {MAX_MESSAGES} entries")));
    }
    if messages.iter().map(|message| message.tool_calls.len()).sum::<usize>() > MAX_MESSAGES {
        return Err(Error::invalid("messages", format!("may have at most {MAX_MESSAGES} tool calls")));
    }
    let mut limit = ShapeLimit::default();
    for (index, message) in messages.iter().enumerate() {
        for (at, call) in message.tool_calls.iter().enumerate() {
            let field = || format!("messages[{index}].tool_calls[{at}].function.arguments");
            limit.check(call.arguments.as_bytes()).map_err(|reason| Error::invalid(field(), reason))?;
        }
    }
    let first = &mut messages[0];
    if first.role == Role::System && first.content.starts_with(BILLING_HEADER) {
        first.content = first.content.split_once('\n').map_or("", |(_, rest)| rest.trim_start_matches('\n')).to_owned();
        if first.content.is_empty() && messages.len() > 1 {
            messages.remove(0);
        }
    }
    Ok(messages)
}
