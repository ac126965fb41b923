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
use crate::cpu::layout::LINE;
use crate::cpu::matmul::{Finish, part};
use crate::cpu::memory::Region;
use crate::cpu::pool::Pool;
use crate::quant::BLOCK;

/// The most panels in a task. With few rows they are read side by side, which memory serves a tenth faster than one.
const TASK_PANELS: usize = 4;
/// With few rows, the slab is the distance of the prefetch. This many bytes for each tile outlast memory's latency.
const STREAMING_SLAB_BYTES: usize = 2560;
/// The most rows in a band. They share the cost of unpacking, and a slab of their inputs fits the second-level cache.
const BAND_ROWS: usize = 192;
/// Leaves room in a first-level cache of 32 KiB for the inputs that pass through.
const UNPACKED_SLAB_BYTES: usize = 20 << 10;

/// The fewest tiles that repay unpacking. Bytes need none, and only save converting their scales.
fn tiles_worth_unpacking(bits: usize) -> usize {
    match bits {
        8 => 5,
        4 => 3,
        _ => 2,
    }
}

/// The bytes that an operand of this size takes once it is rounded.
pub fn rounded_bytes(rows: usize, width: usize) -> usize {
    rows.saturating_mul(width / BLOCK).saturating_mul(size_of::<InputBlock>())
}

impl Segment {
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
        // Equally many groups for each thread, so that none is left working alone at the end.
        let grains = self.panels / self.grain;
        let groups = self.panels.div_ceil(TASK_PANELS).next_multiple_of(pool.threads()).min(grains);
        let unpacks = tiles >= tiles_worth_unpacking(layout.quant.bits());
        let longest_slab = if unpacks {
            UNPACKED_SLAB_BYTES / Unpacked::block_bytes(layout)
        } else {
            (STREAMING_SLAB_BYTES * tiles.max(1) * self.blocks).div_ceil(layout.panel_bytes(self.blocks))
        };
        let slab_blocks =
            self.blocks.div_ceil(self.blocks.div_ceil(longest_slab)).next_multiple_of(layout.group_blocks());

        pool.run(bands * groups, |task, scratch| {
            let (band, grains) = (part(tiles, bands, task / groups), part(grains, groups, task % groups));
            let rows = band.start * tile_rows..x.rows.min(band.end * tile_rows);
            let panels = grains.start * self.grain..grains.end * self.grain;
            let (first, width) = (panels.start * layout.panel_width(), panels.len() * layout.panel_width());
            let room = if unpacks { slab_blocks * Unpacked::block_bytes(layout) / 4 } else { 0 };
            let [sums, room] = scratch.split([rows.len() * width, room]);
            sums.fill(0.0);
            let mut task = Task { weights: self, inputs, rows: rows.clone(), panels: panels.clone(), sums, room };
            for start in (0..self.blocks).step_by(slab_blocks) {
                let slab = start..self.blocks.min(start + slab_blocks);
                let next_slab = if slab.end < self.blocks { (panels.start, slab.end) } else { (panels.end, 0) };
                if !unpacks {
                    task.pass(panels.clone(), &slab, next_slab);
                    continue;
                }
                for panel in panels.clone() {
                    task.pass(
                        panel..panel + 1,
                        &slab,
                        if panel + 1 < panels.end { (panel + 1, start) } else { next_slab },
                    );
                }
            }
            for (row, sums) in rows.zip(sums.chunks_exact_mut(width)) {
                finish(row, first, &mut sums[..width.min(self.outputs - first)]);
            }
        });
    }
}

struct Task<'a> {
    weights: &'a Segment,
    inputs: &'a [InputBlock],
    rows: Range<usize>,
    panels: Range<usize>,
    sums: &'a mut [f32],
    /// For one panel's slab of [`Unpacked`] weights. It is empty if the rows are too few to repay unpacking.
    room: &'a mut [f32],
}

impl Task<'_> {
    /// Takes every tile over a slab of some panels, and meanwhile fetches as much from the `next` panel and block on.
    fn pass(&mut self, panels: Range<usize>, slab: &Range<usize>, next: (usize, usize)) {
        let Segment { kernel, blocks, .. } = self.weights;
        let (layout, tile_rows) = (kernel.layout(), kernel.tile_rows());
        let packed = self.weights.starting_at(panels.start, slab.start);
        if !self.room.is_empty() {
            kernel.unpack(packed, &mut self.room[..slab.len() * Unpacked::block_bytes(layout) / 4]);
        }
        let mut ahead = self.weights.starting_at(next.0, next.1).as_ptr();
        let mut lines_left = layout.panel_bytes(slab.len()).div_ceil(slab.len() * LINE);
        let share = lines_left.div_ceil(self.rows.len().div_ceil(tile_rows));
        let (width, column) =
            (self.panels.len() * layout.panel_width(), (panels.start - self.panels.start) * layout.panel_width());
        for first in self.rows.clone().step_by(tile_rows) {
            let (rows, lines_ahead) = (tile_rows.min(self.rows.end - first), share.min(lines_left));
            let unpacked = !self.room.is_empty() && rows == tile_rows;
            kernel.multiply(&mut Tile {
                rows,
                inputs: &self.inputs[first * blocks..][slab.start * rows..slab.end * rows],
                weights: if unpacked { bytemuck::cast_slice(self.room) } else { packed },
                unpacked,
                panels: panels.len(),
                panel_stride: layout.panel_bytes(*blocks),
                sums: &mut self.sums[(first - self.rows.start) * width + column..],
                sum_stride: width,
                ahead,
                lines_ahead,
            });
            (ahead, lines_left) = (ahead.wrapping_add(lines_ahead * slab.len() * LINE), lines_left - lines_ahead);
        }
    }
}
