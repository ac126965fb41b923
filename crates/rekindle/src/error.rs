//! The one error type of the library.

use rekindle_chat::Error as ChatError;
use rekindle_engine::Error as EngineError;
use rekindle_handoff::Error as HandoffError;

/// The result of any call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. It displays as one line that names the cause and the way out.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What kind of thing went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model could not be found, read, or placed on the device.
    Load,
    /// A text or a setting cannot be used.
    InvalidInput,
    /// The prompt does not fit the model's context or the KV cache. Nothing is ever cut to fit.
    TooLong,
    /// The reply failed on the way.
    Generation,
    /// A context file is damaged, of a newer version, or for other weights and without its text.
    ContextFile,
    /// A file could not be read or written.
    Io,
    /// The flag of [`Generation::interrupt`](crate::Generation::interrupt) was set.
    Interrupted,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

#[doc(hidden)]
impl From<EngineError> for Error {
    fn from(error: EngineError) -> Self {
        let kind = match error {
            EngineError::Model(_) | EngineError::Load(_) => ErrorKind::Load,
            EngineError::Invalid { .. } => ErrorKind::InvalidInput,
            EngineError::TooLong { .. } => ErrorKind::TooLong,
            EngineError::Interrupted => ErrorKind::Interrupted,
            EngineError::Fault(_) | EngineError::Backend(_) | EngineError::Stopped => ErrorKind::Generation,
        };
        Self::new(kind, error)
    }
}

#[doc(hidden)]
impl From<HandoffError> for Error {
    fn from(error: HandoffError) -> Self {
        let kind = match error {
            HandoffError::Engine(error) => return error.into(),
            HandoffError::Invalid { .. } => ErrorKind::InvalidInput,
            HandoffError::Refused(_) => ErrorKind::ContextFile,
            HandoffError::Io(_) | HandoffError::Full(_) => ErrorKind::Io,
            HandoffError::Cancelled => ErrorKind::Generation,
        };
        Self::new(kind, error)
    }
}

#[doc(hidden)]
impl From<ChatError> for Error {
    fn from(error: ChatError) -> Self {
        match error {
            ChatError::Engine(error) => error.into(),
            ChatError::Context(error) => error.into(),
            ChatError::Invalid { .. } | ChatError::Tool { .. } => Self::invalid(error),
        }
    }
}
