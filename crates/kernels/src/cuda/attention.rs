//! Launches the kernels that write keys and values, and those that attend to them.

use std::f32::consts::LOG2_E;

use super::Cuda;
use super::batch::{LoadedBatch, Section};
use super::buffers::Rows;
use super::compile::{HEAD_DIMS, Target, Unit};
use super::memory::Memory;
use super::module::{Kernel, Module};
use super::pages::{Layout, Pool};
use super::schedule::{Blocks, EARLY_SEGMENT};
use super::stream::{Argument, Grid, Stream};
use crate::{AttentionShape, Error, Format, HeadNorms, Limits, Mask, PAGE_TOKENS, Result};

/// The most dimensions of the output that one block computes.
const MAX_SLICE: usize = 128;
/// Enough to split a question of a hundred tokens over a context of 64k.
const MAX_PARTIALS: usize = 1 << 15;
const ROTATION_WARPS: usize = 8;

/// The kernels for one shape, and room for the results of segments that are computed apart.
pub struct Attention {
    pub layout: Layout,
    pub partial_count: usize,
    partials: Memory,
    rotate_and_store: Kernel,
    pub weigh_keys: Kernel,
    pub follow_batch: Kernel,
    attend: Kernel,
    /// Hopper's kernels for brief and for wide blocks.
    brief: Option<Kernel>,
    pipelined: Option<Kernel>,
    /// In f32 no line is split.
    merge: Option<Kernel>,
}

impl Attention {
    pub fn new(stream: &Stream, target: Target, shape: AttentionShape, limits: Limits) -> Result<Self> {
        let layout = Layout { shape, format: target.format };
        let head_dim = layout.head_dim();
        if !HEAD_DIMS.contains(&head_dim) {
            let [.., widest] = HEAD_DIMS;
            let message =
                format!("the GPU runs heads up to a width of {widest}, not {}; use --device cpu", shape.head_dim);
            return Err(Error::Unsupported(message));
        }
        let module = Module::load(stream.card, Unit::Attention { head_dim }, target)?;
        let (attend, merge, partial_count) = match target.format {
            Format::F32 => (module.kernel("attend_f32")?, None, 0),
            Format::F16 | Format::Bf16 => {
                let count = MAX_PARTIALS.min(limits.rows * limits.context.div_ceil(PAGE_TOKENS));
                (module.staged_kernel("attend")?, Some(module.kernel("merge")?), count)
            }
        };
        let bytes = partial_count * shape.kv_heads * 4 * (head_dim + 4);
        let partials = Memory::uninitialized(stream.card, bytes, "attention")?;
        let on_hopper = |name, exists: bool| {
            (exists && target.hopper && merge.is_some()).then(|| module.staged_kernel(name)).transpose()
        };
        Ok(Self {
            layout,
            partial_count,
            partials,
            rotate_and_store: module.kernel("rotate_and_store")?,
            weigh_keys: module.kernel("weigh_keys")?,
            follow_batch: module.kernel("follow_batch")?,
            attend,
            brief: on_hopper("attend_briefly", head_dim <= MAX_SLICE)?,
            pipelined: on_hopper("attend_pipelined", true)?,
            merge,
        })
    }

    pub fn may_widen(&self) -> bool {
        self.merge.is_some()
    }
}

/// One layer of a pool, for the rows of one batch.
pub struct Layer<'a> {
    pub stream: &'a Stream,
    pub batch: &'a LoadedBatch,
    pub pool: &'a Pool,
    layer: usize,
    pub qkv: &'a Rows,
}

impl<'a> Layer<'a> {
    pub fn new(stream: &'a Stream, batch: &'a LoadedBatch, pool: &'a Pool, layer: usize, qkv: &'a Rows) -> Self {
        assert!(pool.layout == batch.attention.layout && layer < pool.layout.shape.layers);
        assert_eq!((qkv.count, qkv.width), (batch.extent.rows, pool.layout.shape.qkv_width()));
        Self { stream, batch, pool, layer, qkv }
    }

    /// Launches a kernel whose parameters start with `POOL_PARAMETERS`.
    ///
    /// # Safety
    /// As for [`Stream::launch`].
    pub unsafe fn launch(&self, kernel: &Kernel, grid: Grid, arguments: &[&[&dyn Argument]]) -> Result<()> {
        let Pool { memory, count, layout, .. } = self.pool;
        let AttentionShape { layers, query_heads, kv_heads, head_dim } = &layout.shape;
        let pool: [&dyn Argument; _] = [memory, count, layers, &self.layer, query_heads, kv_heads, head_dim];
        // SAFETY: the pool is described as it was allocated, and the kernels check page ids.
        unsafe { self.stream.launch(kernel, grid, &[&pool[..], &arguments.concat()].concat()) }
    }

    pub fn rotate_and_store(&self, norms: &HeadNorms<Cuda>, angles: &Rows) -> Result<()> {
        let Self { batch, qkv, .. } = self;
        let AttentionShape { query_heads, kv_heads, head_dim, .. } = self.pool.layout.shape;
        assert_eq!((angles.count, angles.width), (qkv.count, head_dim));
        let [query, key] = [norms.query.as_ref(), norms.key.as_ref()].map(|norm| {
            assert!(norm.is_none_or(|norm| norm.gain.length == head_dim));
            (norm.map(|norm| &norm.gain.memory), norm.map_or(0.0, |norm| norm.epsilon))
        });
        let grid = Grid::new([qkv.count, (query_heads + kv_heads).div_ceil(ROTATION_WARPS), 1], 32 * ROTATION_WARPS);
        let rows: [&dyn Argument; _] =
            [&batch.section(Section::Places), &qkv.memory, &qkv.stride, &angles.memory, &angles.stride];
        // SAFETY: the rows and widths were checked.
        unsafe { self.launch(&batch.attention.rotate_and_store, grid, &[&rows, &[&query.0, &query.1, &key.0, &key.1]]) }
    }

    pub fn attend(&self, mask: Mask, out: &mut Rows) -> Result<()> {
        let Self { stream, batch, qkv, .. } = self;
        let Attention { layout, partials, attend, brief, pipelined, merge, .. } = &batch.attention;
        let AttentionShape { query_heads, kv_heads, head_dim, .. } = layout.shape;
        out.prepare(qkv.count, layout.shape.query_width());
        let (extent, scale) = (batch.extent, LOG2_E / (head_dim as f32).sqrt());
        let (works, tables) = (batch.section(Section::Works), batch.section(Section::Tables));
        let (behind, ahead) = (mask.behind as usize, mask.ahead as usize);
        let common: [&dyn Argument; _] =
            [&works, &tables, &qkv.memory, &qkv.stride, &behind, &ahead, &scale, &out.memory, &out.stride];
        let Some(merge) = merge else {
            // SAFETY: the batch's works lie within its rows and tables.
            return unsafe { self.launch(attend, Grid::new([kv_heads, extent.works, 1], 256), &[&common]) };
        };

        let slices = layout.head_dim().div_ceil(MAX_SLICE);
        let stage_bytes = layout.tile_bytes() + layout.tile_bytes() / slices;
        let (attend, threads, most_stages, query_bytes) = match (extent.blocks, brief, pipelined) {
            (Blocks::Brief, Some(brief), _) => (brief, 128, EARLY_SEGMENT as usize, 0),
            // Two of these fit on a multiprocessor.
            (Blocks::Brief | Blocks::Narrow, ..) => (attend, 128, 3, 0),
            (Blocks::Wide, _, Some(pipelined)) => (pipelined, 384, 5, 2 * layout.tile_bytes()),
            (Blocks::Wide, _, None) => (attend, 256, 3, 0),
        };
        let fixed_bytes = query_bytes + 1024;
        let stages = ((stream.card.shared_bytes - fixed_bytes) / stage_bytes).min(most_stages);
        let shared_bytes = stages * stage_bytes + fixed_bytes;
        let grid = Grid { blocks: [kv_heads, extent.works, slices], threads, shared_bytes };
        let (merges, group) = (batch.section(Section::Merges), query_heads / kv_heads);
        // SAFETY: the batch's works and merges lie within its rows, its tables and the partial results.
        unsafe {
            self.launch(attend, grid, &[&common, &[partials, &stages]])?;
            let grid = Grid::new([extent.merges, kv_heads, 1], layout.head_dim());
            stream.launch(merge, grid, &[&merges, partials, &group, &head_dim, &out.memory, &out.stride])
        }
    }
}
