//! JSON as values of the template engine.

use minijinja::Value;
use minijinja::value::Serde;

/// Converts JSON, passing each string through `text`.
pub(super) fn from_json(json: &serde_json::Value, text: &dyn Fn(&str) -> String) -> Value {
    match json {
        serde_json::Value::String(string) => text(string).into(),
        serde_json::Value::Array(items) => items.iter().map(|item| from_json(item, text)).collect(),
        serde_json::Value::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(k, v)| (text(k), from_json(v, text))))
        }
        scalar => Serde(scalar).into(),
    }
}
