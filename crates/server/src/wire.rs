//! Small pieces of the JSON that several routes read and write.

use std::fmt;
use std::marker::PhantomData;
use std::time::SystemTime;

use rekindle_engine::{FinishReason, Hits, Tier};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

pub type Object = serde_json::Map<String, serde_json::Value>;

/// A field that is a string, or else the array or object `T`. Unlike an untagged enum, it copies nothing and keeps
/// the path and the reason of an error inside `T`.
pub enum TextOr<T> {
    Text(String),
    Other(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrVisitor(PhantomData))
    }
}

struct TextOrVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TextOrVisitor<T> {
    type Value = TextOr<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(TextOr::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        T::deserialize(SeqAccessDeserializer::new(items)).map(TextOr::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(fields)).map(TextOr::Other)
    }
}

/// A whole number, which a client that keeps all its settings as floats writes as `40.0`.
pub fn whole_number<'de, D: Deserializer<'de>, T: TryFrom<i64>>(deserializer: D) -> Result<Option<T>, D::Error> {
    let convert = |number: f64| {
        let whole = (number.fract() == 0.0).then(|| T::try_from(number as i64).ok()).flatten();
        whole.ok_or_else(|| Error::custom(format!("{number} is not a count")))
    };
    Option::deserialize(deserializer)?.map(convert).transpose()
}

pub fn new_id(prefix: &str) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect()
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

/// Divides cached tokens among the cache's tiers. What no tier had came from the file of a named context.
pub fn cached_tokens_by_source(cached_tokens: usize, hits: Hits) -> impl Iterator<Item = (String, usize)> {
    let from_context = ("context".to_owned(), cached_tokens.saturating_sub(hits.total()));
    Tier::ALL.into_iter().map(move |tier| (tier.to_string(), hits.get(tier))).chain([from_context])
}

pub fn finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Stop => "stop",
        FinishReason::Length => "length",
    }
}
