//! `POST /tokenize`, `POST /detokenize` and `GET /tokenizer_info`, as vLLM has them.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use rekindle_engine::Model;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::chat::read_conversation;
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::unsupported::{Route, refuse_unsupported};

#[derive(Deserialize)]
struct Tokenize {
    prompt: Option<String>,
    messages: Option<IgnoredAny>,
    add_special_tokens: Option<bool>,
}

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct Detokenize {
    tokens: Vec<u32>,
}

pub async fn tokenize(State(chat): State<Arc<ChatService>>, body: JsonBody) -> Result<Response> {
    chat.offload(move |chat| {
        refuse_unsupported(&body, Route::Tokenize)?;
        let (request, model): (Tokenize, _) = (body.parse()?, chat.engine.model());
        let tokens = match (request.prompt, request.messages) {
            (Some(prompt), None) => encode_prompt(model, &prompt, request.add_special_tokens)?,
            (None, Some(_)) if request.add_special_tokens == Some(true) => {
                return Err(ApiError::invalid("add_special_tokens", "goes with a raw prompt; a template adds its own"));
            }
            (None, Some(_)) => chat.conversations.prompt(read_conversation(&body)?)?.tokens,
            _ => return Err(ApiError::invalid("prompt", "or messages is required, but not both")),
        };
        Ok(Json(Tokenized { count: tokens.len(), max_model_len: model.context_length(), tokens }).into_response())
    })
    .await
}

pub async fn detokenize(State(chat): State<Arc<ChatService>>, body: JsonBody) -> Result<Response> {
    chat.offload(move |chat| {
        let (Detokenize { tokens }, model) = (body.parse()?, chat.engine.model());
        let vocab_size = model.spec.vocab_size;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
            let reason = format!("has token id {token}, but the model's ids end at {}", vocab_size - 1);
            return Err(ApiError::invalid("tokens", reason));
        }
        Ok(Json(json!({"prompt": model.tokenizer.decode(&tokens, true)})).into_response())
    })
    .await
}

/// The parts of `tokenizer_config.json` that a client needs to tokenize through this server.
pub async fn tokenizer_info(State(chat): State<Arc<ChatService>>) -> Json<Value> {
    let model = chat.engine.model();
    let mut info = json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.context_length(),
        "bos_token": null,
        "eos_token": model.stop_tokens.first().map(|&token| model.tokenizer.decode(&[token], true)),
    });
    for (name, spelling) in model.tokenizer.named_tokens() {
        info[name] = spelling.as_str().into();
    }
    if let Ok(template) = model.chat_template() {
        info["chat_template"] = template.source().into();
    }
    Json(info)
}

/// The tokens of a raw `prompt` field, which may spell special tokens.
pub fn encode_prompt(model: &Model, text: &str, add_special_tokens: Option<bool>) -> Result<Vec<u32>> {
    model.check_text_fits("the prompt", text).map_err(|error| ApiError::from(error).with_param("prompt"))?;
    let tokens = model.tokenizer.encode_raw(text, add_special_tokens != Some(false));
    tokens.map_err(|error| ApiError::invalid("prompt", format!("cannot be used: {error}")))
}
