//! What a back end can fail with.

use bytesize::ByteSize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The device cannot be used. The message names what is missing and how to get it.
    #[error("{0}")]
    Unavailable(String),
    /// The back end has no kernel for a shape of this model.
    #[error("{0}")]
    Unsupported(String),
    #[error("out of memory: could not allocate {} for {what}", ByteSize(*bytes as u64))]
    OutOfMemory { what: &'static str, bytes: usize },
    /// The device failed while running. Its state is then unknown.
    #[error("the device failed: {0}")]
    Device(String),
}
