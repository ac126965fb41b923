//! JSON as values of the template engine.

use std::fmt;
use std::sync::{Arc, LazyLock};

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectRepr, Serde};
use serde_json::json;

use crate::tokenizer::unguessable;

/// The one key of the JSON that [`spelled`] makes. No user's JSON can have it.
static SPELLED: LazyLock<String> = LazyLock::new(unguessable);

/// A value with the text that it was read from.
#[derive(Debug)]
pub(super) struct Spelled {
    value: Value,
    pub json: String,
}

/// Stands for `value` in a conversation, and makes `tojson` write `json` for it. With a null `value`, `json` is a
/// number with any digits.
pub fn spelled(value: serde_json::Value, json: &str) -> serde_json::Value {
    json!({&**SPELLED: [value, json]})
}

/// Converts JSON, passing each string through `text`.
pub(super) fn from_json(json: &serde_json::Value, text: &dyn Fn(&str) -> String) -> Value {
    match json {
        serde_json::Value::String(string) => text(string).into(),
        serde_json::Value::Array(items) => items.iter().map(|item| from_json(item, text)).collect(),
        serde_json::Value::Object(fields) => match fields.get(&*SPELLED) {
            Some(pair) => {
                let (value, json) = (from_json(&pair[0], text), text(pair[1].as_str().unwrap_or_default()));
                match json.parse::<i128>() {
                    Ok(integer) if value.is_none() => integer.into(),
                    _ => Value::from_object(Spelled { value, json }),
                }
            }
            None => Value::from_pairs(fields.iter().map(|(k, v)| (text(k), from_json(v, text)))),
        },
        scalar => Serde(scalar).into(),
    }
}

impl Object for Spelled {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.value.is_none() { ObjectRepr::Plain } else { ObjectRepr::Map }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.value.as_object()?.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.value.as_object().map_or(Enumerator::NonEnumerable, |fields| fields.enumerate())
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.value.is_none() { formatter.write_str(&self.json) } else { write!(formatter, "{}", self.value) }
    }
}
