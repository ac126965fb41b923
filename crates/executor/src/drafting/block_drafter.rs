//! Runs a DSpark or DFlash drafter, whose one pass drafts a whole block.

use rekindle_kernels::multi_step::OPEN;
use rekindle_kernels::selection::MAX_CHAINS;
use rekindle_kernels::{AttentionShape, Backend, Batch, KvGroup, Limits, Result, Slots};
use rekindle_models::{Decoder, Drafted, Drafter, DrafterCheckpoint};

use super::request::{Block, DraftCapacity, DraftMethod};
use crate::multi_step::MultiStepDecode;

pub(super) struct BlockDrafter<B: Backend> {
    pub drafter: Drafter<B>,
    /// The tokens of a block, with its anchor left open.
    block: Vec<u32>,
    blocks: B::Batch,
}

impl<B: Backend> BlockDrafter<B> {
    /// `limits` are the target's.
    pub fn load(
        backend: &mut B,
        checkpoint: &DrafterCheckpoint,
        shape: AttentionShape,
        limits: Limits,
    ) -> rekindle_models::Result<(Self, DraftCapacity)> {
        let config = checkpoint.config();
        let (slots, depth) = (config.blocks.rows, config.blocks.positions.len());
        // More blocks than these could not be verified in one step.
        let blocks = MAX_CHAINS.min(limits.outputs / (depth + 1));
        let block_limits = Limits { rows: blocks * slots, outputs: blocks * slots, context: limits.context + slots };
        let drafter = Self {
            drafter: Drafter::load(backend, checkpoint, limits.rows, blocks)?,
            block: [vec![OPEN], vec![config.mask_token; slots - 1]].concat(),
            blocks: backend.batch(block_limits, &[KvGroup::full(shape)])?,
        };
        Ok((drafter, DraftCapacity { blocks, slots, depth, method: DraftMethod::OnePass }))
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

    pub fn queue_drafts(
        &mut self,
        backend: &mut B,
        target: &Decoder<B>,
        pages: &mut B::Pages,
        decode: &MultiStepDecode,
        step: usize,
    ) -> Result<()> {
        let (chains, mut batch) = (decode.chains(), Batch::default());
        for chain in &chains {
            let rows = batch.push(&self.block, [decode.sequences[chain.sequence_id].drafter_slots_in(step)]);
            batch.outputs.extend(rows);
            batch.sequence_ids.push(chain.sequence_id);
        }
        self.forward(backend, target, pages, &batch)?;
        self.drafter.queue_drafts(backend, &chains)
    }

    fn forward(&mut self, backend: &mut B, target: &Decoder<B>, pages: &mut B::Pages, batch: &Batch) -> Result<()> {
        backend.run(batch, &mut self.blocks, |backend, batch| self.drafter.forward(backend, batch, pages, target))
    }
}
