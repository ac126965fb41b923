//! The four forms of the `prompt` field.

use std::fmt;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Unexpected, Visitor};

use crate::wire::TextOr;

pub enum WirePrompt {
    Text(String),
    Tokens(Vec<u32>),
}

/// At least one prompt: from a string, an array of token ids, or an array of either.
pub struct Prompts(pub Vec<WirePrompt>);

enum Item {
    Token(u32),
    Prompt(WirePrompt),
}

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let items: Vec<Item> = match TextOr::deserialize(deserializer)? {
            TextOr::Text(text) => return Ok(Self(vec![WirePrompt::Text(text)])),
            TextOr::Other(items) => items,
        };
        let (mut tokens, mut prompts) = (Vec::new(), Vec::new());
        for item in items {
            match item {
                Item::Token(token) => tokens.push(token),
                Item::Prompt(prompt) => prompts.push(prompt),
            }
        }
        match (tokens.is_empty(), prompts.is_empty()) {
            (false, true) => Ok(Self(vec![WirePrompt::Tokens(tokens)])),
            (true, false) => Ok(Self(prompts)),
            (true, true) => Err(D::Error::custom("it is empty")),
            (false, false) => Err(D::Error::custom("it mixes token ids with whole prompts")),
        }
    }
}

impl<'de> Deserialize<'de> for Item {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ItemVisitor)
    }
}

struct ItemVisitor;

impl<'de> Visitor<'de> for ItemVisitor {
    type Value = Item;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a token id, a string or an array of token ids")
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<Item, E> {
        id.try_into().map(Item::Token).map_err(|_| E::invalid_value(Unexpected::Unsigned(id), &self))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Item, E> {
        Ok(Item::Prompt(WirePrompt::Text(text.to_owned())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, tokens: A) -> Result<Item, A::Error> {
        Ok(Item::Prompt(WirePrompt::Tokens(Vec::deserialize(SeqAccessDeserializer::new(tokens))?)))
    }
}
