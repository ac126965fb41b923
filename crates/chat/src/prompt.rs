//! From a request's conversation to the tokens of its prompt.

use rekindle_dialect::{Dialect, Role};
use rekindle_engine::Model;
use rekindle_handoff::Prompt;
use rekindle_models::{ChatTemplate, Conversation, ENABLE_THINKING, ReasoningFormat, Tags, Thinking};
use serde_json::json;

use crate::request::checked_messages;
use crate::tools::Tools;
use crate::{ChatRequest, Ending, Error, Result, Tool};

pub(crate) struct ChatPrompt {
    pub prompt: Prompt,
    pub tools: Tools,
    pub thinking: Thinking,
    /// The reply goes on from text that the client wrote.
    pub continues: bool,
    /// What that text has of the answer, which is all of it but its reasoning.
    pub begun_answer: String,
}

impl ChatPrompt {
    pub fn of(request: ChatRequest, model: &Model, dialect: &Dialect) -> Result<Self> {
        let ChatRequest { messages, mut tools, context, ending, template_variables: mut variables, .. } = request;
        let mut messages = checked_messages(messages)?;
        if let Some(context) = context.as_ref().filter(|_| tools.is_empty()) {
            tools = context.source().tools().iter().cloned().map(Tool::from_definition).collect();
        }
        // A model that was not trained on calls repeats one without end, if it may.
        let parallel = request.parallel_tool_calls.unwrap_or(dialect.has_native_calls());
        let tools = Tools::resolve(tools, &request.tool_choice, parallel)?;
        let mut begun_reply = String::new();
        let continues = ending == Ending::ContinueFinalMessage;
        if continues {
            let last = messages.pop_if(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
            let reason = "needs a last message from the assistant, with no tool calls";
            begun_reply = last.ok_or_else(|| Error::invalid("continue_final_message", reason))?.content;
        }

        if let Some(effort) = request.reasoning_effort {
            variables.entry(ENABLE_THINKING).or_insert((effort != "none").into());
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        if needs_thinking_off(model, &begun_reply) {
            variables.insert(ENABLE_THINKING.to_owned(), false.into());
        }
        let conversation = Conversation {
            tools: tools.offered.clone(),
            variables,
            add_generation_prompt: ending != Ending::AsItIs,
            ..Conversation::new(Vec::new())
        };
        model.check_text_fits("the conversation", &begun_reply)?;
        let mut prompt = match context {
            Some(context) => {
                let messages = messages.into_iter().map(|message| json!(message)).collect();
                context.continued(Conversation { messages, ..conversation }, request.settings.cache_salt)?
            }
            None => {
                let (template, conversation) = (model.chat_template()?, dialect.arrange(model, messages, conversation));
                model.check_text_fits("the conversation", &template.render(&conversation)?)?;
                let tokens = template.encode(&model.tokenizer, &conversation)?;
                Prompt { tokens, ..Prompt::default() }
            }
        };
        let thinking = model.reasoning().thinking_after(&model.tokenizer, &prompt.tokens);
        let added_text = match (model.reasoning(), thinking) {
            // The prompt has the opening tag already.
            (ReasoningFormat::Tags(Tags { open, .. }), Thinking::Begun) => {
                begun_reply.trim_start().strip_prefix(open.spelling).map_or(&*begun_reply, str::trim_start)
            }
            _ => &begun_reply,
        };
        let (thinking, begun_answer) = after_prefill(model.reasoning(), thinking, &begun_reply);
        prompt.tokens.extend(model.tokenizer.encode_text(added_text)?);
        Ok(Self { prompt, tools, thinking, continues, begun_answer: begun_answer.to_owned() })
    }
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
