//! Cuts a product into tasks for the threads and into pieces for the caches.
//!
//! A task is a band of rows times a few panels. It takes the panels a *slab* of blocks at a time: every tile of the
//! band passes over the slab while it is in cache, and together they prefetch the next one.

use super::buffers::{Floats, Operand};
use super::groups::{Groups, even_slab, part};
use super::kernel::Kernel;
use super::matrix::{FloatPanels, GatedMatrix, Matrix, Panels, Weights};
use super::pool::Pool;
use super::prefetch::Lookahead;
use super::tile::Tile;

/// The most tiles in a band, whose sums wait in the second-level cache between slabs.
const BAND_TILES: usize = 24;
/// With many rows, long slabs spread the cost of storing and loading the sums.
const COMPUTING_SLAB_BLOCKS: usize = 64;
/// With few rows, the slab is the distance of the prefetch. This many bytes of each panel outlast memory's latency.
const STREAMING_SLAB_BYTES: usize = 4096;
/// Up to this many tiles count as few rows.
const STREAMING_TILES: usize = 3;
/// Up to this many rows only wait for memory, which serves them best if the prefetch keeps close.
const WAITING_ROWS: usize = 2;
const WAITING_SLAB_BYTES: usize = 1024;

/// `out = x Wᵀ + bias`, or `out += …` if `add` is set.
pub fn project(kernel: &dyn Kernel, pool: &mut Pool, x: &Operand, weights: &Matrix, out: &mut Floats, add: bool) {
    assert!(!add || out.rows == x.rows, "the buffers differ in their rows");
    out.reset(x.rows, weights.outputs);
    let out = &*out;
    multiply(kernel, pool, x, &weights.panels, &|row, first, sums| {
        let columns = first..weights.outputs.min(first + sums.len());
        let sums = &mut sums[..columns.len()];
        if let Some(bias) = &weights.bias {
            add_to(sums, &bias[columns.clone()]);
        }
        // SAFETY: each row and column of the product is finished once.
        let out = unsafe { out.claim(row, columns) };
        if add { add_to(out, sums) } else { out.copy_from_slice(sums) }
    });
}

pub fn project_gated(
    kernel: &(dyn Kernel + 'static),
    pool: &mut Pool,
    x: &Operand,
    weights: &GatedMatrix,
    gate: fn(&(dyn Kernel + 'static), &mut [f32]),
    out: &mut Operand,
) {
    out.reset(x.rows, weights.outputs);
    let out = &*out;
    multiply(kernel, pool, x, &weights.panels, &|row, first, sums| {
        gate(kernel, sums);
        let (column, count) = (first / 2, sums.len() / 2);
        // SAFETY: each row and column of the product is finished once.
        kernel.write_inputs(&sums[..count.min(weights.outputs - column)], column, unsafe { out.claim(row) });
    });
}

pub fn add_to(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

/// Takes a row, the first of some outputs, and their sums.
pub type Finish<'a> = &'a (dyn Fn(usize, usize, &mut [f32]) + Sync);

/// Calls `finish` once for each row and group of panels.
pub fn multiply(kernel: &dyn Kernel, pool: &mut Pool, x: &Operand, weights: &Panels, finish: Finish) {
    match &weights.weights {
        Weights::Float(panels) => multiply_floats(kernel, pool, x, panels, finish),
        Weights::Quantized(segments) => {
            let mut earlier = 0;
            for segment in segments {
                segment.multiply(pool, x, &|row, first, sums| finish(row, earlier + first, sums));
                earlier += segment.outputs;
            }
        }
    }
}

fn multiply_floats(kernel: &dyn Kernel, pool: &mut Pool, x: &Operand, weights: &FloatPanels, finish: Finish) {
    let layout = kernel.layout();
    assert!(x.layout == layout && weights.layout == layout, "the buffers belong to another back end");
    assert_eq!(x.width, weights.inputs, "the operand has another width");
    let (tile_rows, blocks, block_bytes) = (layout.tile_rows, weights.blocks(), layout.panel_bytes(1));
    let tiles = x.rows.div_ceil(tile_rows);
    let bands = tiles.div_ceil(BAND_TILES);
    let (groups, longest_slab) = if x.rows <= WAITING_ROWS {
        (Groups::spread(weights.count, pool.threads()), WAITING_SLAB_BYTES.div_ceil(block_bytes))
    } else {
        let slab = if tiles <= STREAMING_TILES { STREAMING_SLAB_BYTES / block_bytes } else { COMPUTING_SLAB_BLOCKS };
        (Groups::adjacent(weights.count, 1, pool.threads()), slab)
    };
    let slab_blocks = even_slab(blocks, longest_slab);

    pool.run(bands * groups.count, |task, scratch| {
        let (band, group) = (part(tiles, bands, task / groups.count), groups.get(task % groups.count));
        let band_rows = x.rows.min(band.end * tile_rows) - band.start * tile_rows;
        let (width, panel_stride) = (group.count * layout.panel_width(), group.step * weights.stride());
        let [sums] = scratch.split([band_rows * width]);
        let lookahead = Lookahead::new([band_rows, tile_rows], group.count, panel_stride, block_bytes);

        for start in (0..blocks).step_by(slab_blocks) {
            let slab = start..blocks.min(start + slab_blocks);
            let (panel, block) = group.after(&slab, blocks);
            let next = (panel < weights.count).then(|| weights.starting_at(panel, block));
            for (index, sums) in sums.chunks_mut(tile_rows * width).enumerate() {
                let rows = index * tile_rows..band_rows.min((index + 1) * tile_rows);
                kernel.multiply(&mut Tile {
                    rows: rows.len(),
                    panels: group.count,
                    blocks: slab.len(),
                    inputs: x.tile(band.start + index, &slab),
                    weights: weights.starting_at(group.first, slab.start),
                    panel_stride,
                    sums,
                    sum_stride: width,
                    resume: slab.start > 0,
                    prefetch: lookahead.share(&rows, next, slab.len()),
                });
                if slab.end == blocks {
                    for (row, sums) in rows.zip(sums.chunks_exact_mut(width)) {
                        for (first, sums) in group.runs(sums, layout.panel_width()) {
                            finish(band.start * tile_rows + row, first, sums);
                        }
                    }
                }
            }
        }
    });
}
