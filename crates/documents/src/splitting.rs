//! Splits text that has no headings, at places that its content chooses.
//!
//! Filling each piece in turn would move every later cut when a line is added. Here a range is cut at the break whose
//! following text has the lowest hash, so an edit moves only the cuts next to it, and other pieces keep their KV.

use std::ops::Range;

use twox_hash::XxHash3_128;

/// No cut leaves less than this, or less than an eighth of the range, which bounds the depth of the splitting.
const MIN_PIECE_BYTES: usize = 300;
const HASHED_BYTES: usize = 64;
const SENTENCE_ENDS: [char; 7] = ['.', '?', '!', '।', '؟', '۔', '…'];
/// These have no space after them.
const WIDE_SENTENCE_ENDS: [char; 3] = ['。', '？', '！'];
const CLOSING_MARKS: [char; 7] = ['"', '\'', '”', '’', ')', '*', '»'];

/// Adds pieces of at most `max_bytes` that together are `range`.
pub(crate) fn split(text: &str, range: Range<usize>, max_bytes: usize, pieces: &mut Vec<Range<usize>>) {
    if range.len() <= max_bytes {
        return pieces.push(range);
    }
    let margin = MIN_PIECE_BYTES.max(range.len() / 8);
    let start = text.ceil_char_boundary(range.start + margin);
    let middle = &text[start..text.floor_char_boundary(range.end - margin)];
    let after =
        |separator| middle.match_indices(separator).map(move |(at, found): (usize, &str)| start + at + found.len());
    let cut = lowest_hash(text, after("\n\n"))
        .or_else(|| lowest_hash(text, after("\n").filter(|&at| !is_wrapped(text, at))))
        .or_else(|| lowest_hash(text, sentence_starts(middle).map(|at| start + at)))
        .or_else(|| lowest_hash(text, after("\n")))
        .or_else(|| lowest_hash(text, after(" ")))
        .unwrap_or(text.floor_char_boundary(range.start.midpoint(range.end)));
    split(text, range.start..cut, max_bytes, pieces);
    split(text, cut..range.end, max_bytes, pieces);
}

fn lowest_hash(text: &str, cuts: impl Iterator<Item = usize>) -> Option<usize> {
    cuts.min_by_key(|&cut| XxHash3_128::oneshot(&text.as_bytes()[cut..text.len().min(cut + HASHED_BYTES)]))
}

/// Whether the line that starts at `offset` goes on with a sentence.
pub(crate) fn is_wrapped(text: &str, offset: usize) -> bool {
    let is_open =
        text[..offset].trim_end_matches('\n').ends_with(|last: char| last.is_alphanumeric() || ",-".contains(last));
    is_open && text[offset..].starts_with(char::is_lowercase)
}

/// Where each sentence, row or list item starts, but for the first.
pub(crate) fn sentence_starts(text: &str) -> impl Iterator<Item = usize> {
    let (mut has_ended, mut may_start, mut after_line_end) = (false, false, false);
    text.char_indices().filter_map(move |(at, character)| {
        if character.is_whitespace() {
            (may_start, after_line_end) = (may_start || has_ended, after_line_end || character == '\n');
            return None;
        }
        // After an abbreviation, a sentence mostly goes on in lower case.
        let is_start = (may_start && !character.is_lowercase()) || (after_line_end && !is_wrapped(text, at));
        has_ended = SENTENCE_ENDS.contains(&character) || (has_ended && CLOSING_MARKS.contains(&character));
        (may_start, after_line_end) = (WIDE_SENTENCE_ENDS.contains(&character), false);
        is_start.then_some(at)
    })
}
