//! What a drafter is asked for.

use rekindle_kernels::selection::Chain;
use rekindle_kernels::{Backend, PageId};
use rekindle_models::DraftVocabulary;

/// What a scheduler may ask of a drafter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DraftCapacity {
    /// Sequences in one call.
    pub blocks: usize,
    /// The slots that a block may write to, from its anchor's on.
    pub slots: usize,
    /// The most tokens that a block drafts.
    pub depth: usize,
    pub method: DraftMethod,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DraftMethod {
    /// One pass drafts all tokens of a block, however few are asked for.
    OnePass,
    /// Each token takes a pass, which is shorter with [`DraftVocabulary::Common`]. That leaves out the tokens from the
    /// first of `rare_tokens` up to the second.
    PassPerToken { rare_tokens: [u32; 2] },
}

/// Asks for the tokens after a sequence's last one, its anchor. The drafter has KV for all tokens before that.
#[derive(Debug, Clone)]
pub struct Block {
    pub chain: Chain,
    pub anchor_slot: usize,
    pub pages: Vec<PageId>,
    /// Those of its recurrent state, if it has one.
    pub state_pages: Vec<PageId>,
    /// These two are the same in all blocks of a call.
    pub depth: usize,
    pub vocabulary: DraftVocabulary,
}

/// The pools that those pages lie in.
pub(crate) struct DrafterPages<'a, B: Backend> {
    pub kv: &'a mut B::Pages,
    pub states: Option<&'a mut B::StatePages>,
}
