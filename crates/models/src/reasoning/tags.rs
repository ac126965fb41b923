//! Parses a reply whose reasoning stands between two tags.

use std::mem::take;

use super::format::{Marker, Tags, Thinking};
use super::separated::Separated;

#[derive(Clone)]
pub(super) struct TagParser {
    tags: Tags,
    state: State,
    held: String,
}

#[derive(Clone, Copy)]
enum State {
    /// The reply may yet open a block.
    Undecided,
    /// After the opening tag, where its label may follow.
    Opened,
    /// In the blank space at the start of the block.
    Labelled,
    Reasoning,
    /// In the blank space after the block.
    Closed,
    /// In an answer that has begun with its opening tag.
    Wrapped(&'static str),
    Answering,
}

impl TagParser {
    pub fn new(tags: Tags, thinking: Thinking) -> Self {
        let state = match thinking {
            Thinking::Never => State::Answering,
            Thinking::Possible => State::Undecided,
            Thinking::Begun => State::Labelled,
            Thinking::Continued => State::Reasoning,
        };
        Self { tags, state, held: String::new() }
    }

    pub fn push(&mut self, token: u32, text: &str) -> Separated {
        let Tags { open, close, .. } = self.tags;
        let Some(marker) = [open, close].into_iter().find(|&marker| marker.is(token) && self.takes(marker)) else {
            self.held.push_str(text);
            return self.advance(false);
        };
        // The text spells the marker if the request keeps special tokens.
        self.held.push_str(text.strip_suffix(marker.spelling).unwrap_or(text));
        if matches!(self.state, State::Undecided) && self.held.trim().is_empty() {
            self.held.clear();
        }
        let has_answer = matches!(self.state, State::Answering | State::Wrapped(_));
        let before = self.advance(true);
        // A special token is a marker wherever it stands: Gemma 4 may open a block although thinking is off.
        if marker == open {
            self.state = State::Opened;
        } else if !has_answer {
            self.state = State::Closed;
        }
        before
    }

    /// A tag that is not a special token is also a word that a reply may use, and is a marker only in its place.
    fn takes(&self, marker: Marker) -> bool {
        match self.state {
            _ if marker.is_special => true,
            State::Undecided => marker == self.tags.open && self.held.trim().is_empty(),
            _ => marker == self.tags.close && self.is_reasoning(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Opened | State::Labelled | State::Reasoning)
    }

    pub fn finish(&mut self) -> Separated {
        self.advance(true)
    }

    /// Gives out the held text whose meaning is certain. If it `is_complete`, nothing stays held.
    fn advance(&mut self, is_complete: bool) -> Separated {
        let Tags { open, label, close, around_answer } = self.tags;
        let [spelled_open, spelled_close] = [open, close].map(|tag| tag.token.is_none().then_some(tag.spelling));
        let mut separated = Separated::default();
        loop {
            let trimmed = self.held.trim_start();
            let may_become = |word: &str| word.starts_with(trimmed) && !is_complete;
            let (state, rest) = match self.state {
                State::Undecided => match spelled_open.and_then(|tag| trimmed.strip_prefix(tag)) {
                    Some(rest) => (State::Opened, rest),
                    None if may_become(spelled_open.unwrap_or_default()) => break,
                    None => (State::Answering, self.held.as_str()),
                },
                State::Opened => match trimmed.strip_prefix(label) {
                    Some(rest) => (State::Labelled, rest),
                    None if may_become(label) => break,
                    None => (State::Labelled, trimmed),
                },
                State::Labelled | State::Closed if trimmed.is_empty() => break,
                State::Labelled => (State::Reasoning, trimmed),
                State::Closed => match around_answer {
                    Some([start, end]) if trimmed.starts_with(start) => (State::Wrapped(end), &trimmed[start.len()..]),
                    Some([start, _]) if may_become(start) => break,
                    _ => (State::Answering, trimmed),
                },
                State::Wrapped(end) => {
                    let Some((answer, rest)) = self.held.split_once(end) else {
                        let awaited =
                            self.held.rfind('<').filter(|&at| end.starts_with(&self.held[at..]) && !is_complete);
                        separated.answer.extend(self.held.drain(..awaited.unwrap_or(self.held.len())));
                        break;
                    };
                    separated.answer.push_str(answer);
                    (State::Answering, rest)
                }
                State::Reasoning => {
                    let Some((thought, rest)) = spelled_close.and_then(|tag| self.held.split_once(tag)) else {
                        let awaited = spelled_close.filter(|_| !is_complete).unwrap_or_default();
                        separated.reasoning.extend(self.held.drain(..settled_before(awaited, &self.held)));
                        break;
                    };
                    separated.reasoning.push_str(thought.trim_end());
                    (State::Closed, rest)
                }
                State::Answering => {
                    separated.answer += &take(&mut self.held);
                    break;
                }
            };
            (self.state, self.held) = (state, rest.to_owned());
        }
        if is_complete {
            self.held.clear();
        }
        separated
    }
}

/// The length of `text` without an end that may yet become `marker`, and without the blank space before that.
pub fn settled_before(marker: &str, text: &str) -> usize {
    let mut starts = marker.char_indices().rev().map(|(length, _)| length);
    let begun = starts.find(|&length| text.ends_with(&marker[..length])).unwrap_or(0);
    text[..text.len() - begun].trim_end().len()
}
