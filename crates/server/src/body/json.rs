//! A body's JSON, which is split into its fields once, and then parsed field by field.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use rekindle_chat::ShapeLimit;
use serde::de::value::MapDeserializer;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::error::Category;
use serde_json::value::RawValue;
use tokio::sync::OwnedSemaphorePermit;

use crate::error::{ApiError, Result};

/// Where each field's value stands in the body.
type Spans = Vec<(String, Range<usize>)>;

/// A body that is read but not yet parsed, which is work for a worker thread. Its content type is not looked at.
pub struct JsonBody {
    pub(super) bytes: Vec<u8>,
    pub(super) memory: OwnedSemaphorePermit,
    spans: OnceLock<Spans>,
    is_abandoned: Arc<AtomicBool>,
}

/// Marks a body as abandoned when it is dropped, as the server drops a handler whose client has gone.
pub struct Waiting(Arc<AtomicBool>);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl AsRef<[u8]> for JsonBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl JsonBody {
    pub(super) fn new(memory: OwnedSemaphorePermit) -> Self {
        Self { bytes: Vec::new(), memory, spans: OnceLock::new(), is_abandoned: Arc::default() }
    }

    /// The handler holds this while a worker has the body.
    pub fn waiting(&self) -> Waiting {
        Waiting(self.is_abandoned.clone())
    }

    /// Is set once nobody waits for the worker.
    pub fn is_abandoned(&self) -> Arc<AtomicBool> {
        self.is_abandoned.clone()
    }

    pub fn check_shape(&self) -> Result<()> {
        ShapeLimit::default().check(&self.bytes).map_err(malformed)
    }

    /// Fields that `T` lacks are not read, so one body can be parsed as several types that each take a part of it.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        serde_path_to_error::deserialize(Fields { spans: self.spans()?, bytes: &self.bytes })
            .map_err(|error| wrong_field(&error))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Each field's name and JSON.
    pub fn fields(&self) -> Result<impl Iterator<Item = (&str, &[u8])>> {
        Ok(self.spans()?.iter().map(|(name, span)| (name.as_str(), &self.bytes[span.clone()])))
    }

    fn spans(&self) -> Result<&Spans> {
        if let Some(spans) = self.spans.get() {
            return Ok(spans);
        }
        let json = self.bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&self.bytes);
        if !json.trim_ascii_start().starts_with(b"{") {
            return Err(malformed("must be a JSON object"));
        }
        let mut json = serde_json::Deserializer::from_slice(json);
        let spans = json.deserialize_map(Splitter(&self.bytes)).and_then(|spans| json.end().map(|()| spans));
        let spans = spans.map_err(|error| malformed(format!("is not valid JSON: {error}")))?;
        Ok(self.spans.get_or_init(|| spans))
    }
}

/// Finds the fields in these bytes.
struct Splitter<'a>(&'a [u8]);

impl<'a> Visitor<'a> for Splitter<'a> {
    type Value = Spans;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut fields: A) -> Result<Spans, A::Error> {
        let mut spans = Spans::new();
        while let Some((name, value)) = fields.next_entry::<String, &RawValue>()? {
            let start = value.get().as_ptr().addr() - self.0.as_ptr().addr();
            spans.push((name, start..start + value.get().len()));
        }
        Ok(spans)
    }
}

/// Gives a struct its own fields, and a map all of them.
struct Fields<'a> {
    spans: &'a Spans,
    bytes: &'a [u8],
}

impl<'a> Fields<'a> {
    fn visit<V: Visitor<'a>>(self, is_wanted: impl Fn(&str) -> bool, visitor: V) -> serde_json::Result<V::Value> {
        let wanted = self.spans.iter().filter(|(name, _)| is_wanted(name));
        let field = |(name, span): &'a (String, Range<usize>)| {
            Ok((name.as_str(), serde_json::from_slice::<&RawValue>(&self.bytes[span.clone()])?))
        };
        visitor.visit_map(MapDeserializer::new(wanted.map(field).collect::<serde_json::Result<Vec<_>>>()?.into_iter()))
    }
}

impl<'a> Deserializer<'a> for Fields<'a> {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> serde_json::Result<V::Value> {
        self.visit(|_| true, visitor)
    }

    fn deserialize_struct<V: Visitor<'a>>(self, _: &str, names: &[&str], visitor: V) -> serde_json::Result<V::Value> {
        self.visit(|name| names.contains(&name), visitor)
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct newtype_struct
        seq tuple tuple_struct map enum identifier ignored_any
    }
}

pub(super) fn malformed(reason: impl AsRef<str>) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the request body {}", reason.as_ref()))
}

fn wrong_field(error: &serde_path_to_error::Error<serde_json::Error>) -> ApiError {
    let (path, message) = (error.path().to_string(), error.inner().to_string());
    let reason = message.rsplit_once(" at line ").map_or(message.as_str(), |(reason, _)| reason);
    // Splitting the body does not decode its strings.
    if error.inner().classify() != Category::Data && reason != "number out of range" {
        return malformed(format!("is not valid JSON at {path}: {reason}"));
    }
    match (path.as_str(), reason.strip_prefix("missing field ").map(|name| name.trim_matches('`'))) {
        (".", Some(name)) => ApiError::invalid(name, "is required"),
        (_, Some(name)) => ApiError::invalid(format!("{path}.{name}"), "is required"),
        (".", None) => malformed(format!("is wrong: {reason}")),
        (_, None) => ApiError::invalid(path, format!("is wrong: {reason}")),
    }
}
