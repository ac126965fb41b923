//! KV on its way into and out of a sequence's pages, as context files hold it.

use rekindle_kernels::state::DenseState;
use rekindle_kernels::{DenseKv, PageId};

/// What a sequence needs of its first `tokens` tokens in order to go on after them. Clones share the memory.
#[derive(Debug, Clone)]
pub struct SequenceKv {
    pub tokens: usize,
    /// Each group has the last of those tokens, from the start of a page on: a window group only its window.
    pub groups: Vec<DenseKv>,
    /// For each recurrent layer, its state after those tokens.
    pub states: Vec<DenseState>,
}

/// Fills pages of one group from KV that was computed elsewhere.
#[derive(Debug)]
pub struct Import {
    pub group: usize,
    pub kv: DenseKv,
    /// Each by its depth in `kv`, and its id.
    pub pages: Vec<(usize, PageId)>,
}

/// Fills a sequence's state pages with the states of `kv`.
#[derive(Debug)]
pub struct StateImport {
    pub kv: SequenceKv,
    pub pages: Vec<PageId>,
}

/// Sends the KV of a sequence's first `tokens` tokens, once the batch has run.
#[derive(Debug)]
pub struct Export {
    pub tokens: usize,
    /// For each group: the pages to send, and how many tokens they hold.
    pub groups: Vec<(Vec<PageId>, usize)>,
    /// The pages of its recurrent state.
    pub state: Vec<PageId>,
    pub to: flume::Sender<SequenceKv>,
}
