//! A stored conversation is a chain of turns, which later responses share instead of copying.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rekindle_handoff::ContextId;

use super::item::Item;
use crate::files::Files;

/// What stands before a conversation's first item.
#[derive(Clone, PartialEq)]
pub enum Source {
    Context(ContextId),
    Document(Arc<str>),
    Files(Files),
}

/// The input and the output of one response.
pub struct Turn {
    pub(super) previous: Option<Arc<Turn>>,
    /// The same for every turn of a chain.
    pub source: Option<Source>,
    pub(super) input: Vec<Arc<Item>>,
    pub(super) output: Vec<Arc<Item>>,
    /// Of this turn and all before it.
    pub(super) chain_bytes: usize,
    pub(super) _reservation: Reservation,
}

impl Turn {
    /// The conversation up to the end of this turn, oldest first.
    pub fn items(&self) -> Vec<&Arc<Item>> {
        let chain = Vec::from_iter(std::iter::successors(Some(self), |turn| turn.previous.as_deref()));
        chain.into_iter().rev().flat_map(|turn| turn.input.iter().chain(&turn.output)).collect()
    }

    /// The conversation that this turn's output answers, oldest first.
    pub fn input_items(&self) -> Vec<&Arc<Item>> {
        let mut items = self.items();
        items.truncate(items.len() - self.output.len());
        items
    }
}

/// Frees a chain in a loop, since a long one would overflow the stack if each turn dropped the one before it.
impl Drop for Turn {
    fn drop(&mut self) {
        let mut previous = self.previous.take();
        while let Some(mut turn) = previous.and_then(Arc::into_inner) {
            previous = turn.previous.take();
        }
    }
}

/// Bytes that count against the store's size until this is dropped. A turn stays in memory after its own response has
/// left the store, for as long as a later one goes on from it.
pub(super) struct Reservation {
    used_bytes: Arc<AtomicUsize>,
    bytes: usize,
}

impl Reservation {
    pub(super) fn new(used_bytes: &Arc<AtomicUsize>, bytes: usize) -> Self {
        used_bytes.fetch_add(bytes, Ordering::Relaxed);
        Self { used_bytes: used_bytes.clone(), bytes }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.used_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
