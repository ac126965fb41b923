//! Reads Qwen's `<parameter=KEY>` tags. Their strings have no quotes, so a value's type comes from the tool's schema.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::scalar;
use super::types::{Kind, kinds_of_property};
use crate::string::push_escaped;

const OPEN: &str = "<parameter=";
const CLOSE: &str = "</parameter>";
const END_OF_CALL: &str = "</function>";
/// What may end a value. All but the first are for a model that forgets the line end, which a grammar does not let it.
const ENDS: Ends = &["\n</parameter>", "</parameter>\n<parameter=", "</parameter>\n</function>"];
/// The length of `False`.
const LONGEST_WORD: usize = 5;

type Ends = &'static [&'static str];

#[derive(Clone)]
pub(crate) struct TagReader {
    schema: Arc<Value>,
    ends: Ends,
    state: State,
    is_first: bool,
}

#[derive(Clone)]
enum State {
    BetweenValues,
    /// The value may yet be JSON of one of these kinds. The first `searched` bytes of it do not end it.
    Undecided {
        kinds: Vec<Kind>,
        ends: Ends,
        searched: usize,
    },
    String(Ends),
}

impl TagReader {
    pub fn new(schema: Arc<Value>, is_enforced: bool) -> Self {
        Self { schema, ends: if is_enforced { &ENDS[..1] } else { ENDS }, state: State::BetweenValues, is_first: true }
    }

    pub fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        loop {
            let next = match &mut self.state {
                State::BetweenValues => {
                    *text = text.trim_ascii_start();
                    let may_follow = |tag: &str| text.starts_with(tag) || tag.starts_with(*text);
                    let is_whole = text.starts_with(END_OF_CALL);
                    if is_whole || !(may_follow(OPEN) || may_follow(END_OF_CALL)) {
                        // Before anything else, the object stays open, since the call may lack some of its arguments.
                        json.extend([if self.is_first { "{" } else { "" }, if is_whole { "}" } else { "" }]);
                        return true;
                    }
                    self.read_key(text, json)
                }
                State::Undecided { kinds, ends, searched } => read_undecided(kinds, ends, searched, text, json),
                State::String(ends) => read_string(ends, text, json),
            };
            let Some(next) = next else { return false };
            self.state = next;
        }
    }

    fn read_key(&mut self, text: &mut &str, json: &mut String) -> Option<State> {
        let (key, rest) = text.strip_prefix(OPEN)?.split_once('>')?;
        if ENDS[0].len() > rest.len() && ENDS[0].starts_with(rest) {
            return None;
        }
        // A value that starts on its tag's line may also end on its own. An empty one may lack its line.
        let (value, ends) = match rest.strip_prefix('\n') {
            Some(value) if value.starts_with(CLOSE) => (rest, self.ends),
            Some(value) => (value, self.ends),
            None => (rest, &[CLOSE][..]),
        };
        json.extend([if std::mem::take(&mut self.is_first) { "{" } else { ", " }, &Value::from(key).to_string(), ": "]);
        *text = value;
        Some(State::Undecided { kinds: kinds_of_property(&self.schema, key), ends, searched: 0 })
    }
}

fn read_undecided(
    kinds: &[Kind],
    ends: Ends,
    searched: &mut usize,
    text: &mut &str,
    json: &mut String,
) -> Option<State> {
    let (length, after) = find_end(ends, &text[*searched..]);
    *searched += length;
    let value = text[..*searched].trim_ascii();
    let may_be_json = match value.bytes().next().map(Kind::starting_with) {
        None => kinds.iter().any(|&kind| kind != Kind::String),
        Some(Kind::String) => false,
        Some(kind @ (Kind::Boolean | Kind::Null)) => kinds.contains(&kind) && value.len() <= LONGEST_WORD,
        Some(kind) => kinds.contains(&kind),
    };
    if may_be_json {
        let after = after?;
        let container = Some(value).filter(|_| serde_json::from_str::<IgnoredAny>(value).is_ok());
        if let Some(value) = scalar(value).or(container) {
            json.push_str(value);
            *text = after;
            return Some(State::BetweenValues);
        }
    }
    json.push('"');
    Some(State::String(ends))
}

fn read_string(ends: Ends, text: &mut &str, json: &mut String) -> Option<State> {
    let (length, after) = find_end(ends, text);
    push_escaped(json, &text[..length]);
    *text = &text[length..];
    *text = after?;
    json.push('"');
    Some(State::BetweenValues)
}

/// How much of `text` surely belongs to the value, and the text after its closing tag if the value ends there.
fn find_end(ends: Ends, text: &str) -> (usize, Option<&str>) {
    if let Some(at) = ends.iter().filter_map(|end| text.find(end)).min() {
        return (at, text[at..].split_once(CLOSE).map(|(_, after)| after));
    }
    let begun = |end: &&str| (0..end.len()).rev().find(|&length| text.ends_with(&end[..length]));
    (text.len() - ends.iter().filter_map(begun).max().unwrap_or(0), None)
}
