//! Finds tool calls in an answer.
//!
//! A piece that was sent cannot be taken back. So a call is held until it has named an offered tool and begun its
//! arguments, and stays content if it does not. From there on, its arguments are passed on as they come.

use std::mem::take;
use std::sync::Arc;

use rekindle_models::settled_before;

use super::callable::{Callable, Head};
use super::head::{self, Miss};
use super::piece::{End, Piece, emit};
use super::whole_json::{self, Scan, WholeCall, scan};
use crate::arguments::{self, Reader};
use crate::call_id::Spelling;
use crate::format::{HARMONY, Syntax};
use crate::json::Nesting;

#[derive(Clone)]
pub(super) struct CallParser {
    pub callable: Arc<Callable>,
    state: State,
    held: String,
    calls: usize,
    /// What is known of the spelling of all calls in the latest block.
    block: Spelling,
}

#[derive(Clone)]
enum State {
    /// Where a call may begin without its marker.
    Start,
    /// Where a block of calls may begin.
    Text,
    /// A call may begin at `held[start..]`. The first of a block has `before_calls` before it.
    Head {
        start: usize,
        is_first: bool,
    },
    /// `held[start..]` may be the JSON of a call, and has been read up to `read`.
    WholeJson {
        start: usize,
        read: usize,
        nesting: Nesting,
    },
    /// At the start of a harmony message to the tool of this name.
    Addressed(String),
    /// A call in a harmony message has no closers.
    Arguments {
        reader: Reader,
        has_closers: bool,
    },
    AfterArguments,
    /// In the fields that follow the arguments in a call's object.
    OtherFields(Reader),
    AfterCall,
    /// Where each of these may follow in turn.
    AfterCalls(&'static [&'static str]),
    /// Where no call can begin any more.
    Prose,
}

impl CallParser {
    pub fn new(callable: Arc<Callable>) -> Self {
        let state = match callable.unmarked {
            _ if *callable.format == HARMONY => State::Prose,
            true => State::Start,
            false => State::Text,
        };
        Self { callable, state, held: String::new(), calls: 0, block: Spelling::default() }
    }

    pub fn has_calls(&self) -> bool {
        self.calls > 0
    }

    pub fn is_in_arguments(&self) -> bool {
        matches!(self.state, State::Arguments { .. })
    }

    /// The length of the text whose meaning is still open.
    pub fn held_bytes(&self) -> usize {
        self.held.len()
    }

    /// Takes text that precedes the reply, and is read with it.
    pub fn hold(&mut self, text: &str) {
        self.held.push_str(text);
    }

    pub fn forget_calls(&mut self) {
        self.calls = 0;
    }

    /// Starts the call of a harmony message to `recipient`. The message is content if that is no offered tool.
    pub fn address(&mut self, recipient: &str, is_late: bool, pieces: &mut Vec<Piece>) {
        self.push("", Some(End::OfTurn), pieces);
        self.held.clear();
        self.block = Spelling { has_other_open: is_late, ..Spelling::default() };
        self.state = self.callable.schema(recipient).map_or(State::Prose, |_| State::Addressed(recipient.to_owned()));
    }

    pub fn push(&mut self, text: &str, end: Option<End>, pieces: &mut Vec<Piece>) {
        self.held.push_str(text);
        while let Some(state) = self.step(end, pieces) {
            self.state = state;
        }
    }

    /// Returns the next state, or `None` if it takes more text to know. If the reply ends among a call's closers, they
    /// are no content.
    fn step(&mut self, end: Option<End>, pieces: &mut Vec<Piece>) -> Option<State> {
        let (format, is_dropped) = (self.callable.format, self.is_dropped());
        match &mut self.state {
            State::Start => match self.callable.read_head(&self.held, true) {
                Ok(_) => Some(State::Head { start: 0, is_first: true }),
                Err(Miss::NeedsMore) if end.is_none() => None,
                Err(_) => Some(State::Text),
            },
            State::Text => self.find_block(end, pieces),
            &mut State::Head { start, is_first } => self.read_head(start, is_first, end, pieces),
            &mut State::WholeJson { start, read, nesting } => self.read_whole_json(start, read, nesting, end, pieces),
            State::Addressed(name) => match arguments::begin(Syntax::Json, &self.held) {
                Some(true) => {
                    let name = take(name);
                    self.begin_call(self.block.new_id(""), name, pieces);
                    Some(State::Arguments { reader: Reader::json(), has_closers: false })
                }
                None if end.is_none() => None,
                None if end == Some(End::CutShort) => self.drop_cut_call(),
                _ => Some(State::Prose),
            },
            State::Arguments { reader, has_closers } => {
                let (json, has_ended) = read(reader, &mut self.held);
                emit(pieces, Piece::Arguments, if is_dropped { "" } else { &json });
                let after_message = if *format == HARMONY { State::Prose } else { State::Text };
                has_ended.then_some(if *has_closers { State::AfterArguments } else { after_message })
            }
            State::AfterArguments => {
                if format.is_json_object() && self.skip(",")? {
                    return Some(State::OtherFields(Reader::rest_of_object()));
                }
                self.skip(if format.is_json_object() { "}" } else { format.after_arguments })?;
                Some(State::AfterCall)
            }
            State::OtherFields(reader) => read(reader, &mut self.held).1.then_some(State::AfterCall),
            State::AfterCall => Some(match format.separator {
                Some(separator) if self.skip(separator)? => State::Head { start: 0, is_first: false },
                _ => State::AfterCalls(format.after_calls),
            }),
            State::AfterCalls([]) => Some(State::Text),
            &mut State::AfterCalls([closer, later @ ..]) => self.skip(closer).map(|_| State::AfterCalls(later)),
            State::Prose => {
                self.release(self.held.len(), pieces);
                None
            }
        }
    }

    fn find_block(&mut self, end: Option<End>, pieces: &mut Vec<Piece>) -> Option<State> {
        if self.held.trim_start().is_empty() && (self.has_calls() || end.is_none()) {
            return None;
        }
        let format = self.callable.format;
        let opens = [Some(self.callable.markers.encode(format.open)), self.callable.other_open.map(str::to_owned)];
        let found = opens.iter().flatten().filter_map(|open| Some((self.held.find(open)?, open))).min();
        let Some((marker, open)) = found else {
            let settled = opens.iter().flatten().map(|open| settled_before(open, &self.held)).min();
            self.release(settled.unwrap_or_default(), pieces);
            // A lone `<` is as likely text as the start of a marker.
            let is_cut_marker =
                end == Some(End::CutShort) && self.held.trim().len() > usize::from(!self.callable.enforced);
            if end.is_some() && !is_cut_marker {
                self.release(self.held.len(), pieces);
            }
            return None;
        };
        self.block.has_other_open = self.callable.other_open == Some(open);
        let content = self.held[..marker].trim_end().len();
        self.block.gap = Spelling::known_gap(&self.held[content..marker]);
        self.release(content, pieces);
        Some(State::Head { start: marker - content + open.len(), is_first: true })
    }

    fn read_head(&mut self, start: usize, is_first: bool, end: Option<End>, pieces: &mut Vec<Piece>) -> Option<State> {
        let callable = self.callable.clone();
        match callable.read_head(&self.held[start..], is_first) {
            Ok(Head { name, id, reader, rest }) => {
                let spelling = Spelling { is_quoted: matches!(reader, Reader::Quoted), ..self.block };
                let (name, id, length) = (name.to_owned(), spelling.new_id(id), self.held.len() - rest.len());
                self.held.drain(..length);
                self.begin_call(id, name, pieces);
                Some(State::Arguments { reader, has_closers: true })
            }
            Err(Miss::NeedsMore) if end.is_none() => None,
            Err(Miss::NeedsMore) if end == Some(End::CutShort) || callable.enforced || self.has_calls() => {
                self.drop_cut_call()
            }
            Err(_) if callable.format.is_json_object() && !callable.has_strict_tool => {
                Some(State::WholeJson { start, read: start, nesting: Nesting::default() })
            }
            Err(_) => self.reject(start, pieces),
        }
    }

    fn read_whole_json(
        &mut self,
        start: usize,
        read: usize,
        mut nesting: Nesting,
        end: Option<End>,
        pieces: &mut Vec<Piece>,
    ) -> Option<State> {
        let has_marker = !self.callable.format.open.is_empty();
        let json_end = match scan(&self.held[read..], &mut nesting) {
            Scan::Open if end.is_none() => {
                self.state = State::WholeJson { start, read: self.held.len(), nesting };
                return None;
            }
            Scan::Open if has_marker && end == Some(End::CutShort) => return self.drop_cut_call(),
            Scan::Open | Scan::NotJson => return self.reject(start, pieces),
            Scan::Closed(length) => read + length,
        };
        let are_offered = |calls: &Vec<WholeCall>| calls.iter().all(|call| self.callable.schema(&call.name).is_some());
        let Some(calls) = whole_json::calls(&self.held[start..json_end], has_marker).filter(are_offered) else {
            return self.reject(start, pieces);
        };
        for WholeCall { name, arguments, has_name_last } in calls {
            self.begin_call(Spelling { has_name_last, ..self.block }.new_id(""), name, pieces);
            emit(pieces, Piece::Arguments, if self.is_dropped() { "" } else { &arguments });
        }
        self.held.drain(..json_end);
        Some(State::AfterCall)
    }

    fn begin_call(&mut self, id: String, name: String, pieces: &mut Vec<Piece>) {
        self.calls += 1;
        if !self.is_dropped() {
            pieces.push(Piece::Call { id, name });
        }
    }

    /// Whether the latest call is one too many.
    pub fn is_dropped(&self) -> bool {
        self.calls > 1 && !self.callable.parallel
    }

    /// The start of a call that the reply did not get to finish is no content.
    fn drop_cut_call(&mut self) -> Option<State> {
        self.held.clear();
        Some(State::Prose)
    }

    /// No call starts at `held[start..]`, so what stands before that is content.
    fn reject(&mut self, start: usize, pieces: &mut Vec<Piece>) -> Option<State> {
        self.release(start, pieces);
        Some(match self.callable.format {
            format if format.open.is_empty() => State::Prose,
            // A list may have a comma after its last call.
            format if start == 0 => State::AfterCalls(format.after_calls),
            _ => State::Text,
        })
    }

    /// Drops `literal` if it comes next, and returns whether it does.
    fn skip(&mut self, literal: &str) -> Option<bool> {
        match head::after(&self.callable.markers.encode(literal), &self.held) {
            Ok((rest, _)) => self.held = rest.to_owned(),
            Err(Miss::NeedsMore) => return None,
            Err(Miss::Differs) => return Some(false),
        }
        Some(true)
    }

    /// Gives out the first `length` held bytes as content.
    fn release(&mut self, length: usize, pieces: &mut Vec<Piece>) {
        emit(pieces, Piece::Content, self.held.drain(..length).as_str());
    }
}

/// Takes what `reader` can from `held`. Returns its JSON, and whether it has ended.
fn read(reader: &mut Reader, held: &mut String) -> (String, bool) {
    let (mut rest, mut json) = (held.as_str(), String::new());
    let has_ended = reader.read(&mut rest, &mut json);
    held.drain(..held.len() - rest.len());
    (json, has_ended)
}
