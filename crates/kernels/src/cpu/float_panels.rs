//! Weights in a floating-point format: packs them into panels, and cuts their products into pieces for the caches.
//!
//! A task takes its panels a *slab* of blocks at a time: every tile of its band passes over the slab while it is in
//! cache, and together they prefetch the next one.

use std::array::from_fn;

use super::groups::{Groups, INTERLEAVED_STREAMS, even_slab};
use super::kernel::Kernel;
use super::memory::Region;
use super::packer::{Packer, Stack};
use super::panel_layout::PanelLayout;
use super::prefetch::{Lookahead, prefetch_range};
use super::simd::MAX_LANES;
use super::streaming::Streaming;
use super::tasks::{Finish, Inputs, Task, Tasks, rows_per_task};
use super::thread_pool::ThreadPool;
use super::tile::Tile;
use crate::{Conversion, Encoding, Result, Tensor};

/// The blocks of a panel that are packed together. They stay in the first-level cache while every output visits them.
const PACKING_BLOCKS: usize = 8;
/// The most tiles in a band, whose sums wait in the second-level cache between slabs.
const BAND_TILES: usize = 24;
/// With many rows, long slabs spread the cost of storing and loading the sums.
const COMPUTING_SLAB_BLOCKS: usize = 64;
/// With few rows, the slab is the distance of the prefetch. This many bytes of each panel outlast memory's latency.
const STREAMING_SLAB_BYTES: usize = 4096;
/// Several tiles wait for arithmetic too, and on shorter slabs spend a tenth of it on storing and loading sums.
const LEAST_SHARED_SLAB_BLOCKS: usize = 8;
/// Up to this many tiles count as few rows.
const STREAMING_TILES: usize = 3;
/// Up to this many rows only wait for memory, which serves them best if the prefetch keeps close.
const WAITING_ROWS: usize = 2;
const WAITING_SLAB_BYTES: usize = 1024;

pub struct FloatPanels {
    memory: Region,
    layout: PanelLayout,
    streaming: Streaming,
    /// In each matrix of the stack.
    panels: usize,
    inputs: usize,
}

impl FloatPanels {
    pub fn pack(packer: &mut Packer, Stack { matrices, outputs, inputs, row }: Stack) -> Result<Self> {
        let layout = packer.layout;
        let (width, stride) = (layout.panel_width(), layout.panel_bytes(layout.blocks(inputs)));
        let panels = outputs.div_ceil(width);
        let memory = packer.arena.take((matrices * panels).saturating_mul(stride))?;

        let run = PACKING_BLOCKS * layout.block_inputs();
        packer.pool.run(matrices * panels, |index, scratch| {
            // SAFETY: each task has one panel.
            let panel = unsafe { memory.claim::<u8>(index * stride..(index + 1) * stride) };
            let [converted] = scratch.split([run]);
            let rows: [_; 2 * MAX_LANES] =
                from_fn(|output| (output < width).then(|| row(index / panels, index % panels * width + output))?);
            for (first, blocks) in (0..inputs).step_by(run).zip(panel.chunks_mut(layout.panel_bytes(PACKING_BLOCKS))) {
                let columns = run.min(inputs - first);
                for (output, row) in rows.iter().enumerate() {
                    let Some(row) = row else { continue };
                    prefetch_range(row.bytes, row.encoding.bytes(first + run)..row.encoding.bytes(first + 2 * run));
                    let mut bytes = &row.bytes[row.encoding.bytes(first)..row.encoding.bytes(first + columns)];
                    if row.encoding != Encoding::Float(layout.format) {
                        let converted = &mut bytemuck::cast_slice_mut(converted)[..columns * layout.format.size()];
                        Tensor { columns, bytes, ..*row }.convert(Conversion::Float(layout.format), converted);
                        bytes = converted;
                    }
                    layout.put_output(blocks, output, bytes);
                }
            }
        });
        Ok(Self { memory, layout, streaming: packer.streaming, panels, inputs })
    }

    pub fn look_up(&self, output: usize, out: &mut [f32]) {
        let width = self.layout.panel_width();
        self.layout.get_output(self.starting_at(output / width, 0), output % width, out);
    }

    /// The bytes from one panel to the next.
    fn stride(&self) -> usize {
        self.layout.panel_bytes(self.layout.blocks(self.inputs))
    }

    /// Everything from this block of this panel on.
    fn starting_at(&self, panel: usize, block: usize) -> &[u8] {
        self.memory.get(panel * self.stride() + self.layout.panel_bytes(block)..self.memory.len())
    }

    fn groups(&self, rows: usize, threads: usize) -> Groups {
        match self.streaming {
            _ if rows > WAITING_ROWS => Groups::adjacent(self.panels, 1, threads),
            Streaming::Interleaved => Groups::spread(self.panels, INTERLEAVED_STREAMS, threads),
            // A tile of few rows takes several panels at a time. On Zen 5, its two streams are as fast as one.
            Streaming::Sequential => Groups::spread(self.panels, self.layout.panels_at_once(), threads),
        }
    }

    /// The blocks in a slab for a band of this many rows.
    fn slab_blocks(&self, rows: usize) -> usize {
        let block_bytes = self.layout.panel_bytes(1);
        let longest = match rows {
            ..=WAITING_ROWS => WAITING_SLAB_BYTES.div_ceil(block_bytes),
            _ if rows <= self.layout.tile_rows => STREAMING_SLAB_BYTES / block_bytes,
            _ if rows <= STREAMING_TILES * self.layout.tile_rows => {
                (STREAMING_SLAB_BYTES / block_bytes).max(LEAST_SHARED_SLAB_BLOCKS)
            }
            _ => COMPUTING_SLAB_BLOCKS,
        };
        even_slab(self.layout.blocks(self.inputs), longest)
    }

    /// Calls `finish` once for each row and group of panels.
    pub fn multiply(&self, kernel: &dyn Kernel, pool: &mut ThreadPool, inputs: Inputs, finish: Finish) {
        let (x, layout) = (inputs.operand, self.layout);
        assert!(x.layout == layout && kernel.layout() == layout, "the buffers belong to another back end");
        assert_eq!(x.width, self.inputs, "the operand has another width");
        let (tile_rows, blocks) = (layout.tile_rows, layout.blocks(self.inputs));
        if let Some((source, rows)) = inputs.gathered_from {
            let places = Vec::from_iter(inputs.tiles(tile_rows).into_iter().flatten());
            pool.run_rows(places.len(), rows_per_task(x.width), |index, _| {
                // SAFETY: each row is visited once, and the operand is given to this product to fill.
                unsafe { x.copy_row(places[index], source, rows[places[index]]) };
            });
        }
        let groups = |rows, threads| self.groups(rows, threads);
        let tasks = Tasks::new(inputs.assignments, [tile_rows, BAND_TILES * tile_rows], pool.threads(), groups);

        pool.run(tasks.count, |index, scratch| {
            let (Task { rows: band, group, .. }, after) = tasks.with_next(index);
            let (width, panel_stride) = (group.count * layout.panel_width(), group.step * self.stride());
            let [sums] = scratch.split([band.len() * width]);
            let lookahead = Lookahead::new([band.len(), tile_rows], group.count, panel_stride, layout.panel_bytes(1));
            let slab_blocks = self.slab_blocks(band.len());

            for start in (0..blocks).step_by(slab_blocks) {
                let slab = start..blocks.min(start + slab_blocks);
                let next = match slab.end < blocks {
                    true => Some(self.starting_at(group.first, slab.end)),
                    false => after.as_ref().map(|after| self.starting_at(after.group.first, 0)),
                };
                for (index, sums) in sums.chunks_mut(tile_rows * width).enumerate() {
                    let rows = index * tile_rows..band.len().min((index + 1) * tile_rows);
                    kernel.multiply(&mut Tile {
                        rows: rows.len(),
                        panels: group.count,
                        blocks: slab.len(),
                        inputs: x.tile(band.start / tile_rows + index, &slab),
                        weights: self.starting_at(group.first, slab.start),
                        panel_stride,
                        sums,
                        sum_stride: width,
                        resume: slab.start > 0,
                        prefetch: lookahead.share(&rows, next, slab.len()),
                    });
                    if slab.end == blocks {
                        for (row, sums) in rows.zip(sums.chunks_exact_mut(width)) {
                            for (first, sums) in group.runs(sums, layout.panel_width()) {
                                finish(band.start + row, first, sums);
                            }
                        }
                    }
                }
            }
        });
    }
}
