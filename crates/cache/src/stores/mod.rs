//! Places that keep named bytes. They know nothing of pages, and nothing that they return is trusted.

mod disk;
mod recent_uses;
mod redis;
mod remote;
mod s3;
mod s3_settings;

use std::collections::BTreeSet;
use std::time::SystemTime;
use std::{fmt, io};

pub use disk::{DiskStore, DiskUsage};
pub use remote::{RemoteStore, RemoteUrl};

/// The length of every name, in lower-case hex digits. By it a store knows Rekindle's entries from anything else.
pub(crate) const NAME_LENGTH: usize = 64;

fn is_name(name: &str) -> bool {
    name.len() == NAME_LENGTH && name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `name` is an entry's, and starts with one of the `prefixes`.
fn has_prefix(name: &str, prefixes: &BTreeSet<&str>) -> bool {
    is_name(name) && prefixes.range::<&str, _>(..=name).next_back().is_some_and(|prefix| name.starts_with(prefix))
}

pub type NameFilter<'a> = &'a (dyn Fn(&str) -> bool + Sync);

/// It displays as its address, without credentials.
pub trait Store: fmt::Display + Send + Sync {
    /// Returns the entry's length, if there is one. It fills `into` only if that has the same length.
    fn get(&self, name: &str, into: &mut [u8]) -> io::Result<Option<usize>>;
    /// Stores an entry whole or not at all. A store that evicts goes by `last_used`.
    fn put(&self, name: &str, bytes: &[u8], last_used: SystemTime) -> io::Result<()>;
    /// Removes the entries whose names start with one of the `prefixes` and pass `filter`, and returns how many there
    /// were. No prefix may start with another.
    fn remove_matching(&self, prefixes: &BTreeSet<&str>, filter: NameFilter) -> io::Result<usize>;
    /// Removes the entries whose names start with `prefix`, and returns how many there were.
    fn clear(&self, prefix: &str) -> io::Result<usize> {
        self.remove_matching(&[prefix].into(), &|_| true)
    }
    /// Renews an entry's `last_used`, if it is there. This process's evictions go by it at once, and other processes'
    /// after [`write_uses`](Self::write_uses).
    fn touch(&self, _name: &str, _last_used: SystemTime) {}
    fn write_uses(&self) {}
    /// The bytes that it holds and may hold, as far as it knows without asking.
    fn fill(&self) -> Option<(u64, u64)> {
        None
    }
}
