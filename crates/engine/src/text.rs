//! Turns token bytes into text that is safe to send: whole characters, and nothing that a stop string may yet claim.

use rekindle_dialect::ReplyParser;

use crate::ReplyFormat;

pub(crate) struct TextStream {
    decoder: encoding_rs::Decoder,
    stops: Vec<(String, Stop)>,
    include_stop: bool,
    format: Option<ReplyFormat>,
    /// Decoded, but not yet sent.
    held: String,
    /// So many of the last decoded bytes belong to the answer.
    answer_bytes: usize,
    strip_space: bool,
}

/// What ended a text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stop {
    /// The request's stop string with this index.
    String(usize),
    EndOfTurn,
}

impl TextStream {
    /// With `strip_space`, a space at the very start is dropped.
    pub fn new(stops: Vec<String>, include_stop: bool, strip_space: bool) -> Self {
        let decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
        let stops = stops.into_iter().zip((0..).map(Stop::String)).collect();
        Self { decoder, stops, include_stop, format: None, held: String::new(), answer_bytes: 0, strip_space }
    }

    pub fn in_format(mut self, format: Option<ReplyFormat>) -> Self {
        let spelled_end = format.as_ref().and_then(|format| format.end_of_turn).filter(|end| end.token.is_none());
        self.stops.extend(spelled_end.map(|end| (end.spelling.to_owned(), Stop::EndOfTurn)));
        Self { format, ..self }
    }

    /// Whether `token`, if it came next, would be the format's end of the turn.
    pub fn ends_turn(&self, token: u32) -> bool {
        let answering = self.format.as_ref().filter(|format| !format.reasoning.is_reasoning());
        answering.and_then(|format| format.end_of_turn?.token) == Some(token) && !self.is_in_string(self.held.len())
    }

    /// Takes the next token and its bytes, and returns the text that is now certain and what ended it. A stop string
    /// that ends in this token counts only if it `may_stop`.
    pub fn push(&mut self, token: u32, mut bytes: &[u8], last: bool, may_stop: bool) -> (String, Option<Stop>) {
        if !bytes.is_empty() && std::mem::take(&mut self.strip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let earlier = self.held.len();
        self.held.reserve(self.decoder.max_utf8_buffer_length(bytes.len()).expect("a token is short"));
        let (_, read, _) = self.decoder.decode_to_string(bytes, &mut self.held, last);
        debug_assert_eq!(read, bytes.len());
        self.follow_answer(token, earlier);

        let find_new = |(text, stop): &(String, Stop)| {
            let from = self.held.ceil_char_boundary((earlier + 1).saturating_sub(text.len()).max(self.answer_start()));
            let mut starts = self.held[from..].match_indices(text).map(|(start, _)| from + start);
            let start = starts.find(|&start| *stop != Stop::EndOfTurn || !self.is_in_string(start))?;
            Some((start, *stop, text.len()))
        };
        let found = self.stops.iter().filter(|_| may_stop).filter_map(find_new).min();
        let is_marker = self.format.as_ref().is_some_and(|format| format.markers.contains(&token));
        let certain = match found {
            Some((start, Stop::String(_), length)) if self.include_stop => start + length,
            Some((start, ..)) => start,
            None if last || is_marker => self.held.len(),
            None => self.start_of_possible_stop(),
        };
        let sent_answer = self.answer_start().min(certain)..certain;
        if let Some(format) = &mut self.format {
            format.nesting = format.nesting_after(&self.held[sent_answer]);
        }
        let text: String = self.held.drain(..certain).collect();
        if let Some(calls) = self.format.as_mut().and_then(|format| format.calls.as_mut()) {
            calls.push(token, &text);
        }
        let past_calls = (may_stop && self.is_past_calls()).then_some(Stop::EndOfTurn);
        (text, past_calls.or(found.map(|(_, stop, _)| stop)))
    }

    /// Whether the text has gone on after the reply's tool calls. The client never sees that part.
    pub fn is_past_calls(&self) -> bool {
        self.format.as_ref().and_then(|format| format.calls.as_ref()).is_some_and(ReplyParser::is_past_calls)
    }

    pub fn holds_text(&self) -> bool {
        !self.held.is_empty()
    }

    /// Where the answer starts in the held text.
    fn answer_start(&self) -> usize {
        self.held.ceil_char_boundary(self.held.len().saturating_sub(self.answer_bytes))
    }

    /// Whether the held text is inside a JSON string at `position`, which is in the answer.
    fn is_in_string(&self, position: usize) -> bool {
        let answer = &self.held[self.answer_start()..position];
        self.format.as_ref().is_some_and(|format| format.nesting_after(answer).is_in_string())
    }

    /// Counts the part of the answer in the held text from `start` on, which came with `token`.
    fn follow_answer(&mut self, token: u32, start: usize) {
        let text = &self.held[start..];
        let answer = self.format.as_mut().map_or(text.len(), |format| format.reasoning.push(token, text).answer.len());
        self.answer_bytes = if answer < text.len() { answer } else { self.answer_bytes + answer };
    }

    fn start_of_possible_stop(&self) -> usize {
        let may_grow_into_a_stop =
            |&start: &usize| self.stops.iter().any(|(text, _)| text.starts_with(&self.held[start..]));
        self.held.char_indices().map(|(start, _)| start).find(may_grow_into_a_stop).unwrap_or(self.held.len())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The pieces of text sent for `tokens`, and whether a stop string ended them.
    fn stream(tokens: &[&[u8]], stops: &[&str]) -> (Vec<String>, bool) {
        let mut text = TextStream::new(stops.iter().map(|stop| stop.to_string()).collect(), false, false);
        let mut pieces = Vec::new();
        for (index, token) in tokens.iter().enumerate() {
            let (piece, stopped) = text.push(0, token, index + 1 == tokens.len(), true);
            pieces.push(piece);
            if stopped.is_some() {
                return (pieces, true);
            }
        }
        (pieces, false)
    }

    #[test]
    fn a_character_waits_for_its_last_byte() {
        let (pieces, _) = stream(&[b"a\xF0\x9F", b"\x94", b"\xA5b", b"\xE2"], &[]);
        assert_eq!(pieces, ["a", "", "🔥b", "\u{FFFD}"]);
    }

    #[test]
    fn the_start_of_a_stop_string_waits_until_it_is_settled() {
        assert_eq!(stream(&[b"x h", b"a h", b"o", b" h"], &[" ha ha"]).0, ["x", "", " ha ho", " h"]);
        let (pieces, stopped) = stream(&[b"x h", b"a h", b"a!", b"more"], &["a!", " ha ha"]);
        assert_eq!((pieces.concat().as_str(), pieces.len(), stopped), ("x", 3, true));
    }

    #[test]
    fn only_the_first_space_is_stripped() {
        let mut text = TextStream::new(Vec::new(), false, true);
        assert_eq!([&b""[..], b"  a", b" b"].map(|token| text.push(0, token, false, true).0), ["", " a", " b"]);
    }

    #[test]
    fn a_stop_string_that_ended_too_early_does_not_count_later() {
        let mut text = TextStream::new(vec!["ab".into(), "b".into()], true, false);
        let pushed = [("xab", false), ("a", true), ("bc", true)]
            .map(|(token, may_stop)| text.push(0, token.as_bytes(), false, may_stop));
        assert_eq!(pushed, [("x".into(), None), ("ab".into(), None), ("ab".into(), Some(Stop::String(0)))]);
    }

    proptest! {
        #[test]
        fn any_cut_gives_the_text_up_to_the_stop(
            bytes in prop::collection::vec(prop::sample::select(&b"ab\xC3\xA9\xE2\x82\xAC"[..]), 1..40),
            stop in "[abé€]{1,3}",
            size in 1..6usize,
        ) {
            let whole = String::from_utf8_lossy(&bytes);
            let (pieces, stopped) = stream(&bytes.chunks(size).collect::<Vec<_>>(), &[&stop]);
            prop_assert_eq!(pieces.concat(), whole.split(&stop).next().unwrap());
            prop_assert_eq!(stopped, whole.contains(&stop));
        }
    }
}
