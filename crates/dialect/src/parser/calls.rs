//! Finds tool calls in an answer.
//!
//! A piece that was sent cannot be taken back. So a call is held until it is whole and valid, and stays content if it
//! is not, unless a grammar guarantees it: then its arguments are passed on as they come.

use std::sync::Arc;

use rekindle_models::settled_before;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::piece::{Piece, emit};
use crate::call_format::{CALL_CLOSE, CALL_OPEN, CallFormat};
use crate::json::Nesting;

type Object = serde_json::Map<String, serde_json::Value>;

/// The calls that a reply may make.
pub struct Callable {
    pub format: CallFormat,
    pub names: Vec<String>,
    /// Without this, calls after the first are dropped.
    pub parallel: bool,
    /// A grammar guarantees that a call that begins is valid.
    pub enforced: bool,
}

#[derive(Clone)]
pub struct CallParser {
    callable: Arc<Callable>,
    state: State,
    held: String,
    calls: usize,
}

#[derive(Clone, Copy)]
enum State {
    /// Where a call may begin.
    Text,
    /// `held[start..]` may be the JSON of a call, and has been read up to `read`.
    Candidate { start: usize, read: usize, nesting: Nesting },
    /// In the arguments of an enforced call.
    Arguments(Nesting),
    /// After a call, where each of these may follow in turn.
    Closing(&'static [&'static str]),
    /// Where no call can begin any more.
    Prose,
}

impl CallParser {
    pub fn new(callable: Callable) -> Self {
        Self { callable: Arc::new(callable), state: State::Text, held: String::new(), calls: 0 }
    }

    /// For a reply that goes on from `begun_call`, the start of a call that the client wrote. The call is reported whole.
    pub fn within(self, begun_call: &str) -> Self {
        Self { held: begun_call.to_owned(), ..self }
    }

    pub fn called_tools(&self) -> bool {
        self.calls > 0 && !matches!(self.state, State::Arguments(_))
    }

    pub fn push(&mut self, text: &str, last: bool, pieces: &mut Vec<Piece>) {
        self.held.push_str(text);
        while let Some(state) = self.step(last, pieces) {
            self.state = state;
        }
    }

    /// Returns the next state, or `None` if it takes more text to know.
    fn step(&mut self, last: bool, pieces: &mut Vec<Piece>) -> Option<State> {
        match self.state {
            State::Text => self.find_start(last, pieces),
            State::Candidate { start, read, nesting } => self.read_candidate(start, read, nesting, last, pieces),
            State::Arguments(nesting) => self.pass_arguments(nesting, pieces),
            State::Closing([]) => Some(State::Text),
            State::Closing([closer, later @ ..]) => {
                let trimmed = self.held.trim_start();
                match trimmed.strip_prefix(closer) {
                    Some(rest) => self.held = rest.to_owned(),
                    // If the reply ends here, a closer that was cut short is no content either.
                    None if closer.starts_with(trimmed) => return None,
                    None => {}
                }
                Some(State::Closing(later))
            }
            State::Prose => {
                self.release(self.held.len(), pieces);
                None
            }
        }
    }

    fn find_start(&mut self, last: bool, pieces: &mut Vec<Piece>) -> Option<State> {
        let candidate = |start| Some(State::Candidate { start, read: start, nesting: Nesting::default() });
        if self.held.trim_start().is_empty() && (self.calls > 0 || !last) {
            return None;
        }
        if self.callable.format == CallFormat::Llama {
            return candidate(0);
        }
        let Some(tag) = self.held.find(CALL_OPEN) else {
            let no_call_follows = last && !(self.callable.enforced && self.calls > 0);
            self.release(if no_call_follows { self.held.len() } else { settled_before(CALL_OPEN, &self.held) }, pieces);
            return None;
        };
        let content = self.held[..tag].trim_end().len();
        self.release(content, pieces);
        candidate(tag - content + CALL_OPEN.len())
    }

    fn read_candidate(
        &mut self,
        start: usize,
        read: usize,
        mut nesting: Nesting,
        last: bool,
        pieces: &mut Vec<Piece>,
    ) -> Option<State> {
        let Callable { format, ref names, enforced, .. } = *self.callable;
        let json = self.held[start..].trim_ascii_start();
        if enforced
            && let Some((name, rest)) =
                names.iter().find_map(|name| Some((name, json.strip_prefix(&format.head(name))?)))
        {
            pieces.push(Piece::Call { id: new_id(), name: name.clone() });
            self.held = rest.to_owned();
            self.calls += 1;
            return Some(State::Arguments(Nesting::default()));
        }

        let calls = match scan(&self.held[read..], &mut nesting) {
            Scan::Open if !last => {
                self.state = State::Candidate { start, read: self.held.len(), nesting };
                return None;
            }
            // A call that was cut short is no content either.
            Scan::Open if enforced => {
                self.held.clear();
                return Some(State::Prose);
            }
            Scan::Closed(length) => self.callable.parse(&self.held[start..read + length]).zip(Some(read + length)),
            Scan::Open | Scan::NotJson => None,
        };
        let Some((calls, end)) = calls else {
            self.release(start, pieces);
            return Some(if format == CallFormat::Llama { State::Prose } else { State::Text });
        };
        for (name, arguments) in calls {
            if self.callable.parallel || self.calls == 0 {
                pieces.extend([Piece::Call { id: new_id(), name }, Piece::Arguments(arguments)]);
                self.calls += 1;
            }
        }
        self.held.drain(..end);
        Some(State::Closing(&closers(format)[1..]))
    }

    fn pass_arguments(&mut self, mut nesting: Nesting, pieces: &mut Vec<Piece>) -> Option<State> {
        let text = if nesting.depth == 0 { self.held.trim_start() } else { &self.held };
        let closing = text.bytes().position(|byte| {
            let begun = nesting.depth > 0;
            nesting.take(byte);
            begun && nesting.depth == 0
        });
        let length = closing.map_or(text.len(), |index| index + 1);
        let next = closing.map(|_| State::Closing(closers(self.callable.format)));
        emit(pieces, Piece::Arguments, &text[..length]);
        (self.state, self.held) = (State::Arguments(nesting), text[length..].to_owned());
        next
    }

    /// Gives out the first `length` held bytes as content.
    fn release(&mut self, length: usize, pieces: &mut Vec<Piece>) {
        emit(pieces, Piece::Content, self.held.drain(..length).as_str());
    }
}

fn new_id() -> String {
    "call_".chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect()
}

/// What follows a call's arguments.
fn closers(format: CallFormat) -> &'static [&'static str] {
    match format {
        CallFormat::Hermes => &["}", CALL_CLOSE],
        CallFormat::Llama => &["}", ";"],
    }
}

enum Scan {
    Open,
    /// The object or array ends after so many bytes.
    Closed(usize),
    NotJson,
}

/// Reads on in an object or an array.
fn scan(text: &str, nesting: &mut Nesting) -> Scan {
    for (index, byte) in text.bytes().enumerate() {
        let begun = nesting.depth > 0;
        let outside_strings = nesting.take(byte);
        match nesting.depth {
            0 if begun => return Scan::Closed(index + 1),
            0 if !byte.is_ascii_whitespace() => return Scan::NotJson,
            _ if outside_strings && byte == b'<' => return Scan::NotJson,
            _ => {}
        }
    }
    Scan::Open
}

#[derive(Deserialize)]
struct Call<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

impl Callable {
    /// The names and arguments in `json`, if it is a valid call or a list of such.
    fn parse(&self, json: &str) -> Option<Vec<(String, String)>> {
        let calls: Vec<&RawValue> =
            serde_json::from_str(json).or_else(|_| serde_json::from_str(json).map(|call| vec![call])).ok()?;
        calls
            .into_iter()
            .map(|call| self.parse_one(call.get()))
            .collect::<Option<Vec<_>>>()
            .filter(|calls| !calls.is_empty())
    }

    fn parse_one(&self, json: &str) -> Option<(String, String)> {
        let call: Call = serde_json::from_str(json).ok().filter(|_| json.starts_with('{'))?;
        let arguments = match call.arguments.map(RawValue::get) {
            // Some models write the arguments as OpenAI sends them, in a string.
            Some(raw) => serde_json::from_str(raw).unwrap_or_else(|_| raw.to_owned()),
            None if self.format == CallFormat::Hermes => "{}".to_owned(),
            // With no tag around it, an object that only has a name is more likely an answer.
            None => return None,
        };
        (self.names.contains(&call.name) && serde_json::from_str::<Object>(&arguments).is_ok())
            .then_some((call.name, arguments))
    }
}
