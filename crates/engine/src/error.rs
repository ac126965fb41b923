//! Why a model did not load or a request did not succeed.

use rekindle_kernels::sampling::Fault;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] rekindle_models::Error),
    #[error(transparent)]
    Load(#[from] rekindle_executor::Error),
    /// The request is at fault. `field` is the name of a [`Request`](crate::Request) or
    /// [`Sampling`](crate::Sampling) field, or `model`.
    #[error("{field} {reason}")]
    Invalid { field: &'static str, reason: String },
    /// The prompt and one token of reply exceed the model's context, or the whole KV cache.
    #[error("{message}")]
    TooLong { message: String, tokens: usize, limit: usize },
    /// This request failed on the way. Others are not affected.
    #[error(transparent)]
    Fault(#[from] Fault),
    #[error(transparent)]
    Backend(#[from] rekindle_kernels::Error),
    #[error("the engine has stopped after an earlier failure")]
    Stopped,
    /// The caller asked for that, as by Ctrl-C.
    #[error("the reply was interrupted")]
    Interrupted,
}

impl Error {
    pub(crate) fn invalid(field: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid { field, reason: reason.into() }
    }
}
