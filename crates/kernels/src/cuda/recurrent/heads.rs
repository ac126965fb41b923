//! The three launches of a layer with matrices: prepare, scan and norm.

use super::arguments::RecurrentArguments;
use super::record::RecordLayout;
use crate::cuda::buffers::padded_rows;
use crate::cuda::defines::{MAX_SCAN_TILES, PREPARED_HEADS, STATE_CHUNK};
use crate::cuda::extent::Extent;
use crate::cuda::memory::Memory;
use crate::cuda::module::{Kernel, Module};
use crate::cuda::state_tables::max_chunks;
use crate::cuda::stream::{ByValue, Grid, Stream};
use crate::state::RecurrentShape;
use crate::{Error, HeadWeights, KeyHeadOrder, Result};

/// The value columns that a block of the prepare kernel takes.
const PREPARED_COLUMNS: usize = 256;
/// Of a block of the prepare kernel. Few chunks end soonest with many threads, and many chunks with few.
const PREPARE_THREADS: [usize; 2] = [512, 128];
/// Of the scan's ring: for short spans, which leave room for other blocks, and for long ones.
const SCAN_STAGES: [usize; 2] = [3, 6];
/// From this many rows beyond one for each span, the scan takes much longer than its launch.
const LONG_SCAN_ROWS: usize = 256;
/// The values that a thread of the norm keeps in registers.
const NORM_SHARE: usize = 16;
const MAX_NORM_WIDTH: usize = 1024 * NORM_SHARE;

/// A record for each chunk, and the readouts of each row. Layers without matrices need neither.
pub struct RecurrentScratch {
    records: Memory,
    readouts: Memory,
}

impl RecurrentScratch {
    pub(in crate::cuda) fn new(stream: &Stream, rows: usize, spans: usize, layout: RecordLayout) -> Result<Self> {
        let (rows, spans) = if layout.shape.matrix_values() > 0 { (padded_rows(rows), spans) } else { (0, 0) };
        Ok(Self {
            records: stream.zeroed(max_chunks(rows, spans) * layout.bytes(), "activations")?,
            readouts: stream.zeroed(rows * layout.shape.value_width() * layout.carried_bytes(), "activations")?,
        })
    }
}

pub struct Heads {
    layout: RecordLayout,
    /// For each of [`PREPARE_THREADS`].
    prepare: [Kernel; 2],
    scan: Kernel,
    norm: Kernel,
    order: KeyHeadOrder,
    per_head: Memory,
    norm_gain: Memory,
    norm_width: usize,
    norm_epsilon: f32,
}

impl Heads {
    pub fn new(stream: &Stream, module: Module, layout: RecordLayout, weights: HeadWeights) -> Result<Self> {
        let HeadWeights { order, decay_rates, step_bias, skip, norm_width, norm_gain, norm_epsilon } = weights;
        let shape = layout.shape;
        assert!(norm_width.is_multiple_of(shape.value_dim) && shape.value_width().is_multiple_of(norm_width));
        assert_eq!(norm_gain.len(), shape.value_width());
        if norm_width > MAX_NORM_WIDTH {
            return Err(Error::Unsupported(format!(
                "the GPU norms up to {MAX_NORM_WIDTH} outputs of a recurrent layer together, not {norm_width}; use \
                 --device cpu"
            )));
        }
        let of_head = |head: usize| [decay_rates[head], step_bias[head], skip.get(head).copied().unwrap_or(0.0), 0.0];
        let per_head = Vec::from_iter((0..shape.value_heads).map(of_head));
        let [for_few, for_many] =
            PREPARE_THREADS.map(|threads| module.staged_kernel(&format!("prepare_chunks_{threads}")));
        Ok(Self {
            layout,
            prepare: [for_few?, for_many?],
            scan: module.staged_kernel("scan_chunks")?,
            norm: module.kernel("norm_readouts")?,
            order,
            per_head: stream.uploaded(bytemuck::cast_slice(&per_head), "weights")?,
            norm_gain: stream.uploaded(bytemuck::cast_slice(norm_gain), "weights")?,
            norm_width,
            norm_epsilon,
        })
    }

    /// # Safety
    /// `common` describes this layer's shape and a batch of this `extent`, whose rows fit its inputs and its output.
    pub unsafe fn run(
        &self,
        stream: &Stream,
        extent: &Extent,
        scratch: &RecurrentScratch,
        common: RecurrentArguments,
    ) -> Result<()> {
        let (layout, shape) = (self.layout, self.layout.shape);
        let has_long_span = extent.rows >= extent.states.spans + LONG_SCAN_ROWS;
        let (scan_grid, stages) = self.scan_grid(stream, extent, SCAN_STAGES[usize::from(has_long_span)]);
        let norm_team = self.norm_width.div_ceil(NORM_SHARE).next_power_of_two();
        let readout_bytes = extent.rows * shape.value_width() * layout.carried_bytes();
        let arguments = ByValue(RecurrentArguments {
            heads: stream.address(self.per_head.start(), 0),
            norm_gain: stream.address(self.norm_gain.start(), 0),
            records: stream.address(scratch.records.start(), 0),
            readouts: stream.address(scratch.readouts.start(), readout_bytes),
            has_tiled_heads: (self.order == KeyHeadOrder::Tiled).into(),
            record_bytes: layout.bytes() as u32,
            record_count: (scratch.records.bytes() / layout.bytes()) as u32,
            stages: stages as u32,
            norm_width: self.norm_width as u32,
            norm_team: norm_team as u32,
            norm_epsilon: self.norm_epsilon,
            ..common
        });
        let (prepare, prepare_grid) = self.prepare_launch(stream, extent);
        let norm_threads = norm_team.max(128);
        let norm_blocks = (shape.value_width() / self.norm_width * norm_team).div_ceil(norm_threads);
        // SAFETY: the caller vouches for the rows, and the kernels check pages, positions and the number of records.
        unsafe {
            stream.launch(prepare, prepare_grid, &[&arguments])?;
            if has_long_span {
                // Blocks that start early crowd onto the first multiprocessors with room, and stay there.
                stream.fence();
            }
            stream.launch(&self.scan, scan_grid, &[&arguments])?;
            stream.launch(&self.norm, Grid::new([1 + extent.rows, norm_blocks, 1], norm_threads), &[&arguments])
        }
    }

    fn prepare_launch(&self, stream: &Stream, extent: &Extent) -> (&Kernel, Grid) {
        let shape = self.layout.shape;
        let key_blocks = shape.key_heads * (shape.value_heads / shape.key_heads).div_ceil(PREPARED_HEADS);
        let blocks = key_blocks + shape.value_width().div_ceil(PREPARED_COLUMNS);
        // A short span leaves about half of its chunks unused.
        let variant = usize::from(blocks * extent.states.chunks > 2 * stream.card.processors);
        let key_products_bytes = size_of::<[[f32; STATE_CHUNK]; 2 * STATE_CHUNK]>();
        let grid = Grid {
            blocks: [blocks, extent.states.chunks, 1],
            threads: PREPARE_THREADS[variant],
            shared_bytes: self.layout.keys_bytes() + key_products_bytes,
        };
        (&self.prepare[variant], grid)
    }

    /// Also returns the stages of its ring. A block takes the fewest tiles that leave each block a multiprocessor.
    fn scan_grid(&self, stream: &Stream, extent: &Extent, most_stages: usize) -> (Grid, usize) {
        let (shape, spans) = (self.layout.shape, extent.states.spans);
        let head_tiles = shape.value_dim / RecurrentShape::TILE_COLUMNS;
        let blocks = |tiles: usize| shape.value_heads * head_tiles / tiles;
        let choices = (1..=MAX_SCAN_TILES).filter(|&tiles| head_tiles.is_multiple_of(tiles));
        let spread = choices.clone().find(|&tiles| blocks(tiles) * spans <= stream.card.processors);
        let tiles = spread.or(choices.max()).expect("a head has a tile");
        let stage_bytes = self.layout.stage_bytes(tiles);
        let stages = most_stages.min(stream.card.shared_bytes / stage_bytes);
        (
            Grid { blocks: [blocks(tiles), spans, 1], threads: 32 * (tiles + 1), shared_bytes: stages * stage_bytes },
            stages,
        )
    }
}
