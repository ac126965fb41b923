//! From users' files to the passages that answer a question. This crate knows nothing of models.
//!
//! An [`Extractor`] turns a file's bytes into a [`TextFile`], and [`read_paths`] does that for files and folders. A
//! [`Collection`] cuts its files into sections, searches them, and makes a [`Citation`] of a section.

mod citation;
mod collection;
mod extract;
mod file;
mod folder;
mod outline;
mod search;
mod sections;
mod splitting;
mod unreadable;

pub use citation::Citation;
pub use collection::{Collection, Reading};
pub use extract::{Extracted, Extractor, MAX_TEXT, WORKER_COMMAND, decode, run_worker};
pub use file::{TextFile, printable};
pub use folder::{Contents, ReadError, Skipped, read_paths};
pub use search::{Query, SearchResult, SectionId, bm25, without_middle};
pub use unreadable::Unreadable;
