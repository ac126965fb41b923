//! Why a model did not load.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Backend(#[from] rekindle_kernels::Error),
    #[error(transparent)]
    Model(#[from] rekindle_models::Error),
    /// The weights or the cache do not fit. The message gives both sizes and the way out.
    #[error("too little memory: {0}")]
    Memory(String),
    /// A lower tier's settings cannot work.
    #[error(transparent)]
    Tiers(std::io::Error),
}
