//! Why a context could not be made, opened or kept.

use std::fmt::Display;
use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `field` is a field of a [`Recipe`](crate::Recipe) or of a request, and `reason` finishes the sentence.
    #[error("{field} {reason}")]
    Invalid { field: &'static str, reason: String },
    /// The file cannot be used. The message finishes a sentence that starts with its name.
    #[error("the context file {0}")]
    Refused(String),
    /// The store is full.
    #[error("{0}")]
    Full(String),
    #[error(transparent)]
    Engine(#[from] rekindle_engine::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("packing was cancelled")]
    Cancelled,
}

impl Error {
    pub fn invalid(field: &'static str, reason: impl Display) -> Self {
        Self::Invalid { field, reason: reason.to_string() }
    }

    pub fn is_too_long(&self) -> bool {
        matches!(self, Self::Engine(rekindle_engine::Error::TooLong { .. }))
    }

    pub(crate) fn damaged(cause: impl Display) -> Self {
        Self::Refused(format!("is damaged: {cause}; pack or copy it again"))
    }
}

/// Rendering and tokenizing fail only on what they were given.
impl From<rekindle_models::Error> for Error {
    fn from(error: rekindle_models::Error) -> Self {
        Self::invalid("messages", format!("cannot be used: {error}"))
    }
}
