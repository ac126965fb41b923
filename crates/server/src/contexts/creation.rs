//! The body of `POST /v1/contexts`.

use std::collections::HashMap;

use rekindle_handoff::{Method, Recipe, Source};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::body::JsonBody;
use crate::chat::stored_conversation;
use crate::error::{ApiError, Result};
use crate::generation::checked_salt;

const PER_REQUEST: &str = "send it with each request that names the context";
/// Fields of other routes and servers that would change what is stored, or what a reply to it says. Each has the way
/// out, and the values besides `null` that change nothing.
const REFUSED: &[(&str, &str, &[&str])] = &[
    ("document", "send it as text", &[]),
    ("documents", "put them in text or in messages", &["[]"]),
    ("prompt", "send it as text", &[]),
    ("input", "send it as text or as messages", &[]),
    ("state", "send it as text", &[]),
    ("system", "send it as the first of the messages", &["\"\""]),
    ("instructions", "send them as the first of the messages", &["\"\""]),
    ("functions", "send them as tools", &["[]"]),
    ("chat_template", "a context uses the model's own template", &[]),
    ("chat_template_kwargs", "a context is stored with the template's defaults", &["{}"]),
    ("add_special_tokens", "the template adds them", &["false"]),
    ("add_generation_prompt", "a context ends with its last message", &["false"]),
    ("continue_final_message", PER_REQUEST, &["false"]),
    ("reasoning_effort", PER_REQUEST, &[]),
    ("response_format", PER_REQUEST, &[]),
    ("structured_outputs", PER_REQUEST, &[]),
    ("tool_choice", PER_REQUEST, &["\"auto\"", "\"none\""]),
    ("parallel_tool_calls", PER_REQUEST, &[]),
    ("truncate_prompt_tokens", "use the truncate method with a budget", &[]),
    ("expires_after", "send ttl, in seconds", &[]),
    ("expires_at", "send ttl, in seconds", &[]),
];
/// These would change the text that the model writes for a summary or notes.
const REFUSED_FOR_WRITING: &[&str] = &[
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "stop",
    "logit_bias",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
];

pub struct Creation {
    /// The id of the context that `source` goes on from.
    pub parent: Option<String>,
    pub source: Source,
    pub recipe: Recipe,
    pub ttl: Option<u32>,
    pub cache_salt: Option<String>,
}

#[derive(Deserialize)]
struct Fields {
    context: Option<String>,
    text: Option<String>,
    messages: Option<IgnoredAny>,
    tools: Option<Vec<IgnoredAny>>,
    ttl: Option<u32>,
    cache_salt: Option<String>,
}

impl Creation {
    pub fn read(body: &JsonBody) -> Result<Self> {
        let Fields { context, text, messages, tools, ttl, cache_salt } = body.parse()?;
        let recipe = body.parse::<Recipe>()?.resolved()?;
        refuse_foreign_fields(body, recipe.method)?;
        let source = match (text, messages) {
            (Some(_), _) if context.is_some() => {
                return Err(ApiError::invalid("text", "cannot stand beside context; extend a context with messages"));
            }
            (Some(_), Some(_)) => {
                return Err(ApiError::invalid("text", "cannot stand beside messages; send one of them"));
            }
            (Some(_), None) if tools.is_some_and(|tools| !tools.is_empty()) => {
                return Err(ApiError::invalid("tools", "go with messages, not with text"));
            }
            (Some(text), None) => Source::document(&text)?,
            (None, Some(_)) => stored_conversation(body)?,
            (None, None) if context.is_some() => {
                return Err(ApiError::invalid("messages", "are required beside context"));
            }
            (None, None) => return Err(ApiError::invalid("text", "is required, or else messages")),
        };
        Ok(Self {
            parent: context,
            source,
            recipe,
            ttl: Self::checked_ttl(ttl)?,
            cache_salt: checked_salt(cache_salt)?,
        })
    }

    pub fn checked_ttl(seconds: Option<u32>) -> Result<Option<u32>> {
        if seconds == Some(0) { Err(ApiError::invalid("ttl", "must be at least 1 second")) } else { Ok(seconds) }
    }
}

fn refuse_foreign_fields(body: &JsonBody, method: Method) -> Result<()> {
    let fields: HashMap<String, Box<RawValue>> = body.parse()?;
    let writing = if matches!(method, Method::Summary | Method::Notes) { REFUSED_FOR_WRITING } else { &[] };
    let writing = writing.iter().map(|&name| (name, "only budget and question guide what is written", &[][..]));
    for (name, way_out, harmless) in REFUSED.iter().copied().chain(writing) {
        let value: Option<String> = fields.get(name).map(|value| value.get().split_whitespace().collect());
        if value.is_some_and(|value| value != "null" && !harmless.contains(&value.as_str())) {
            return Err(ApiError::invalid(name, format!("is not supported when a context is stored; {way_out}")));
        }
    }
    Ok(())
}
