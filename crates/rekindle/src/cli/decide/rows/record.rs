//! What the reader of every format gives, and how its fields are named.

use std::collections::HashMap;
use std::fmt;

use serde_json::{Map, Value};

/// The one field of a row that is not an object.
pub const STATE_FIELD: &str = "state";

/// Where a row stands in its file.
#[derive(Clone, Copy)]
pub enum Place {
    Line(u64),
    /// In a JSON array, from 1.
    Item(usize),
}

/// A row that cannot be decided on. Others are not affected.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadRow(String);

/// What a format's reader gives: the row's place, its content or what is wrong with it, and the bytes read so far.
pub type Record = (Place, Result<Content, String>, u64);

pub struct Content {
    pub value: Value,
    pub verbatim: HashMap<String, String>,
}

impl From<Value> for Content {
    fn from(value: Value) -> Self {
        Self { value, verbatim: HashMap::new() }
    }
}

impl Place {
    pub fn bad(self, reason: impl fmt::Display) -> BadRow {
        BadRow(format!("{self}: {reason}"))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, "line {line}"),
            Self::Item(item) => write!(f, "item {item}"),
        }
    }
}

pub fn folded(name: &str) -> String {
    name.trim().to_lowercase()
}

/// Whether two names are the same to a person.
pub fn is_named(name: &str, wanted: &str) -> bool {
    folded(name) == folded(wanted)
}

/// The field of this name, or else the first that differs only in case.
pub fn field<'a>(fields: &'a Map<String, Value>, wanted: &str) -> Option<&'a Value> {
    fields.get(wanted).or_else(|| fields.iter().find(|(name, _)| is_named(name, wanted)).map(|(_, value)| value))
}
