//! The processes and folders that a benchmark makes. They go when they are dropped, and when a signal ends the run.

mod child;
mod interrupt;
mod json_lines;
mod scratch;

pub(crate) use child::{Child, this_program, with_huge_pages};
pub use interrupt::clean_up_on_signals;
pub use json_lines::CommandLine;
pub(crate) use json_lines::{Identity, JsonLines};
pub(crate) use scratch::ScratchFolder;
