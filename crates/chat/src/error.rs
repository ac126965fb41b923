//! Why a chat request cannot be answered.

use std::fmt::Display;

use rekindle_engine::Error as EngineError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `field` is a path as chat completions have it, such as `tools[0].function.name`.
    #[error("{field} {reason}")]
    Invalid { field: String, reason: String },
    /// What a strict or a custom tool asks for cannot be enforced.
    #[error("tools has the {kind} tool {name}, whose {part} {reason}")]
    Tool { kind: &'static str, name: String, part: &'static str, reason: String },
    #[error(transparent)]
    Engine(#[from] EngineError),
    #[error(transparent)]
    Context(#[from] rekindle_handoff::Error),
}

impl Error {
    pub(crate) fn is_too_long(&self) -> bool {
        match self {
            Self::Engine(error) => matches!(error, EngineError::TooLong { .. }),
            Self::Context(error) => error.is_too_long(),
            Self::Invalid { .. } | Self::Tool { .. } => false,
        }
    }

    pub(crate) fn invalid(field: impl Display, reason: impl Display) -> Self {
        Self::Invalid { field: field.to_string(), reason: reason.to_string() }
    }
}

/// Rendering and tokenizing fail only on what they were given.
impl From<rekindle_models::Error> for Error {
    fn from(error: rekindle_models::Error) -> Self {
        Self::invalid("messages", format!("cannot be used: {error}"))
    }
}

/// Names `field` as the source of a grammar that cannot be used.
pub(crate) fn blame(error: EngineError, field: &str) -> Error {
    match error {
        EngineError::Invalid { field: "grammar", reason } => Error::invalid(field, reason),
        other => other.into(),
    }
}
