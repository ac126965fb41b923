//! Turns token bytes into text that is safe to send: whole characters, and nothing that a stop string may yet claim.

pub(crate) struct TextStream {
    decoder: encoding_rs::Decoder,
    stops: Vec<String>,
    include_stop: bool,
    /// Decoded, but not yet sent.
    held: String,
    strip_space: bool,
}

impl TextStream {
    /// With `strip_space`, a space at the very start is dropped.
    pub fn new(stops: Vec<String>, include_stop: bool, strip_space: bool) -> Self {
        let decoder = encoding_rs::UTF_8.new_decoder_without_bom_handling();
        Self { decoder, stops, include_stop, held: String::new(), strip_space }
    }

    /// Takes the next token's bytes, and returns the text that is now certain and the index of the stop string that
    /// ended it. A stop string that ends in this token counts only if it `may_stop`.
    pub fn push(&mut self, mut bytes: &[u8], last: bool, may_stop: bool) -> (String, Option<usize>) {
        if !bytes.is_empty() && std::mem::take(&mut self.strip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let earlier = self.held.len();
        self.held.reserve(self.decoder.max_utf8_buffer_length(bytes.len()).expect("a token is short"));
        let (_, read, _) = self.decoder.decode_to_string(bytes, &mut self.held, last);
        debug_assert_eq!(read, bytes.len());

        let find_new = |(index, stop): (usize, &String)| {
            let from = self.held.ceil_char_boundary((earlier + 1).saturating_sub(stop.len()));
            self.held[from..].find(stop).map(|start| (from + start, index))
        };
        let stop = self.stops.iter().enumerate().filter(|_| may_stop).filter_map(find_new).min();
        let certain = match stop {
            Some((start, index)) if self.include_stop => start + self.stops[index].len(),
            Some((start, _)) => start,
            None if last => self.held.len(),
            None => self.start_of_possible_stop(),
        };
        (self.held.drain(..certain).collect(), stop.map(|(_, index)| index))
    }

    /// Gives up the text that is held because a stop string may start in it.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }

    pub fn holds_text(&self) -> bool {
        !self.held.is_empty()
    }

    fn start_of_possible_stop(&self) -> usize {
        let may_grow_into_a_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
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
            let (piece, stopped) = text.push(token, index + 1 == tokens.len(), true);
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
        assert_eq!([&b""[..], b"  a", b" b"].map(|token| text.push(token, false, true).0), ["", " a", " b"]);
    }

    #[test]
    fn a_stop_string_that_ended_too_early_does_not_count_later() {
        let mut text = TextStream::new(vec!["ab".into(), "b".into()], true, false);
        let pushed = [("xab", false), ("a", true), ("bc", true)]
            .map(|(token, may_stop)| text.push(token.as_bytes(), false, may_stop));
        assert_eq!(pushed, [("x".into(), None), ("ab".into(), None), ("ab".into(), Some(0))]);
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
