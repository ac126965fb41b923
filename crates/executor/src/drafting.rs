//! A drafter beside the decoder, with pages of its own.

use rekindle_kernels::multi_step::{OPEN, SequenceChain};
use rekindle_kernels::selection::{Chain, MAX_CHAINS};
use rekindle_kernels::{AttentionShape, Backend, Batch, KvGroup, Limits, PageId, Result, Slots};
use rekindle_models::{Decoder, Drafted, Drafter, DrafterCheckpoint};

/// What a scheduler may ask of a drafter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DraftCapacity {
    /// Sequences in one call.
    pub blocks: usize,
    /// The slots that a block writes to, from its anchor's on.
    pub slots: usize,
    /// The tokens that a block drafts.
    pub depth: usize,
}

/// Asks for the tokens after a sequence's last one, its anchor. The drafter has KV for all tokens before that.
#[derive(Debug, Clone)]
pub struct Block {
    pub chain: Chain,
    pub anchor_slot: usize,
    pub pages: Vec<PageId>,
}

pub(crate) struct LoadedDrafter<B: Backend> {
    pub drafter: Drafter<B>,
    pub capacity: DraftCapacity,
    pub shape: AttentionShape,
    /// The tokens of a block, with its anchor left open.
    pub block: Vec<u32>,
    features: B::Batch,
    blocks: B::Batch,
}

impl<B: Backend> LoadedDrafter<B> {
    /// `limits` are the target's.
    pub fn load(backend: &mut B, checkpoint: &DrafterCheckpoint, limits: Limits) -> rekindle_models::Result<Self> {
        let config = checkpoint.config();
        let (shape, slots, depth) =
            (config.backbone.kv_groups()[0].shape, config.blocks.rows, config.blocks.positions.len());
        // More blocks than these could not be verified in one step.
        let capacity = DraftCapacity { blocks: MAX_CHAINS.min(limits.outputs / (depth + 1)), slots, depth };
        let rows = capacity.blocks * slots;
        Ok(Self {
            drafter: Drafter::load(backend, checkpoint, limits.rows, capacity.blocks)?,
            features: backend.batch(Limits { outputs: limits.rows, ..limits }, &[KvGroup::full(shape)])?,
            blocks: backend
                .batch(Limits { rows, outputs: rows, context: limits.context + slots }, &[KvGroup::full(shape)])?,
            block: [vec![OPEN], vec![config.mask_token; slots - 1]].concat(),
            capacity,
            shape,
        })
    }

    pub fn store_features(&mut self, backend: &mut B, batch: &Batch, pages: &mut B::Pages) -> Result<()> {
        if batch.tokens.is_empty() {
            return Ok(());
        }
        backend.run(batch, &mut self.features, |backend, batch| self.drafter.store_features(backend, batch, pages))
    }

    pub fn draft(
        &mut self,
        backend: &mut B,
        target: &Decoder<B>,
        pages: &mut B::Pages,
        blocks: &[Block],
    ) -> Result<Vec<Vec<Drafted>>> {
        let (mut batch, mut tokens) = (Batch::default(), self.block.clone());
        for block in blocks {
            tokens[0] = block.chain.anchor;
            let rows = batch.push(&tokens, [Slots::new(block.anchor_slot, &block.pages)]);
            batch.outputs.extend(rows);
        }
        self.forward(backend, target, pages, &batch)?;
        self.drafter.select(backend, &Vec::from_iter(blocks.iter().map(|block| block.chain)))
    }

    /// The same within a multi-step decode, for a `batch` with one block for each of `chains`.
    pub fn queue_drafts(
        &mut self,
        backend: &mut B,
        target: &Decoder<B>,
        pages: &mut B::Pages,
        batch: &Batch,
        chains: &[SequenceChain],
    ) -> Result<()> {
        self.forward(backend, target, pages, batch)?;
        self.drafter.queue_drafts(backend, chains)
    }

    fn forward(&mut self, backend: &mut B, target: &Decoder<B>, pages: &mut B::Pages, batch: &Batch) -> Result<()> {
        backend.run(batch, &mut self.blocks, |backend, batch| self.drafter.forward(backend, batch, pages, target))
    }
}
