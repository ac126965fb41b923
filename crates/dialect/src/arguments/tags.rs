//! Reads Qwen's `<parameter=KEY>` tags. Their strings have no quotes, so a value's type comes from the tool's schema.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::scalar;
use super::types::{Kind, kinds_of_property};
use crate::string::push_escaped;

const OPEN: &str = "<parameter=";
const CLOSE: &str = "\n</parameter>";
/// The length of `False`.
const LONGEST_WORD: usize = 5;

#[derive(Clone)]
pub(crate) struct TagReader {
    schema: Arc<Value>,
    state: State,
    is_first: bool,
}

#[derive(Clone)]
enum State {
    BetweenValues,
    /// The value may yet be JSON of one of these kinds. The first `searched` bytes of it do not end it.
    Undecided {
        kinds: Vec<Kind>,
        close: &'static str,
        searched: usize,
    },
    String {
        close: &'static str,
    },
}

impl TagReader {
    pub fn new(schema: Arc<Value>) -> Self {
        Self { schema, state: State::BetweenValues, is_first: true }
    }

    pub fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        loop {
            let next = match &mut self.state {
                State::BetweenValues => {
                    *text = text.trim_ascii_start();
                    if !text.starts_with(OPEN) && !OPEN.starts_with(*text) {
                        json.push_str(if self.is_first { "{}" } else { "}" });
                        return true;
                    }
                    self.read_key(text, json)
                }
                State::Undecided { kinds, close, searched } => read_undecided(kinds, close, searched, text, json),
                State::String { close } => read_string(close, text, json),
            };
            let Some(next) = next else { return false };
            self.state = next;
        }
    }

    fn read_key(&mut self, text: &mut &str, json: &mut String) -> Option<State> {
        let (key, rest) = text.strip_prefix(OPEN)?.split_once('>')?;
        if CLOSE.len() > rest.len() && CLOSE.starts_with(rest) {
            return None;
        }
        // A value that starts on its tag's line may also end on its own. An empty one may lack its line.
        let (value, close) = match rest.strip_prefix('\n') {
            Some(_) if rest.starts_with(CLOSE) => (rest, CLOSE),
            Some(value) => (value, CLOSE),
            None => (rest, &CLOSE[1..]),
        };
        json.extend([if std::mem::take(&mut self.is_first) { "{" } else { ", " }, &Value::from(key).to_string(), ": "]);
        *text = value;
        Some(State::Undecided { kinds: kinds_of_property(&self.schema, key), close, searched: 0 })
    }
}

fn read_undecided(
    kinds: &[Kind],
    close: &'static str,
    searched: &mut usize,
    text: &mut &str,
    json: &mut String,
) -> Option<State> {
    let end = text[*searched..].find(close).map(|at| *searched + at);
    *searched = unsettled_from(close, text);
    let value = text[..end.unwrap_or(*searched)].trim_ascii();
    let may_be_json = match value.bytes().next().map(Kind::starting_with) {
        None => kinds.iter().any(|&kind| kind != Kind::String),
        Some(Kind::String) => false,
        Some(kind @ (Kind::Boolean | Kind::Null)) => kinds.contains(&kind) && value.len() <= LONGEST_WORD,
        Some(kind) => kinds.contains(&kind),
    };
    if may_be_json {
        let end = end?;
        let container = Some(value).filter(|_| serde_json::from_str::<IgnoredAny>(value).is_ok());
        if let Some(value) = scalar(value).or(container) {
            json.push_str(value);
            *text = &text[end + close.len()..];
            return Some(State::BetweenValues);
        }
    }
    json.push('"');
    Some(State::String { close })
}

fn read_string(close: &'static str, text: &mut &str, json: &mut String) -> Option<State> {
    let end = text.find(close);
    let (value, rest) = text.split_at(end.unwrap_or_else(|| unsettled_from(close, text)));
    push_escaped(json, value);
    *text = rest;
    *text = rest.strip_prefix(close)?;
    json.push('"');
    Some(State::BetweenValues)
}

/// Where the end of `text` starts that may yet become the ASCII `close`.
fn unsettled_from(close: &str, text: &str) -> usize {
    text.len() - (0..close.len()).rev().find(|&length| text.ends_with(&close[..length])).unwrap_or(0)
}
