//! Matches the fixed parts of a call against text that may still grow.

use crate::format::MODEL_ID;

pub(super) enum Miss {
    /// The text ends before it is clear.
    NeedsMore,
    Differs,
}

/// The text after `literal`, and the id that the model wrote in it, if any. Blank space does not count.
pub(super) fn after<'a>(literal: &str, mut text: &'a str) -> Result<(&'a str, &'a str), Miss> {
    let mut id = "";
    for expected in literal.chars().filter(|character| !character.is_ascii_whitespace()) {
        text = text.trim_ascii_start();
        if expected == MODEL_ID {
            (id, text) = word(text, |character| character.is_ascii_alphanumeric())?;
        } else if text.is_empty() {
            return Err(Miss::NeedsMore);
        } else {
            text = text.strip_prefix(expected).ok_or(Miss::Differs)?;
        }
    }
    Ok((text, id))
}

/// Splits a tool's name off the start of `text`.
pub(super) fn name(text: &str) -> Result<(&str, &str), Miss> {
    word(text.trim_ascii_start(), crate::is_name_character)
}

fn word(text: &str, is_part: fn(char) -> bool) -> Result<(&str, &str), Miss> {
    match text.find(|character| !is_part(character)) {
        Some(end) => Ok(text.split_at(end)),
        None if text.len() > crate::MAX_NAME_BYTES => Err(Miss::Differs),
        None => Err(Miss::NeedsMore),
    }
}
