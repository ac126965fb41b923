//! The kinds of JSON that a tool's parameter may be.

use serde_json::Value;

/// Bounds the work on a schema whose references go in circles or branch without end.
const MAX_SCHEMAS: usize = 256;
const ALL: [Kind; 6] = [Kind::String, Kind::Number, Kind::Boolean, Kind::Null, Kind::Array, Kind::Object];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    String,
    Number,
    Boolean,
    Null,
    Array,
    Object,
}

impl Kind {
    /// What a value without quotes may be, in JSON or in Python.
    pub fn starting_with(first: u8) -> Self {
        match first {
            b'-' | b'0'..=b'9' => Self::Number,
            b't' | b'T' | b'f' | b'F' => Self::Boolean,
            b'n' | b'N' => Self::Null,
            b'[' => Self::Array,
            b'{' => Self::Object,
            _ => Self::String,
        }
    }

    fn named(name: &Value) -> Option<Self> {
        Some(match name.as_str()? {
            "string" => Self::String,
            "number" | "integer" => Self::Number,
            "boolean" => Self::Boolean,
            "null" => Self::Null,
            "array" => Self::Array,
            "object" => Self::Object,
            _ => return None,
        })
    }

    fn of(value: &Value) -> Self {
        Self::starting_with(value.to_string().as_bytes()[0])
    }
}

/// All kinds, if the schema of the tool's `parameters` does not say.
pub(super) fn kinds_of_property(parameters: &Value, key: &str) -> Vec<Kind> {
    let objects = with_alternatives(parameters, vec![parameters]);
    let listed = Vec::from_iter(objects.iter().filter_map(|object| object["properties"].get(key)));
    let others = || objects.iter().filter_map(|object| object.get("additionalProperties")).collect();
    let mut kinds = Vec::new();
    for schema in with_alternatives(parameters, if listed.is_empty() { others() } else { listed }) {
        let names = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
        kinds.extend(names.iter().filter_map(Kind::named));
        kinds.extend(schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")).map(Kind::of));
        kinds.extend((schema["nullable"] == true).then_some(Kind::Null));
    }
    ALL.into_iter().filter(|kind| kinds.is_empty() || kinds.contains(kind)).collect()
}

/// `schemas`, and all that they refer to or are composed of.
fn with_alternatives<'a>(root: &'a Value, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
    for index in 0..MAX_SCHEMAS {
        let Some(&schema) = schemas.get(index) else { break };
        schemas.extend(schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)));
        let parts = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|keyword| schema[keyword].as_array()).flatten();
        schemas.extend(parts.take(MAX_SCHEMAS));
    }
    schemas.truncate(MAX_SCHEMAS);
    schemas
}
