//! A model's hyperparameters, read alike from `config.json` and from a GGUF file's metadata.
//!
//! A [`Config`] remembers which keys its family has read, so that the rest can be [refused](Config::refuse_unread) if
//! they would change the result.

mod decoder;
pub(crate) mod keys;
mod recurrent;
mod refusals;
mod rope;
mod source;

pub(crate) use keys::Key;
pub(crate) use recurrent::StateKeys;
pub(crate) use source::Config;
