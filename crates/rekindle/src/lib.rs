//! An LLM inference engine for work that returns to the same context.
//!
//! A [`Model`] reads a [`Document`] once and then answers any number of questions from its cached KV. It is exact:
//! for one build, device and weight format, a request gives the same tokens and the same log-probability bits
//! whatever else runs beside it and whatever is cached.
//!
//! ```no_run
//! use rekindle::{Generation, Model};
//!
//! let model = Model::load(rekindle::DEFAULT_MODEL)?;
//! let document = model.document(&std::fs::read_to_string("handbook.md")?)?;
//! for piece in document.ask("How many days of leave do I get?", &Generation::default())? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Files`] reads PDF, Word and other files, or whole folders, of any length.
//!
//! The default feature, `cli`, builds the `rekindle` command with its server and benchmarks. A program that only uses
//! the library sets `default-features = false`.

#![warn(missing_docs, missing_debug_implementations)]

#[cfg(feature = "cli")]
mod cli;
mod context_file;
mod document;
mod error;
mod files;
mod generation;
mod loader;
mod model;
mod packing;
mod reply;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main as run_command_line;
pub use context_file::ContextFile;
pub use document::Document;
pub use error::{Error, ErrorKind, Result};
pub use files::{FileReader, Files};
pub use generation::Generation;
pub use loader::{DEFAULT_MODEL, Kv, Loader, Weights};
pub use model::{Message, Model};
pub use packing::Packing;
pub use rekindle_documents::{Citation, Reading};
pub use rekindle_engine::{Device, Draft, Verify};
pub use rekindle_handoff::{Codec, Method, Select};
pub use reply::{Answer, FinishReason, Reply, Token};
