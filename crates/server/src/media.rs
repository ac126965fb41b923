//! Images, audio and video, which no route reads. Answering without them would be a wrong reply without a word.

use serde_json::Value;

use crate::error::{ApiError, Result};

/// Finishes the sentence that starts with a field's name.
pub const TEXT_ONLY: &str = "is not supported, since the model reads only text here, and no images, audio or video";

/// The fields in which vLLM, SGLang, llama-server and Ollama take media beside a prompt.
pub const MEDIA_FIELDS: &[&str] = &[
    "images",
    "image",
    "image_url",
    "image_data",
    "input_audio",
    "audio_data",
    "video_data",
    "multi_modal_data",
    "multimodal_data",
];

/// The types of the content parts that hold media. A part has its media under the key of the same name.
const MEDIA_PARTS: [&str; 12] = [
    "image",
    "image_url",
    "image_embeds",
    "input_image",
    "audio",
    "audio_url",
    "audio_embeds",
    "input_audio",
    "video",
    "video_url",
    "input_video",
    "file",
];

pub fn is_media_key(key: &str) -> bool {
    MEDIA_PARTS.contains(&key)
}

/// Refuses a decision's state that holds one of OpenAI's media parts, which the model would read as a URL or as base64.
/// Any other JSON is the user's data, even if it speaks of an image.
pub fn refuse_media_parts(state: &Value) -> Result<()> {
    match state {
        Value::Array(items) => items.iter().try_for_each(refuse_media_parts),
        Value::Object(fields) => match fields.get("type").and_then(Value::as_str) {
            Some(kind @ ("image_url" | "input_audio" | "audio_url" | "video_url")) if fields.contains_key(kind) => {
                Err(ApiError::invalid("state", format!("has a part of type {kind}, which {TEXT_ONLY}")))
            }
            _ => fields.values().try_for_each(refuse_media_parts),
        },
        _ => Ok(()),
    }
}
