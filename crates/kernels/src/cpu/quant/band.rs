//! Takes a task's band of rows over its panels, in the order that suits memory and the caches.
//!
//! Several tiles take the panels a *slab* of blocks at a time: each passes over the slab while it is in cache, and
//! together they prefetch the next one.

use std::ops::Range;

use super::block_layout::BlockLayout;
use super::inputs::InputBlock;
use super::kernel::IntegerKernel;
use super::tile::Tile;
use super::weights::Unpacked;
use crate::cpu::groups::{Group, Groups, INTERLEAVED_STREAMS, even_slab};
use crate::cpu::prefetch::{Lookahead, prefetch_range};
use crate::cpu::simd::MAX_LANES;
use crate::cpu::streaming::{READ_AHEAD_BYTES, Streaming};
use crate::quant::Quant;

/// With few rows, the slab is the distance of the prefetch. This many bytes for each tile outlast memory's latency.
const STREAMING_SLAB_BYTES: usize = 2560;
/// How far a single tile prefetches ahead of itself in each of the panels that take turns.
const SPREAD_DISTANCE: usize = 640;
/// How far a sequential prefetch runs ahead of the slab.
const SEQUENTIAL_DISTANCE: usize = 4096;
/// Up to this many tiles wait for memory rather than for arithmetic.
const SEQUENTIAL_TILES: usize = 4;
/// Leaves space in a first-level cache of 32 KiB for the inputs that pass through.
const CACHED_SLAB_BYTES: usize = 20 << 10;
/// Keeps a tile's inputs in the first-level cache, and a group's slab and the next one in the second.
const LONG_SLAB_BLOCKS: usize = 64;

/// Whether so many tiles are fastest on [long slabs](Walk::ByLongSlabs). Bytes need no unpacking on x86-64, and AVX-512
/// has the spare instructions to unpack plain 4-bit codes in registers for a few tiles.
fn suits_long_slabs(BlockLayout { quant, lanes }: BlockLayout, tiles: usize) -> bool {
    match quant.bits() {
        8 => cfg!(target_arch = "x86_64"),
        4 => quant.table().is_none() && lanes == MAX_LANES && tiles < 12,
        _ => false,
    }
}

/// The fewest tiles that repay unpacking on short slabs.
fn tiles_worth_unpacking(quant: Quant) -> usize {
    match quant.bits() {
        8 => 5,
        4 if quant.table().is_none() => 3,
        _ => 2,
    }
}

/// The order in which a band reads its panels.
#[derive(Clone, Copy, PartialEq)]
pub enum Walk {
    /// Front to back, under a prefetch that runs a fixed distance ahead.
    Sequential,
    /// One tile passes over panels that lie apart and take turns.
    Spread,
    /// A slab of every panel, and then the next slab.
    BySlabs,
    /// The same, with slabs that stay packed in the second-level cache. A tile takes all panels in one long call.
    ByLongSlabs,
}

impl Walk {
    /// For a product whose groups must be whole multiples of `grain` panels.
    pub fn choose(streaming: Streaming, layout: BlockLayout, tiles: usize, grain: usize) -> Self {
        match streaming {
            Streaming::Sequential if tiles <= SEQUENTIAL_TILES => Self::Sequential,
            Streaming::Interleaved if tiles == 1 && grain == 1 => Self::Spread,
            _ if tiles > SEQUENTIAL_TILES && suits_long_slabs(layout, tiles) => Self::ByLongSlabs,
            _ => Self::BySlabs,
        }
    }

    /// Whether a task's last slab prefetches the first of the next task, wherever that lies.
    pub fn prefetches_next_task(self) -> bool {
        matches!(self, Self::BySlabs | Self::ByLongSlabs)
    }

    pub fn groups(self, panels: usize, grain: usize, threads: usize) -> Groups {
        match self {
            Self::Sequential => Groups::sequential(panels, grain, threads),
            Self::Spread => Groups::spread(panels, INTERLEAVED_STREAMS, threads),
            Self::BySlabs | Self::ByLongSlabs => Groups::adjacent(panels, grain, threads),
        }
    }
}

/// The panels of a stack, each of `blocks` blocks.
#[derive(Clone, Copy)]
pub struct PanelBytes<'a> {
    pub kernel: &'a dyn IntegerKernel,
    pub bytes: &'a [u8],
    pub blocks: usize,
}

impl<'a> PanelBytes<'a> {
    /// Everything from this block of this panel on. The block starts a group.
    pub fn starting_at(self, panel: usize, block: usize) -> &'a [u8] {
        &self.bytes[self.kernel.layout().panel_bytes(panel * self.blocks + block)..]
    }

    /// The blocks in a slab for this many rows, and how many f32 one panel's slab takes if they repay unpacking it.
    pub fn slab(self, walk: Walk, rows: usize) -> (usize, usize) {
        let (layout, tile_rows) = (self.kernel.layout(), self.kernel.tile_rows());
        // A partial tile reads the packed weights, but AVX2's thresholds count it all the same.
        let tiles = if layout.lanes == MAX_LANES { rows / tile_rows } else { rows.div_ceil(tile_rows) };
        let unpacks = walk != Walk::ByLongSlabs && tiles >= tiles_worth_unpacking(layout.quant);
        let packed = |bytes: usize| (bytes * self.blocks).div_ceil(layout.panel_bytes(self.blocks));
        let longest = match walk {
            _ if unpacks => CACHED_SLAB_BYTES / Unpacked::block_bytes(layout),
            Walk::ByLongSlabs => LONG_SLAB_BLOCKS,
            Walk::Sequential => packed(CACHED_SLAB_BYTES),
            _ => packed(STREAMING_SLAB_BYTES * rows.div_ceil(tile_rows)),
        };
        let blocks = even_slab(self.blocks, longest).next_multiple_of(layout.group_blocks());
        (blocks, if unpacks { blocks * Unpacked::block_bytes(layout) / 4 } else { 0 })
    }

    /// Fetches the start of each stream of a group. A stream's prefetch runs on into the panel after it, so only a
    /// group in another matrix needs this.
    pub fn prefetch_starts(self, group: Group) {
        let (streams, distance) = if group.step > 1 { (group.count, SPREAD_DISTANCE) } else { (1, READ_AHEAD_BYTES) };
        for panel in (group.first..).step_by(group.step).take(streams) {
            prefetch_range(self.starting_at(panel, 0), 0..distance);
        }
    }
}

pub struct Band<'a> {
    pub weights: PanelBytes<'a>,
    pub walk: Walk,
    pub inputs: &'a [InputBlock],
    pub rows: Range<usize>,
    pub group: Group,
    pub sums: &'a mut [f32],
    pub slab_blocks: usize,
    /// For one panel's slab of [`Unpacked`] weights. It is empty if the rows are too few to repay unpacking.
    pub unpacked: &'a mut [f32],
}

impl Band<'_> {
    /// Adds the products to `sums`. The weights of the task `after` this one may be prefetched at its end.
    pub fn run(&mut self, after: Option<&[u8]>) {
        let (weights, group, slab_blocks) = (self.weights, self.group, self.slab_blocks);
        let slabs =
            (0..weights.blocks).step_by(slab_blocks).map(|start| start..weights.blocks.min(start + slab_blocks));
        let ahead = |distance: usize| weights.starting_at(group.first, 0).get(distance..);
        match self.walk {
            Walk::Spread => self.pass(0..group.count, &(0..weights.blocks), ahead(SPREAD_DISTANCE)),
            Walk::Sequential if self.reads_ahead() => self.pass(0..group.count, &(0..weights.blocks), None),
            Walk::Sequential => {
                let distance = weights.kernel.layout().panel_bytes(slab_blocks) + SEQUENTIAL_DISTANCE;
                for panel in 0..group.count {
                    for slab in slabs.clone() {
                        self.pass(
                            panel..panel + 1,
                            &slab,
                            weights.starting_at(group.first + panel, slab.start).get(distance..),
                        );
                    }
                }
            }
            Walk::BySlabs | Walk::ByLongSlabs => {
                let at_once = if self.unpacked.is_empty() { group.count } else { 1 };
                for slab in slabs {
                    for end in (at_once..=group.count).step_by(at_once) {
                        let next = match (end < group.count, slab.end < weights.blocks) {
                            (true, _) => Some(weights.starting_at(group.first + end, slab.start)),
                            (false, true) => Some(weights.starting_at(group.first, slab.end)),
                            (false, false) => after,
                        };
                        self.pass(end - at_once..end, &slab, next);
                    }
                }
            }
        }
    }

    /// Whether one tile reads all the weights front to back.
    fn reads_ahead(&self) -> bool {
        self.walk == Walk::Sequential && self.rows.len() <= self.weights.kernel.tile_rows()
    }

    /// Takes every tile over a slab of some of the group's panels, and meanwhile fetches as much from `next` on.
    fn pass(&mut self, panels: Range<usize>, slab: &Range<usize>, next: Option<&[u8]>) {
        let PanelBytes { kernel, blocks, .. } = self.weights;
        let (layout, tile_rows) = (kernel.layout(), kernel.tile_rows());
        let packed = self.weights.starting_at(self.group.first + panels.start * self.group.step, slab.start);
        if !self.unpacked.is_empty() {
            kernel.unpack(packed, &mut self.unpacked[..slab.len() * Unpacked::block_bytes(layout) / 4]);
        }
        let panel_bytes = layout.panel_bytes(blocks);
        let panel_stride = self.group.step * panel_bytes;
        let (interleaved, reads_ahead) = (matches!(self.walk, Walk::Spread | Walk::BySlabs), self.reads_ahead());
        let streams = if self.walk == Walk::Sequential { 1 } else { panels.len() };
        let lookahead = Lookahead::new([self.rows.len(), tile_rows], streams, panel_stride, panel_bytes / blocks);
        let [width, column] = [self.group.count, panels.start].map(|panels| panels * layout.panel_width());
        for first in self.rows.clone().step_by(tile_rows) {
            let (rows, earlier) = (tile_rows.min(self.rows.end - first), first - self.rows.start);
            let unpacked = !self.unpacked.is_empty() && rows == tile_rows;
            kernel.multiply(&mut Tile {
                rows,
                inputs: &self.inputs[first * blocks..][slab.start * rows..slab.end * rows],
                weights: if unpacked { bytemuck::cast_slice(self.unpacked) } else { packed },
                unpacked,
                panels: panels.len(),
                panel_stride,
                interleaved,
                sums: &mut self.sums[earlier * width + column..],
                sum_stride: width,
                prefetch: lookahead.share(&(earlier..earlier + rows), next, slab.len()),
                reads_ahead,
            });
        }
    }
}
