//! Which tokens each KV page holds, who uses it, and which page to give up next. This crate deals in page ids and
//! never sees a tensor.

mod group;
mod index;
mod key;
mod pool;

pub use group::{PageGroup, PageTable, Usage};
pub use key::Key;
