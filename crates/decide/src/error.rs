//! Why a decision was refused, or failed.

use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A `field` is the path of what is at fault in a request, such as `questions.team.criteria` or `state`.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{field} {reason}")]
    Invalid { field: String, reason: String },
    /// Nothing is ever cut to fit.
    #[error("{message}")]
    TooLong { field: String, message: String },
    #[error(transparent)]
    Engine(#[from] rekindle_engine::Error),
}

impl Error {
    pub fn context_for_an_encoder() -> Self {
        Self::invalid("context", "needs a chat model; send an encoder the state itself")
    }

    pub(crate) fn invalid(field: impl Display, reason: impl Display) -> Self {
        Self::Invalid { field: field.to_string(), reason: reason.to_string() }
    }

    /// `reason` finishes the sentence that starts with the field's name.
    pub(crate) fn too_long(field: impl Display, reason: impl Display) -> Self {
        Self::TooLong { field: field.to_string(), message: format!("{field} {reason}") }
    }

    /// For a text that the tokenizer or the chat template cannot take.
    pub(crate) fn unusable<E: Display>(field: impl Display) -> impl Fn(E) -> Self {
        move |error| Self::invalid(&field, format!("cannot be used: {error}"))
    }
}
