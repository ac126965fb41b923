//! Tells a model's file from an error page where no hash can, since an ETag may only look like one.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value};

/// The fields in which servers and proxies report an error as JSON. No file of a checkpoint has one.
const ERROR_FIELDS: [&str; 4] = ["error", "errors", "detail", "message"];

/// Whether a small file has the format that its name promises.
pub fn is_as_named(path: &Path) -> bool {
    let Ok(bytes) = fs::read(path) else { return false };
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("json") => {
            // As for every settings file, a byte-order mark names the encoding.
            let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
            let fields = serde_json::from_str::<Map<String, Value>>(&text);
            fields.is_ok_and(|fields| !fields.keys().any(|key| ERROR_FIELDS.contains(&&*key.to_ascii_lowercase())))
        }
        Some("jinja") => {
            let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
            text.contains("messages") && (text.contains("{%") || text.contains("{{"))
        }
        // Safetensors and GGUF files have a small integer in their first bytes, and text has no zero byte.
        _ => bytes.iter().take(8).any(|&byte| byte == 0),
    }
}
