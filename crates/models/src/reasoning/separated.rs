//! What the parser of a reply gives out.

/// A part of a reply, without markers. Its reasoning comes before its answer.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Separated {
    pub reasoning: String,
    pub answer: String,
    /// In the harmony format: the answer from here on is addressed to the tool of this name, and is its arguments.
    pub recipient: Option<String>,
    /// The header has it after the channel, as gpt-oss mostly writes it, and not before, as its template does.
    pub is_recipient_late: bool,
}
