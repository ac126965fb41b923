//! Quantized weights: packs them into panels, rounds the inputs of their products, and shares those among the threads.

use std::array::from_fn;
use std::sync::PoisonError;

use super::band::{Band, PanelBytes, Walk};
use super::inputs::InputBlock;
use super::kernel::{IntegerKernel, choose};
use crate::cpu::memory::Region;
use crate::cpu::packer::{Packer, Stack};
use crate::cpu::prefetch::prefetch_range;
use crate::cpu::simd::MAX_LANES;
use crate::cpu::streaming::Streaming;
use crate::cpu::tasks::{Finish, Inputs, Task, Tasks, rows_per_task, run_tile_parts};
use crate::cpu::thread_pool::ThreadPool;
use crate::quant::{BLOCK, Quant};
use crate::{Encoding, Result};

/// The most rows in a band. They share the cost of unpacking, and a slab of their inputs fits the second-level cache.
const BAND_ROWS: usize = 192;
/// So many blocks of a panel stay in the first-level cache while all its outputs are written. They are whole groups.
const PACKING_BLOCKS: usize = 16;

/// A stack of matrices, or some outputs of a matrix, that have one block type.
pub struct QuantizedPanels {
    kernel: Box<dyn IntegerKernel>,
    memory: Region,
    /// In each matrix of the stack.
    panels: usize,
    /// The panels that are as wide as one of floats. A task takes whole ones, since they pair gates with their ups.
    grain: usize,
    blocks: usize,
    streaming: Streaming,
    pub outputs: usize,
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
        let stored_bytes = |blocks: usize| Encoding::Quantized(quant).bytes(blocks * BLOCK);
        packer.pool.run(matrices * panels, |index, _| {
            // SAFETY: each task has one panel.
            let panel = unsafe { memory.claim::<u8>(index * stride..(index + 1) * stride) };
            let rows: [_; 2 * MAX_LANES] =
                from_fn(|output| (output < width).then(|| row(index / panels, index % panels * width + output))?);
            let runs = panel.chunks_mut(kernel.layout().panel_bytes(PACKING_BLOCKS));
            for (first, run) in (0..blocks).step_by(PACKING_BLOCKS).zip(runs) {
                let [start, next, end] = [0, 1, 2].map(|runs| stored_bytes(first + runs * PACKING_BLOCKS));
                for (output, row) in rows.iter().enumerate() {
                    let Some(row) = row else { continue };
                    prefetch_range(row.bytes, next..end);
                    kernel.put_output(run, output, &row.bytes[start..], PACKING_BLOCKS.min(blocks - first));
                }
            }
        });
        Ok(Self { kernel, memory, panels, grain, blocks, streaming: packer.streaming, outputs })
    }

    pub fn look_up(&self, output: usize, out: &mut [f32]) {
        let width = self.kernel.layout().panel_width();
        self.kernel.get_output(self.bytes().starting_at(output / width, 0), output % width, out);
    }

    fn bytes(&self) -> PanelBytes<'_> {
        PanelBytes { kernel: &*self.kernel, bytes: &self.memory, blocks: self.blocks }
    }

    /// Rounds the assigned rows into tiles, each of which holds a block of all its rows and then the next. A row that
    /// is gathered is rounded once, however many matrices take it.
    fn round_inputs(&self, pool: &mut ThreadPool, inputs: Inputs, rounded: &mut Region) {
        let (tile_rows, blocks) = (self.kernel.tile_rows(), self.blocks);
        let gathered = inputs.gathered_from.map(|(source, rows)| {
            assert_eq!(source.width, inputs.operand.width, "the operand has another width");
            let rounded = source.rounded.lock().unwrap_or_else(PoisonError::into_inner);
            pool.run_rows(source.rows, rows_per_task(source.width), |row, _| {
                // SAFETY: each row is visited once.
                let out = unsafe { rounded.claim(row * blocks..(row + 1) * blocks) };
                self.kernel.round_inputs(source, row, 0..blocks, out, 1);
            });
            (rounded, rows)
        });
        let (gathered, tiles) = (gathered.as_ref().map(|(rounded, rows)| (&**rounded, rows)), inputs.tiles(tile_rows));
        run_tile_parts(pool, &tiles, [blocks, BLOCK], |rows, part| {
            let [start, end] = [part.start, part.end].map(|block| rows.start * blocks + block * rows.len());
            // SAFETY: each part of a tile is visited once, and no two tiles overlap.
            let tile = unsafe { rounded.claim::<InputBlock>(start..end) };
            for row in rows.clone() {
                let out = &mut tile[row - rows.start..];
                match gathered {
                    None => self.kernel.round_inputs(inputs.operand, row, part.clone(), out, rows.len()),
                    Some((source, from)) => {
                        let source: &[InputBlock] = source.get(from[row] * blocks..(from[row] + 1) * blocks);
                        let pairs = out.iter_mut().step_by(rows.len()).zip(&source[part.clone()]);
                        pairs.for_each(|(out, block)| *out = *block);
                    }
                }
            }
            self.kernel.arrange_inputs(tile, rows.len());
        });
    }

    /// Calls `finish` once for each row and group of panels.
    pub fn multiply(&self, pool: &mut ThreadPool, inputs: Inputs, finish: Finish) {
        let (x, layout, tile_rows) = (inputs.operand, self.kernel.layout(), self.kernel.tile_rows());
        assert_eq!(x.width, self.blocks * BLOCK, "the operand has another width");
        let mut rounded = x.rounded.lock().unwrap_or_else(PoisonError::into_inner);
        self.round_inputs(pool, inputs, &mut rounded);
        let rounded = rounded.get(0..x.rows * self.blocks);
        // A band may choose another walk than its product only if groups lie side by side, which suits every walk.
        let walk = |rows: usize| Walk::choose(self.streaming, layout, rows.div_ceil(tile_rows), self.grain);
        let groups = |rows, threads| walk(rows).groups(self.panels, self.grain, threads);
        let (weights, tasks) =
            (self.bytes(), Tasks::new(inputs.assignments, [tile_rows, BAND_ROWS], pool.threads(), groups));

        pool.run(tasks.count, |index, scratch| {
            let (Task { matrix, rows, group }, after) = tasks.with_next(index);
            let (walk, width) = (walk(rows.len()), group.count * layout.panel_width());
            let (slab_blocks, unpacked) = weights.slab(walk, rows.len());
            let [sums, unpacked] = scratch.split([rows.len() * width, unpacked]);
            sums.fill(0.0);
            if let Some(after) = after.as_ref().filter(|after| after.matrix != matrix && !walk.prefetches_next_task()) {
                weights.prefetch_starts(after.group);
            }
            let after = after.map(|after| weights.starting_at(after.group.first, 0));
            Band { weights, walk, inputs: rounded, rows: rows.clone(), group, sums, slab_blocks, unpacked }.run(after);
            for (row, sums) in rows.zip(sums.chunks_exact_mut(width)) {
                for (first, sums) in group.runs(sums, layout.panel_width()) {
                    let outputs = sums.len().min(self.outputs - first);
                    finish(row, first, &mut sums[..outputs]);
                }
            }
        });
    }
}
