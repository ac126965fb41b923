//! Cuts a quantized product into tasks for the threads and into pieces for the caches.
//!
//! A task is a band of rows times a few panels. It takes the panels a *slab* of blocks at a time: every tile of the
//! band passes over the slab while it is in the first-level cache, and together they prefetch the next one.

use std::ops::Range;
use std::sync::PoisonError;

use super::Segment;
use super::inputs::InputBlock;
use super::tile::Tile;
use super::weights::Unpacked;
use crate::cpu::buffers::Operand;
use crate::cpu::groups::{Group, Groups, even_slab, part};
use crate::cpu::matmul::Finish;
use crate::cpu::memory::Region;
use crate::cpu::pool::Pool;
use crate::cpu::prefetch::Lookahead;
use crate::quant::{BLOCK, Quant};

/// With few rows, the slab is the distance of the prefetch. This many bytes for each tile outlast memory's latency.
const STREAMING_SLAB_BYTES: usize = 2560;
/// A single tile takes all blocks in one pass, and prefetches this many bytes ahead of itself.
const STREAMING_DISTANCE: usize = 640;
/// The most rows in a band. They share the cost of unpacking, and a slab of their inputs fits the second-level cache.
const BAND_ROWS: usize = 192;
/// Leaves room in a first-level cache of 32 KiB for the inputs that pass through.
const UNPACKED_SLAB_BYTES: usize = 20 << 10;

/// The fewest tiles that repay unpacking. Bytes need none, and only save converting their scales.
fn tiles_worth_unpacking(quant: Quant) -> usize {
    match quant.bits() {
        8 => 5,
        4 if quant.table().is_none() => 3,
        _ => 2,
    }
}

/// The bytes that an operand of this size takes once it is rounded.
pub fn rounded_bytes(rows: usize, width: usize) -> usize {
    rows.saturating_mul(width / BLOCK).saturating_mul(size_of::<InputBlock>())
}

#[derive(Clone, Copy)]
struct Slabs {
    /// In each.
    blocks: usize,
    /// The length of [`Task::room`].
    room: usize,
}

impl Segment {
    /// The slabs that suit this many tiles of rows.
    fn slabs(&self, tiles: usize) -> Slabs {
        let layout = self.kernel.layout();
        let unpacks = tiles >= tiles_worth_unpacking(layout.quant);
        let longest = if unpacks {
            UNPACKED_SLAB_BYTES / Unpacked::block_bytes(layout)
        } else {
            (STREAMING_SLAB_BYTES * tiles.max(1) * self.blocks).div_ceil(layout.panel_bytes(self.blocks))
        };
        let blocks = even_slab(self.blocks, longest).next_multiple_of(layout.group_blocks());
        Slabs { blocks, room: if unpacks { blocks * Unpacked::block_bytes(layout) / 4 } else { 0 } }
    }

    /// Cuts the rows into tiles, each of which holds a block of all its rows and then the next.
    fn round_inputs<'a>(&self, pool: &mut Pool, x: &Operand, room: &'a mut Region) -> &'a [InputBlock] {
        let (tile_rows, blocks) = (self.kernel.tile_rows(), self.blocks);
        pool.run(x.rows.div_ceil(tile_rows), |tile, _| {
            let rows = tile * tile_rows..x.rows.min((tile + 1) * tile_rows);
            // SAFETY: each task has one tile.
            let out = unsafe { room.claim(rows.start * blocks..rows.end * blocks) };
            for row in rows.clone() {
                self.kernel.round_inputs(x, row, &mut out[row - rows.start..], rows.len());
            }
        });
        room.get(0..x.rows * blocks)
    }

    /// Calls `finish` once for each row and group of panels.
    pub fn multiply(&self, pool: &mut Pool, x: &Operand, finish: Finish) {
        assert_eq!(x.width, self.blocks * BLOCK, "the operand has another width");
        let mut room = x.rounded.lock().unwrap_or_else(PoisonError::into_inner);
        let inputs = self.round_inputs(pool, x, &mut room);
        let (layout, tile_rows) = (self.kernel.layout(), self.kernel.tile_rows());
        let (tiles, bands) = (x.rows.div_ceil(tile_rows), x.rows.div_ceil(BAND_ROWS));
        let (groups, slabs) = if tiles == 1 && self.grain == 1 {
            (Groups::spread(self.panels, pool.threads()), None)
        } else {
            (Groups::adjacent(self.panels, self.grain, pool.threads()), Some(self.slabs(tiles)))
        };

        pool.run(bands * groups.count, |task, scratch| {
            let (band, group) = (part(tiles, bands, task / groups.count), groups.get(task % groups.count));
            let rows = band.start * tile_rows..x.rows.min(band.end * tile_rows);
            let width = group.count * layout.panel_width();
            let [sums, room] = scratch.split([rows.len() * width, slabs.map_or(0, |slabs| slabs.room)]);
            sums.fill(0.0);
            let mut task = Task { weights: self, inputs, rows: rows.clone(), group, sums, room };
            if let Some(slabs) = slabs {
                task.pass_by_slabs(slabs.blocks);
            } else {
                let ahead = self.starting_at(group.first, 0).get(STREAMING_DISTANCE..);
                task.pass(0..group.count, &(0..self.blocks), ahead);
            }
            for (row, sums) in rows.zip(sums.chunks_exact_mut(width)) {
                for (first, sums) in group.runs(sums, layout.panel_width()) {
                    let outputs = sums.len().min(self.outputs - first);
                    finish(row, first, &mut sums[..outputs]);
                }
            }
        });
    }
}

struct Task<'a> {
    weights: &'a Segment,
    inputs: &'a [InputBlock],
    rows: Range<usize>,
    group: Group,
    sums: &'a mut [f32],
    /// For one panel's slab of [`Unpacked`] weights. It is empty if the rows are too few to repay unpacking.
    room: &'a mut [f32],
}

impl Task<'_> {
    fn pass_by_slabs(&mut self, slab_blocks: usize) {
        let (weights, group) = (self.weights, self.group);
        for start in (0..weights.blocks).step_by(slab_blocks) {
            let slab = start..weights.blocks.min(start + slab_blocks);
            let (next_panel, next_block) = group.after(&slab, weights.blocks);
            let next_slab = weights.starting_at(next_panel, next_block);
            if self.room.is_empty() {
                self.pass(0..group.count, &slab, Some(next_slab));
                continue;
            }
            for panel in 1..=group.count {
                let next =
                    if panel < group.count { weights.starting_at(group.first + panel, start) } else { next_slab };
                self.pass(panel - 1..panel, &slab, Some(next));
            }
        }
    }

    /// Takes every tile over a slab of some of the group's panels, and meanwhile fetches as much from `next` on.
    fn pass(&mut self, panels: Range<usize>, slab: &Range<usize>, next: Option<&[u8]>) {
        let Segment { kernel, blocks, .. } = self.weights;
        let (layout, tile_rows) = (kernel.layout(), kernel.tile_rows());
        let packed = self.weights.starting_at(self.group.first + panels.start * self.group.step, slab.start);
        if !self.room.is_empty() {
            kernel.unpack(packed, &mut self.room[..slab.len() * Unpacked::block_bytes(layout) / 4]);
        }
        let panel_bytes = layout.panel_bytes(*blocks);
        let panel_stride = self.group.step * panel_bytes;
        let lookahead = Lookahead::new([self.rows.len(), tile_rows], panels.len(), panel_stride, panel_bytes / blocks);
        let [width, column] = [self.group.count, panels.start].map(|panels| panels * layout.panel_width());
        for first in self.rows.clone().step_by(tile_rows) {
            let (rows, earlier) = (tile_rows.min(self.rows.end - first), first - self.rows.start);
            let unpacked = !self.room.is_empty() && rows == tile_rows;
            kernel.multiply(&mut Tile {
                rows,
                inputs: &self.inputs[first * blocks..][slab.start * rows..slab.end * rows],
                weights: if unpacked { bytemuck::cast_slice(self.room) } else { packed },
                unpacked,
                panels: panels.len(),
                panel_stride,
                sums: &mut self.sums[earlier * width + column..],
                sum_stride: width,
                prefetch: lookahead.share(&(earlier..earlier + rows), next, slab.len()),
            });
        }
    }
}
