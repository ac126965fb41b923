//! Writes the header of an earlier call as gpt-oss mostly does, which its template cannot.

use crate::tokenizer::Marks;

/// As a call's `content_type`, in [markup](super::ChatTemplate::markup), it also puts the recipient after the channel.
pub const CONSTRAINED_JSON: &str = "<|constrain|>json";
const CHANNEL: &str = "<|channel|>commentary";

/// Only marked text matches, so users' text is never changed.
pub(super) fn move_recipients(rendered: &str, marks: &Marks) -> String {
    let [channel, content_type] = [CHANNEL, CONSTRAINED_JSON].map(|text| marks.mark_source(text));
    let header_end = format!("{channel} {content_type}");
    let moved = |part: &str| {
        let (before, recipient) = part.strip_suffix(&header_end)?.rsplit_once(" to=")?;
        Some(format!("{before}{channel} to={recipient} {content_type}"))
    };
    rendered.split_inclusive(&header_end).map(|part| moved(part).unwrap_or_else(|| part.to_owned())).collect()
}
