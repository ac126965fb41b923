//! Finds the first word after a call. Punctuation and stray closing tags may stand between two calls.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AfterCall {
    Punctuation,
    TagStart,
    ClosingTag,
    Words,
}

impl AfterCall {
    pub fn after(self, text: &str) -> Self {
        text.chars().fold(self, |state, next| match (state, next) {
            (Self::Words, _) => Self::Words,
            (_, '<') => Self::TagStart,
            (Self::TagStart, '/') | (Self::ClosingTag, 'a'..='z' | 'A'..='Z' | '_') => Self::ClosingTag,
            _ if next.is_alphanumeric() => Self::Words,
            _ => Self::Punctuation,
        })
    }
}
