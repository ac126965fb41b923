//! KV on its way into and out of a sequence's pages, as context files hold it.

use std::any::Any;

use rekindle_kernels::state::DenseState;
use rekindle_kernels::{DenseKv, DenseKvIo, PackedKv, PageId, PrefixPacker, Result};

use crate::states::StateIo;

/// What a sequence needs of its first `tokens` tokens in order to go on after them. Clones share the memory.
#[derive(Debug, Clone)]
pub struct SequenceKv {
    pub tokens: usize,
    /// Each group has the last of those tokens, from the start of a page on: a window group only its window.
    pub groups: Vec<DenseKv>,
    /// For each recurrent layer, its state after those tokens.
    pub states: Vec<DenseState>,
}

/// Fills some of a sequence's pages from KV that was computed elsewhere.
#[derive(Debug)]
pub struct Import {
    pub kv: SequenceKv,
    /// For each group, the pages to fill: each by its depth in that group's KV, and its id.
    pub groups: Vec<Vec<(usize, PageId)>>,
    /// The pages of its recurrent state, or none if they are not to be filled now.
    pub state: Vec<PageId>,
}

/// Where the KV of a sequence's first `tokens` tokens lies.
#[derive(Debug)]
pub struct Export {
    pub tokens: usize,
    /// For each group: the pages to read, and how many tokens they hold.
    pub groups: Vec<(Vec<PageId>, usize)>,
    /// The pages of its recurrent state.
    pub state: Vec<PageId>,
}

/// A packed prefix in the memory and the layout of one executor, which has yet to [add](crate::Executor::add_packed) it.
pub struct PreparedPrefix(pub(crate) Box<dyn Any + Send>);

/// Any thread may use it while steps run, and each call returns when its copy is done. Until then no step may write
/// the pages that it names, nor read those that it fills.
pub trait KvTransfer: Send + Sync {
    fn import(&self, import: &Import) -> Result<()>;
    fn export(&self, export: &Export) -> Result<SequenceKv>;
    fn prepare_packed(&self, kv: &PackedKv) -> Result<PreparedPrefix>;
}

/// For a back end whose packed prefixes are `P`.
pub(crate) struct PageTransfer<P> {
    /// For the model's own groups.
    pub groups: Vec<DenseKvIo>,
    pub states: Option<StateIo>,
    pub packer: PrefixPacker<P>,
}

impl<P: Send + 'static> KvTransfer for PageTransfer<P> {
    fn import(&self, Import { kv, groups, state }: &Import) -> Result<()> {
        for ((io, kv), pages) in self.groups.iter().zip(&kv.groups).zip(groups) {
            io.write(kv, pages)?;
        }
        self.states.iter().filter(|_| !state.is_empty()).try_for_each(|io| io.import(kv, state))
    }

    fn export(&self, Export { tokens, groups, state }: &Export) -> Result<SequenceKv> {
        let groups = self.groups.iter().zip(groups).map(|(io, (pages, tokens))| io.read(pages, *tokens));
        let states = self.states.as_ref().map_or(Ok(Vec::new()), |io| io.export(state, *tokens))?;
        Ok(SequenceKv { tokens: *tokens, groups: groups.collect::<Result<_>>()?, states })
    }

    fn prepare_packed(&self, kv: &PackedKv) -> Result<PreparedPrefix> {
        Ok(PreparedPrefix(Box::new((self.packer)(kv)?)))
    }
}
