//! One model's way with conversations.

use std::mem::take;

use rekindle_models::{CONSTRAINED_JSON, ChatTemplate, Conversation, Marker, Tokenizer};
use serde_json::{Map, Value, json};

use crate::call_id::{Spelling, short_id};
use crate::format::{self, CallFormat, HARMONY, HERMES};
use crate::message::{Call, Message, Role};
use crate::probe::{Abilities, EFFORTS, ReasoningPlace, ToolSupport, XML_TOOLS};
use crate::{tool_prompt, turns};

/// In a system message, it makes SmolLM3's template leave out all that it would add there, the tools included.
const SYSTEM_OVERRIDE: &str = "/system_override";

/// The default is that of a model without a chat template.
#[derive(Debug, Clone, Copy, Default)]
pub struct Dialect {
    abilities: Abilities,
    /// Under the tool prompt, it would start a call that the client could only get as garbled content.
    pub other_call_token: Option<u32>,
}

impl Dialect {
    pub fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let abilities = Abilities::of(template, tokenizer);
        let others = format::ALL.into_iter().filter(|format| format.open != HERMES.open);
        let mut tokens = others.filter_map(|format| Marker::new(format.open, tokenizer).token);
        Self { abilities, other_call_token: tokens.next().filter(|_| abilities.tools == ToolSupport::None) }
    }

    /// Whether the model is asked for calls in the format that it was trained on.
    pub fn has_native_calls(&self) -> bool {
        self.abilities.tools != ToolSupport::None
    }

    pub fn call_format(&self) -> &'static CallFormat {
        match self.abilities.tools {
            ToolSupport::Full(format) | ToolSupport::DescribesOnly(format) => format,
            ToolSupport::None => &HERMES,
        }
    }

    /// The effort that the template knows and that is nearest to `asked`, or the higher of two. Agents send their own
    /// vendor's efforts, and Qwen3.8's template refuses `high`.
    pub fn nearest_effort<'a>(&self, asked: &'a str) -> &'a str {
        let known = (0..EFFORTS.len()).rev().filter(|&level| self.abilities.efforts[level]);
        let asked_level = EFFORTS.iter().position(|&effort| effort == asked);
        asked_level
            .and_then(|asked| known.min_by_key(|level| level.abs_diff(asked)))
            .map_or(asked, |level| EFFORTS[level])
    }

    /// Whether the model may start a reply with a call's JSON and leave out its tags. SmolLM3 often does, and so do models
    /// that know the tags only from the tool prompt.
    pub fn may_omit_markers(&self) -> bool {
        self.own_result_tag().is_some()
    }

    /// What starts a tool's result, if Rekindle and not the template writes that. A model that was not trained on it may
    /// go on to invent the result.
    pub fn own_result_tag(&self) -> Option<&'static str> {
        let is_full = matches!(self.abilities.tools, ToolSupport::Full(_));
        (!is_full && *self.call_format() == HERMES).then_some(tool_prompt::RESULT_OPEN)
    }

    /// Puts `messages` into `conversation`, and them and its tools into a form that `template` does not drop or refuse.
    pub fn arrange(
        &self,
        template: &ChatTemplate,
        mut messages: Vec<Message>,
        mut conversation: Conversation,
    ) -> Conversation {
        let abilities = &self.abilities;
        let mut tools = Vec::from_iter(take(&mut conversation.tools).into_iter().map(|tool| self.tool_json(tool)));
        let has_tools = !tools.is_empty();
        // In a plain chat, two questions in a row are a person's mistake, which the template's refusal points out.
        let is_of_an_agent =
            has_tools || messages.iter().any(|message| message.is_empty() || !message.tool_calls.is_empty());
        turns::order_results(&mut messages);
        if !abilities.keeps_system_messages_in_place {
            messages = turns::fold_system_messages(messages);
        }
        if !matches!(abilities.tools, ToolSupport::Full(_)) {
            tool_prompt::spell_out_calls(&mut messages, self.call_format(), template);
        } else if !abilities.takes_several_calls {
            messages = turns::one_call_each(messages);
        }
        if self.own_result_tag().is_some() && !abilities.tags_results {
            messages = tool_prompt::spell_out_results(messages, template);
        }
        if abilities.insists_on_turns && is_of_an_agent {
            messages = turns::take_turns(messages);
        }
        if abilities.loses_system_message && messages.last().is_some_and(|last| last.role != Role::User) {
            turns::move_system_message_to_last_question(&mut messages);
        }
        let overrides_system = |first: &Message| first.role == Role::System && first.content.contains(SYSTEM_OVERRIDE);
        match abilities.tools {
            ToolSupport::DescribesOnly(&HERMES) if !messages.first().is_some_and(overrides_system) => {
                conversation.variables.extend(has_tools.then(|| (XML_TOOLS.to_owned(), tools.clone().into())));
            }
            ToolSupport::DescribesOnly(&HERMES) | ToolSupport::None => {
                tool_prompt::describe_tools(&mut messages, &take(&mut tools), abilities.takes_system_message, template);
            }
            ToolSupport::DescribesOnly(_) | ToolSupport::Full(_) => {}
        }
        Conversation {
            messages: messages.into_iter().map(|message| self.message_json(message, template)).collect(),
            tools,
            // Without tools, a client may itself ask for tags in the user's message, and send them back as content.
            keeps_quoted_tags: has_tools,
            ..conversation
        }
    }

    fn tool_json(&self, mut tool: Value) -> Value {
        if let Some(Value::Object(function)) = tool.get_mut("function") {
            // APIs and their clients differ in whether they send what asks for nothing.
            function.retain(|key, value| !(value.is_null() || key == "strict" && *value == false));
            if self.abilities.needs_descriptions {
                function.entry("description").or_insert("".into());
            }
        }
        // gpt-oss's template adds such a default to a string, and so fails on any other type.
        let properties = tool.pointer_mut("/function/parameters/properties").and_then(Value::as_object_mut);
        for schema in properties.filter(|_| *self.call_format() == HARMONY).into_iter().flat_map(Map::values_mut) {
            let is_choice = schema.get("enum").or(schema.get("oneOf")).is_some();
            if let Some(default) = schema.get_mut("default").filter(|default| is_choice && !default.is_string()) {
                *default = default.to_string().into();
            }
        }
        tool
    }

    fn message_json(&self, mut message: Message, template: &ChatTemplate) -> Value {
        let format = self.call_format();
        let id = |id: &str| if format.has_model_ids() { short_id(id) } else { id.to_owned() };
        if message.role == Role::Tool && format.has_model_ids() {
            message.tool_call_id = Some(id(message.tool_call_id.as_deref().unwrap_or_default()));
        }
        let calls = take(&mut message.tool_calls);
        // gpt-oss's template shows the text before a call as reasoning, and refuses to have both.
        if (*format == HARMONY || self.abilities.misplaces_text_before_calls)
            && !calls.is_empty()
            && !message.content.is_empty()
        {
            let preamble = take(&mut message.content);
            message.reasoning = Some(Vec::from_iter(message.reasoning.into_iter().chain([preamble])).join("\n\n"));
        }
        // The template adds only the usual part of the blank space that the model left before its calls.
        let gap = calls.first().and_then(|call| Spelling::of_id(&call.id)?.gap).filter(|_| !message.content.is_empty());
        message.content += gap.and_then(|gap| gap.strip_suffix(format.between_blocks)).unwrap_or_default();
        let mut json = json!(message);
        match (self.abilities.reasoning, message.reasoning.filter(|text| !text.is_empty())) {
            (ReasoningPlace::Field(key), Some(reasoning)) => json[key] = reasoning.into(),
            (ReasoningPlace::Part, Some(reasoning)) if message.role == Role::Assistant => {
                json["content"] =
                    json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message.content}]);
            }
            _ => {}
        }
        if !calls.is_empty() {
            let function = |call: &Call| {
                let mut function = json!({"name": call.name, "arguments": call.for_template()});
                if *format == HARMONY && Spelling::of_id(&call.id).is_some_and(|spelling| spelling.has_other_open) {
                    function["content_type"] = template.markup(CONSTRAINED_JSON).into();
                }
                function
            };
            let calls =
                calls.iter().map(|call| json!({"id": id(&call.id), "type": "function", "function": function(call)}));
            json["tool_calls"] = calls.collect();
        }
        json
    }
}
