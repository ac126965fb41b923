//! Quantized weights: packs them into panels, and cuts their products into pieces for the caches.
//!
//! A task takes its panels a *slab* of blocks at a time: every tile of its band passes over the slab while it is in the
//! first-level cache, and together they prefetch the next one.

use std::ops::Range;
use std::sync::PoisonError;

use super::inputs::InputBlock;
use super::kernel::{IntegerKernel, choose};
use super::tile::Tile;
use super::weights::Unpacked;
use crate::Result;
use crate::cpu::groups::{Group, Groups, even_slab};
use crate::cpu::layout::LINE;
use crate::cpu::memory::Region;
use crate::cpu::packer::{Packer, Stack};
use crate::cpu::prefetch::Lookahead;
use crate::cpu::simd::prefetch;
use crate::cpu::tasks::{Finish, Inputs, Task, Tasks};
use crate::cpu::thread_pool::ThreadPool;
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

/// A stack of matrices, or some outputs of a matrix, that have one block type.
pub struct QuantizedPanels {
    kernel: Box<dyn IntegerKernel>,
    memory: Region,
    /// In each matrix of the stack.
    panels: usize,
    /// The panels that are as wide as one of floats. A task takes whole ones, since they pair gates with their ups.
    grain: usize,
    blocks: usize,
    pub outputs: usize,
}

#[derive(Clone, Copy)]
struct Slabs {
    /// In each.
    blocks: usize,
    /// The length of [`Band::unpacked`].
    unpacked: usize,
}

impl QuantizedPanels {
    /// The rows of `stack` are in `quant`.
    pub fn pack(packer: &mut Packer, quant: Quant, Stack { matrices, outputs, inputs, row }: Stack) -> Result<Self> {
        assert!(inputs.is_multiple_of(quant.group()), "rows are not whole groups");
        *packer.quantized = true;
        let (kernel, blocks) = (choose(packer.isa, quant), inputs / BLOCK);
        let (width, stride) = (kernel.layout().panel_width(), kernel.layout().panel_bytes(blocks));
        let grain = packer.layout.panel_width().div_ceil(width);
        let panels = outputs.div_ceil(width).next_multiple_of(grain);
        let memory = packer.arena.take((matrices * panels).saturating_mul(stride))?;
        packer.pool.run(matrices * panels, |index, _| {
            // SAFETY: each task has one panel.
            let panel = unsafe { memory.claim::<u8>(index * stride..(index + 1) * stride) };
            for output in 0..width {
                let Some(row) = row(index / panels, index % panels * width + output) else { continue };
                kernel.put_output(panel, output, row.bytes, blocks);
            }
        });
        Ok(Self { kernel, memory, panels, grain, blocks, outputs })
    }

    pub fn look_up(&self, output: usize, out: &mut [f32]) {
        let width = self.kernel.layout().panel_width();
        self.kernel.get_output(self.starting_at(output / width, 0), output % width, out);
    }

    /// Everything from this block of this panel on. The block starts a group.
    fn starting_at(&self, panel: usize, block: usize) -> &[u8] {
        &self.memory[self.kernel.layout().panel_bytes(panel * self.blocks + block)..]
    }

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
        Slabs { blocks, unpacked: if unpacks { blocks * Unpacked::block_bytes(layout) / 4 } else { 0 } }
    }

    /// Rounds the assigned rows into tiles, each of which holds a block of all its rows and then the next. A row that
    /// is gathered is rounded once, however many matrices take it.
    fn round_inputs(&self, pool: &mut ThreadPool, inputs: Inputs, rounded: &mut Region) {
        let (tile_rows, blocks) = (self.kernel.tile_rows(), self.blocks);
        let gathered = inputs.gathered_from.map(|(source, rows)| {
            assert_eq!(source.width, inputs.operand.width, "the operand has another width");
            let rounded = source.rounded.lock().unwrap_or_else(PoisonError::into_inner);
            pool.run_rows(source.rows, tile_rows, |row, _| {
                // SAFETY: each row is visited once.
                self.kernel.round_inputs(source, row, unsafe { rounded.claim(row * blocks..(row + 1) * blocks) }, 1);
            });
            (rounded, rows)
        });
        let (gathered, tiles) = (gathered.as_ref().map(|(rounded, rows)| (&**rounded, rows)), inputs.tiles(tile_rows));
        pool.run(tiles.len(), |tile, _| {
            let rows = &tiles[tile];
            // SAFETY: each task has one tile, and no two overlap.
            let tile = unsafe { rounded.claim::<InputBlock>(rows.start * blocks..rows.end * blocks) };
            for row in rows.clone() {
                let out = &mut tile[row - rows.start..];
                match gathered {
                    None => self.kernel.round_inputs(inputs.operand, row, out, rows.len()),
                    Some((source, from)) => {
                        let source: &[InputBlock] = source.get(from[row] * blocks..(from[row] + 1) * blocks);
                        out.iter_mut().step_by(rows.len()).zip(source).for_each(|(out, block)| *out = *block);
                    }
                }
            }
        });
    }

    /// Calls `finish` once for each row and group of panels.
    pub fn multiply(&self, pool: &mut ThreadPool, inputs: Inputs, finish: Finish) {
        let (x, layout, tile_rows) = (inputs.operand, self.kernel.layout(), self.kernel.tile_rows());
        assert_eq!(x.width, self.blocks * BLOCK, "the operand has another width");
        let mut rounded = x.rounded.lock().unwrap_or_else(PoisonError::into_inner);
        self.round_inputs(pool, inputs, &mut rounded);
        let rounded = rounded.get(0..x.rows * self.blocks);
        let streams = |rows: usize| rows <= tile_rows && self.grain == 1;
        let tasks = Tasks::new(inputs.assignments, [tile_rows, BAND_ROWS], pool.threads(), |rows, threads| {
            if streams(rows) {
                Groups::spread(self.panels, threads)
            } else {
                Groups::adjacent(self.panels, self.grain, threads)
            }
        });

        pool.run(tasks.count, |index, scratch| {
            let (Task { matrix, rows, group }, after) = tasks.with_next(index);
            let slabs = (!streams(rows.len())).then(|| self.slabs(rows.len().div_ceil(tile_rows)));
            let width = group.count * layout.panel_width();
            let [sums, unpacked] = scratch.split([rows.len() * width, slabs.map_or(0, |slabs| slabs.unpacked)]);
            sums.fill(0.0);
            let mut band = Band { weights: self, inputs: rounded, rows: rows.clone(), group, sums, unpacked };
            if let Some(slabs) = slabs {
                band.pass_by_slabs(slabs.blocks, after.map(|after| self.starting_at(after.group.first, 0)));
            } else {
                if let Some(after) = after.filter(|after| after.matrix != matrix) {
                    self.prefetch_starts(after.group);
                }
                let ahead = self.starting_at(group.first, 0).get(STREAMING_DISTANCE..);
                band.pass(0..group.count, &(0..self.blocks), ahead);
            }
            for (row, sums) in rows.zip(sums.chunks_exact_mut(width)) {
                for (first, sums) in group.runs(matrix * self.panels, sums, layout.panel_width()) {
                    let outputs = sums.len().min(self.outputs - first);
                    finish(row, first, &mut sums[..outputs]);
                }
            }
        });
    }

    /// A stream's prefetch runs on into the panel after it, but not into another matrix.
    fn prefetch_starts(&self, group: Group) {
        for panel in (group.first..).step_by(group.step).take(group.count) {
            let start = self.starting_at(panel, 0).as_ptr();
            (0..STREAMING_DISTANCE).step_by(LINE).for_each(|offset| prefetch(start.wrapping_add(offset)));
        }
    }
}

/// A task's rows on their way over its panels.
struct Band<'a> {
    weights: &'a QuantizedPanels,
    inputs: &'a [InputBlock],
    rows: Range<usize>,
    group: Group,
    sums: &'a mut [f32],
    /// For one panel's slab of [`Unpacked`] weights. It is empty if the rows are too few to repay unpacking.
    unpacked: &'a mut [f32],
}

impl Band<'_> {
    /// The weights of the task `after` this one are prefetched at its end.
    fn pass_by_slabs(&mut self, slab_blocks: usize, after: Option<&[u8]>) {
        let (weights, group) = (self.weights, self.group);
        for start in (0..weights.blocks).step_by(slab_blocks) {
            let slab = start..weights.blocks.min(start + slab_blocks);
            let next_slab =
                if slab.end < weights.blocks { Some(weights.starting_at(group.first, slab.end)) } else { after };
            if self.unpacked.is_empty() {
                self.pass(0..group.count, &slab, next_slab);
                continue;
            }
            for panel in 1..=group.count {
                let next =
                    if panel < group.count { Some(weights.starting_at(group.first + panel, start)) } else { next_slab };
                self.pass(panel - 1..panel, &slab, next);
            }
        }
    }

    /// Takes every tile over a slab of some of the group's panels, and meanwhile fetches as much from `next` on.
    fn pass(&mut self, panels: Range<usize>, slab: &Range<usize>, next: Option<&[u8]>) {
        let QuantizedPanels { kernel, blocks, .. } = self.weights;
        let (layout, tile_rows) = (kernel.layout(), kernel.tile_rows());
        let packed = self.weights.starting_at(self.group.first + panels.start * self.group.step, slab.start);
        if !self.unpacked.is_empty() {
            kernel.unpack(packed, &mut self.unpacked[..slab.len() * Unpacked::block_bytes(layout) / 4]);
        }
        let panel_bytes = layout.panel_bytes(*blocks);
        let panel_stride = self.group.step * panel_bytes;
        let lookahead = Lookahead::new([self.rows.len(), tile_rows], panels.len(), panel_stride, panel_bytes / blocks);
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
                sums: &mut self.sums[earlier * width + column..],
                sum_stride: width,
                prefetch: lookahead.share(&(earlier..earlier + rows), next, slab.len()),
            });
        }
    }
}
