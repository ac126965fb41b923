//! Hands a read document to another agent. This crate knows nothing of HTTP.
//!
//! The sender's [`Agent`] turns a [`Source`] into a [`ContextFile`] as a [`Recipe`] says: through `kv`, as the model's
//! keys and values, or through `text`. The receiver's agent opens the file as a [`Context`], which makes the prompt for
//! any question. A [`ContextStore`] keeps files under ids.

mod agent;
mod compatibility;
mod context;
mod error;
mod extension;
mod file;
mod files;
mod kv;
mod pack;
mod packer;
mod recipe;
mod source;
mod store;
mod text;

pub use agent::Agent;
pub use context::{Context, Prompt, ServedFrom};
pub use error::{Error, Result};
pub use file::{ContextFile, Description, FileText, KvHeader, SourceKind, StateHeader, WindowHeader};
pub use files::source_to_pack;
pub use packer::{Packer, Progress, Stage};
pub use recipe::{Codec, Method, Quantizer, Recipe, Select};
pub use source::{Source, Turns};
pub use store::{ContextId, ContextName, ContextStore, Incoming, Removed, Stored};
