//! The response object, which is a whole reply and also stands in a stream's first and last events.

use rekindle_chat::{Outcome, StopCause, Usage};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::responses::Item;
use crate::wire::{cached_tokens_by_source, unix_time};

/// The request's settings as they took effect. Those that may be large are kept as text, which takes less memory.
#[derive(Serialize)]
pub struct Settings {
    pub model: String,
    pub previous_response_id: Option<String>,
    pub instructions: Option<String>,
    pub tools: Box<RawValue>,
    pub tool_choice: Box<RawValue>,
    pub parallel_tool_calls: bool,
    pub text: Box<RawValue>,
    pub reasoning: Value,
    pub temperature: f32,
    pub top_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub max_output_tokens: Option<usize>,
    pub max_tool_calls: Option<u64>,
    pub store: bool,
    pub metadata: Box<RawValue>,
    pub prompt_cache_key: Option<String>,
    pub safety_identifier: Option<String>,
}

#[derive(Clone, Copy)]
pub enum State<'a> {
    InProgress,
    Finished(&'a Outcome),
    Failed(&'a ApiError),
}

#[derive(Serialize)]
struct ResponseObject<'a> {
    #[serde(flatten)]
    state: Value,
    #[serde(flatten)]
    settings: &'a Settings,
}

impl State<'_> {
    pub fn status(self) -> &'static str {
        match self {
            Self::InProgress => "in_progress",
            Self::Finished(Outcome { stop: StopCause::Length, .. }) => "incomplete",
            Self::Finished(_) => "completed",
            Self::Failed(_) => "failed",
        }
    }
}

pub fn response_object<'a>(
    id: &str,
    created_at: u64,
    settings: &Settings,
    output: impl Iterator<Item = &'a Item>,
    state: State,
) -> Box<RawValue> {
    let status = state.status();
    let mut object = json!({
        "id": id,
        "object": "response",
        "created_at": created_at,
        "completed_at": (status == "completed").then(unix_time),
        "status": status,
        "incomplete_details": (status == "incomplete").then(|| json!({"reason": "max_output_tokens"})),
        "error": null,
        "output": Value::from_iter(output.map(Item::to_json)),
        "usage": null,
        "background": false,
        "service_tier": "default",
        "top_logprobs": 0,
        "truncation": "disabled",
    });
    match state {
        State::InProgress => {}
        State::Finished(Outcome { usage, sources, .. }) => {
            object["usage"] = usage_object(usage);
            object["cached_tokens_by_source"] = cached_tokens_by_source(usage.cached_tokens, usage.hits).collect();
            if let Some(sources) = sources {
                object["sources"] = json!(sources);
            }
        }
        State::Failed(error) => object["error"] = failure(error),
    }
    raw(&ResponseObject { state: object, settings })
}

fn usage_object(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens,
        // OpenAI counts the writes that it charges for.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    })
}

/// A failed response has one of OpenAI's few codes, by which Codex decides whether to retry or to compact.
fn failure(error: &ApiError) -> Value {
    let mut failure = error.body()["error"].take();
    if failure["type"] == "server_error" {
        failure["code"] = "server_error".into();
    } else if !error.is_context_overflow() {
        failure["code"] = "invalid_prompt".into();
    }
    failure
}

pub fn raw(value: &impl Serialize) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("wire types have only keys that JSON can write")
}
