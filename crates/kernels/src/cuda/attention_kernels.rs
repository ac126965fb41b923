//! The attention kernels for one head width, and the blocks in which each of them runs.

use super::card::Card;
use super::compile::{Target, Unit};
use super::defines::{BRIEF_TILES, HEAD_DIMS};
use super::module::{Kernel, Module};
use super::page_layout::{PageLayout, SLICE};
use super::schedule::{BlockSizes, Blocks, WARP_LINES};
use super::streamed::SWIZZLE_BYTES;
use crate::{Error, Format, KvFormat, PAGE_TOKENS, Result};

/// A kernel that attends, and how it is launched.
pub struct Attend {
    pub kernel: Kernel,
    pub block: Block,
}

#[derive(Clone, Copy)]
pub struct Block {
    lines: usize,
    pub threads: usize,
    /// How many blocks share the dimensions of a head's output.
    pub shares: usize,
    /// Of the ring in shared memory.
    pub stages: usize,
    stage_bytes: usize,
    /// What lies behind the ring.
    other_bytes: usize,
}

impl Block {
    pub fn shared_bytes(self) -> usize {
        self.stages * self.stage_bytes + self.other_bytes + SWIZZLE_BYTES
    }

    /// With no more stages than the card's shared memory holds.
    fn fitted(self, card: &Card) -> Self {
        let stages = (card.shared_bytes - self.other_bytes - SWIZZLE_BYTES) / self.stage_bytes;
        Self { stages: self.stages.min(stages), ..self }
    }
}

pub struct AttentionKernels {
    pub rotate_and_store: Kernel,
    pub weigh_keys: Kernel,
    pub follow_batch: Kernel,
    /// In f32 no line is split.
    pub merge: Option<Kernel>,
    brief: Option<Attend>,
    narrow: Attend,
    wide: Option<Attend>,
}

impl AttentionKernels {
    pub fn new(card: &'static Card, target: Target, layout: PageLayout) -> Result<Self> {
        let head_dim = layout.head_dim();
        if !HEAD_DIMS.contains(&head_dim) {
            let ([.., widest], asked) = (HEAD_DIMS, layout.shape.head_dim);
            let message = format!("the GPU runs heads up to a width of {widest}, not {asked}; use --device cpu");
            return Err(Error::Unsupported(message));
        }
        let module = Module::load(card, Unit::Attention { head_dim, kv: layout.kv }, target)?;
        let staged = |(name, block): (&str, Block)| -> Result<Attend> {
            Ok(Attend { kernel: module.staged_kernel(name)?, block: block.fitted(card) })
        };
        let (brief, narrow, wide, merge) = if target.format == Format::F32 {
            let block = Block { lines: 64, threads: 256, shares: 1, stages: 0, stage_bytes: 0, other_bytes: 0 };
            (None, Attend { kernel: module.kernel("attend_f32")?, block }, None, None)
        } else {
            let blocks = BlockDesigns { layout, hopper: target.hopper };
            let brief = blocks.brief().map(staged).transpose()?;
            (brief, staged(blocks.narrow())?, Some(staged(blocks.wide())?), Some(module.kernel("merge")?))
        };
        Ok(Self {
            rotate_and_store: module.kernel("rotate_and_store")?,
            weigh_keys: module.kernel("weigh_keys")?,
            follow_batch: module.kernel("follow_batch")?,
            merge,
            brief,
            narrow,
            wide,
        })
    }

    pub fn block_sizes(&self) -> BlockSizes {
        BlockSizes {
            narrow: self.narrow.block.lines,
            wide: self.wide.as_ref().map(|wide| wide.block.lines),
            brief_shares: self.attend(Blocks::Brief).block.shares,
        }
    }

    pub fn attend(&self, blocks: Blocks) -> &Attend {
        let special = match blocks {
            Blocks::Brief => self.brief.as_ref(),
            Blocks::Narrow => None,
            Blocks::Wide => self.wide.as_ref(),
        };
        special.unwrap_or(&self.narrow)
    }
}

/// Names the tensor-core kernel for each kind of [`Blocks`], and describes its block.
struct BlockDesigns {
    layout: PageLayout,
    hopper: bool,
}

impl BlockDesigns {
    fn slices(&self) -> usize {
        self.layout.head_dim().div_ceil(SLICE)
    }

    /// Each warp takes its own lines, and a stage holds a tile's keys and one slice of its values.
    fn of_warps(&self, warps: usize, stages: usize) -> Block {
        let (lines, stage_bytes) = (warps * WARP_LINES, self.layout.tile_bytes() + self.layout.slice_bytes());
        Block { lines, threads: 32 * warps, shares: self.slices(), stages, stage_bytes, other_bytes: 0 }
    }

    /// Teams of warps share their lines, and a stage holds one slice, or on Hopper two. See attention_wide.cu.
    fn of_teams(&self, teams: usize, threads: usize, stages: usize) -> Block {
        let (lines, stage_bytes) = (teams * WARP_LINES, self.layout.slice_bytes() << u8::from(self.hopper));
        let queries_and_scores = lines * (2 * self.layout.head_dim() + 4 * PAGE_TOKENS);
        Block { lines, threads, shares: 1, stages, stage_bytes, other_bytes: queries_and_scores }
    }

    fn brief(&self) -> Option<(&'static str, Block)> {
        let block = Block { lines: WARP_LINES, ..self.of_warps(BRIEF_TILES, BRIEF_TILES) };
        (self.hopper && self.slices() <= 2).then_some(("attend_briefly", block))
    }

    fn narrow(&self) -> (&'static str, Block) {
        match self.slices() {
            // Only the warps that have lines widen blocks, and it takes six on a multiprocessor to keep up with memory.
            1 if self.layout.kv == KvFormat::Q8 => ("attend", self.of_warps(1, 2)),
            // Two of these fit on a multiprocessor.
            1 => ("attend", self.of_warps(4, 3)),
            _ => ("attend_wide_head", self.of_teams(1, 128 + 32 * usize::from(self.hopper), 6)),
        }
    }

    fn wide(&self) -> (&'static str, Block) {
        let slices = self.slices();
        // Hopper's matrix instructions read shared memory, so blocks are widened on their way there.
        let widened = Self { layout: PageLayout { kv: KvFormat::Full, ..self.layout }, ..*self };
        let pipelined = Block { threads: 384, other_bytes: 2 * widened.layout.tile_bytes(), ..widened.of_warps(8, 5) };
        match (self.hopper, slices) {
            (false, 1) => ("attend", self.of_warps(8, 3)),
            (false, _) => ("attend_wide_head_in_bulk", self.of_teams(8 / slices, 256, 8)),
            (true, 1) => {
                // With heads of 128, these take the room of the fifth stage.
                let parked_sums = pipelined.lines * self.layout.head_dim() * size_of::<f32>();
                ("attend_pipelined", Block { other_bytes: pipelined.other_bytes + parked_sums, ..pipelined })
            }
            (true, _) => {
                let stage_bytes = widened.layout.slice_bytes();
                ("attend_pipelined", Block { shares: slices / 2, stages: 10, stage_bytes, ..pipelined })
            }
        }
    }
}
