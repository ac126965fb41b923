//! From a request's conversation to the tokens of its prompt.

use rekindle_dialect::{Message, Role};
use rekindle_engine::Model;
use rekindle_handoff::{Context, Prompt};
use rekindle_models::{ChatTemplate, Conversation, ENABLE_THINKING, REASONING_EFFORT, Thinking};
use serde_json::{Value, json};

use crate::request::checked_messages;
use crate::tools::Tools;
use crate::{ChatRequest, Ending, Error, Result, Tool, prefill};

pub(crate) struct ChatPrompt {
    pub prompt: Prompt,
    pub tools: Tools,
    pub thinking: Thinking,
    /// The reply goes on from text that the client wrote.
    pub continues: bool,
    /// What that text has of the answer, which is all of it but its reasoning.
    pub begun_answer: String,
    /// Users' text has what may be the JSON of a call, which the model may quote.
    pub quotes_calls: bool,
}

impl ChatPrompt {
    pub fn of(request: ChatRequest, model: &Model) -> Result<Self> {
        let dialect = model.dialect();
        let ChatRequest { messages, mut tools, context, ending, template_variables: mut variables, .. } = request;
        let mut messages = checked_messages(messages)?;
        if let Some(context) = context.as_ref().filter(|_| tools.is_empty()) {
            tools = context.source().tools().iter().cloned().map(Tool::from_definition).collect();
        }
        // A model that was not trained on calls repeats one without end, if it may.
        let parallel = request.parallel_tool_calls.unwrap_or(dialect.has_native_calls());
        let tools = Tools::resolve(tools, &request.tool_choice, parallel)?;
        let (continues, reasoning) = (ending == Ending::ContinueFinalMessage, model.reasoning());
        let begun_reply = if continues { final_message(&messages)?.to_owned() } else { String::new() };
        model.check_text_fits("the conversation", &begun_reply)?;
        // It then follows the start of a new turn, and not the template's.
        let is_appended = prefill::has_reasoning(reasoning, &begun_reply);
        messages.pop_if(|_| is_appended);

        if let Some(effort) = request.reasoning_effort {
            variables.entry(ENABLE_THINKING).or_insert((effort != "none").into());
            variables.entry(REASONING_EFFORT).or_insert(effort.into());
        }
        if let Some(Value::String(effort)) = variables.get_mut(REASONING_EFFORT) {
            *effort = dialect.nearest_effort(effort).to_owned();
        }
        // With thinking on, Nemotron Nano 2's template puts the prefill into the block that it opens.
        if continues && !is_appended && model.chat_template().is_ok_and(ChatTemplate::opens_reasoning) {
            variables.entry(ENABLE_THINKING).or_insert(false.into());
        }
        let conversation = Conversation {
            tools: tools.offered.clone(),
            variables,
            add_generation_prompt: ending != Ending::AsItIs,
            continue_final_message: continues && !is_appended,
            ..Conversation::new(Vec::new())
        };
        let users_texts =
            messages.iter().filter(|message| message.role != Role::Assistant).map(|message| &*message.content);
        let quotes_calls = users_texts
            .chain(context.iter().flat_map(Context::texts))
            .any(|text| tools.may_be_called_in(text, dialect.call_format()));
        let mut prompt = match context {
            Some(context) => {
                let messages = messages.into_iter().map(|message| json!(message)).collect();
                context.continued(Conversation { messages, ..conversation }, request.settings.cache_salt)?
            }
            None => {
                let template = model.chat_template()?;
                let fits = |text: &str| model.check_text_fits("the conversation", text).map_err(Error::from);
                let conversation = dialect.arrange(template, messages, conversation);
                let tokens = template.encode_checked(&model.tokenizer, &conversation, fits)?;
                Prompt { tokens, ..Prompt::default() }
            }
        };
        let thinking = reasoning.thinking_after(&model.tokenizer, &prompt.tokens);
        if is_appended {
            prompt.tokens.extend(model.tokenizer.encode_text(prefill::after_prompt(
                reasoning,
                thinking,
                &begun_reply,
            ))?);
        }
        let is_plain_prefill = !is_appended && !begun_reply.trim().is_empty();
        let (thinking, begun_answer) =
            if is_plain_prefill && reasoning.is_reasoning_in(&model.tokenizer, &prompt.tokens, &begun_reply) {
                (Thinking::Continued, "")
            } else {
                prefill::split(reasoning, thinking, &begun_reply)
            };
        Ok(Self { prompt, tools, thinking, continues, begun_answer: begun_answer.to_owned(), quotes_calls })
    }
}

fn final_message(messages: &[Message]) -> Result<&str> {
    let last = messages.last().filter(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    let reason = "needs a last message from the assistant, with no tool calls";
    Ok(&last.ok_or_else(|| Error::invalid("continue_final_message", reason))?.content)
}
