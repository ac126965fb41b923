//! The drafter's group of pages, whose tables follow the target's.
//!
//! Its KV comes from the target's hidden states, so it can be made only while the target computes the same tokens.

use std::iter;
use std::time::Instant;

use rekindle_cache::{Key, PageGroup, PageTable};
use rekindle_kernels::{Batch, PageCopy, Slots, Span};

use crate::sequence::Sequence;

pub(crate) struct DrafterPages {
    pub pages: PageGroup,
    root: Key,
}

impl DrafterPages {
    pub fn new(pages: PageGroup, root: Key) -> Self {
        Self { pages, root }
    }

    /// `None` for a sequence that goes without the drafter.
    pub fn open(&mut self, sequence: &Sequence, copies: &mut Vec<PageCopy>) -> Option<PageTable> {
        let root = sequence.may_use_drafter().then(|| self.root_of(sequence))?;
        self.pages.open(root, sequence.reusable(), sequence.tokens.len(), copies)
    }

    pub fn start_load(&mut self, table: &mut PageTable, sequence: &Sequence) {
        self.pages.start_load(table, self.root_of(sequence), &sequence.tokens, sequence.reusable().len());
    }

    pub fn finish_load(&mut self, table: &mut PageTable, sequence: &Sequence, deadline: Instant) {
        self.pages.finish_load(table, &sequence.tokens, deadline);
    }

    /// Has the features of the target's `span` stored, as far as `table` lacks them. Without room, it closes the table.
    pub fn follow(&mut self, table: &mut Option<PageTable>, sequence: &Sequence, span: &Span, features: &mut Batch) {
        let Some(open) = table else { return };
        if !self.pages.reserve(open, span.slots().end) {
            return self.close(table, sequence);
        }
        let lacking = span.slots().end.saturating_sub(open.computed());
        if lacking > 0 {
            features.push(iter::repeat_n(&0, lacking), [Slots::new(open.computed(), open.pages())]);
            features.outputs.extend(span.rows.end - lacking..span.rows.end);
        }
    }

    pub fn close(&mut self, table: &mut Option<PageTable>, sequence: &Sequence) {
        if let Some(table) = table.take() {
            self.pages.close(table, &sequence.tokens);
        }
    }

    /// Sequences share the drafter's pages only if they share the target's.
    pub fn root_beside(drafter_root: Key, target_root: Key) -> Key {
        drafter_root.with("target", target_root.as_bytes())
    }

    fn root_of(&self, sequence: &Sequence) -> Key {
        Self::root_beside(self.root, sequence.root)
    }
}
