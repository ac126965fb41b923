//! Launches the kernels that write keys and values, attend to them, and weigh them for probes.

use std::f32::consts::LOG2_E;

use super::attention_kernels::Attend;
use super::batch::LoadedBatch;
use super::buffers::{Rows, Vector};
use super::defines::ROTATING_WARPS;
use super::extent::Section;
use super::group::LoadedGroup;
use super::memory::Memory;
use super::pages::{PagePool, PagePoolLayer};
use super::probe::DeviceProbe;
use super::schedule::{WARP_LINES, Work};
use super::stream::{Argument, ByValue, Grid, Stream};
use crate::{AttentionLayer, AttentionShape, DeviceOps, HeadNorms, Result};

/// See `Attention` in kv.cu.
#[derive(Clone, Copy)]
#[repr(C)]
struct AttentionArguments {
    pool: PagePoolLayer,
    works: u64,
    shared_rows: u64,
    tables: u64,
    qkv: u64,
    sinks: u64,
    out: u64,
    partials: u64,
    stride: u32,
    out_stride: u32,
    behind: u32,
    ahead: u32,
    early_tiles: u32,
    stages: u32,
    scale: f32,
}

/// One layer, for the rows of one batch.
pub struct LayerStep<'a, B: DeviceOps> {
    stream: &'a Stream,
    batch: &'a LoadedBatch,
    group: &'a LoadedGroup,
    layer: &'a AttentionLayer<B>,
    pool: &'a PagePool,
    qkv: &'a Rows,
}

impl<'a, B: DeviceOps<Vector = Vector>> LayerStep<'a, B> {
    pub fn new(
        stream: &'a Stream,
        batch: &'a LoadedBatch,
        layer: &'a AttentionLayer<B>,
        pool: &'a PagePool,
        qkv: &'a Rows,
    ) -> Self {
        let (group, shape) = (&batch.groups[layer.group], pool.layout.shape);
        assert!(pool.layout == group.layout && layer.layer < shape.layers, "the pool is that of the layer's group");
        assert_eq!(qkv.count, batch.extent.rows);
        assert!(qkv.width == shape.qkv_width() || (!layer.stores_kv && qkv.width == shape.query_width()));
        assert!(layer.score_divisor > 0.0, "kernels take the highest score before they scale it");
        Self { stream, batch, group, layer, pool, qkv }
    }

    fn pool_layer(&self) -> PagePoolLayer {
        self.pool.layer(self.stream, self.layer.layer)
    }

    /// Turns `q·k` into an exponent of two.
    fn scale(&self) -> f32 {
        LOG2_E / self.layer.score_divisor
    }

    pub fn rotate_and_store(&self, angles: &Rows) -> Result<()> {
        let Self { stream, batch, layer, qkv, .. } = self;
        let AttentionShape { query_heads, kv_heads, head_dim, .. } = self.pool.layout.shape;
        assert_eq!((angles.count, angles.width), (qkv.count, head_dim));
        let HeadNorms { query, key, value } = &layer.norms;
        let [query, key, value] = [query, key, value].map(Option::as_ref).map(|norm| {
            assert!(norm.is_none_or(|norm| norm.gain.length == head_dim));
            (norm.map(|norm| &norm.gain.memory), norm.map_or(0.0, |norm| norm.epsilon))
        });
        let (scales, step, last) = layer.query_scales.as_ref().map_or((None, 1, 0), |scales| {
            assert!(scales.step > 0 && scales.factors.length > 0);
            (Some(&scales.factors.memory), scales.step.min(u32::MAX as usize), scales.factors.length - 1)
        });
        let heads = query_heads + if layer.stores_kv { kv_heads } else { 0 };
        let (places, positions) = (batch.section(Section::Places(layer.group)), batch.section(Section::Positions));
        let arguments: [&[&dyn Argument]; _] = [
            &[&ByValue(self.pool_layer()), &heads, &places, &positions],
            &[&qkv.memory, &qkv.stride, &angles.memory, &angles.stride],
            &[&query.0, &query.1, &key.0, &key.1, &value.0, &value.1, &scales, &step, &last],
        ];
        let grid = Grid::new([qkv.count, heads.div_ceil(ROTATING_WARPS), 1], 32 * ROTATING_WARPS);
        // SAFETY: the rows and widths were checked, and the kernel checks page ids.
        unsafe { stream.launch(&self.group.kernels.rotate_and_store, grid, &arguments.concat()) }
    }

    pub fn attend(&self, out: &mut Rows) -> Result<()> {
        let Self { stream, batch, group, layer, qkv, .. } = self;
        let (shape, extent) = (group.layout.shape, batch.extent.groups[layer.group]);
        out.prepare(qkv.count, shape.query_width());
        assert!(layer.sinks.as_ref().is_none_or(|sinks| sinks.length == shape.query_heads));
        let address = |memory: &Memory| stream.address(memory.start(), 0);
        let arguments = AttentionArguments {
            pool: self.pool_layer(),
            works: stream.address(batch.section(Section::Works(layer.group)), 0),
            shared_rows: stream.address(batch.section(Section::SharedRows(layer.group)), 0),
            tables: stream.address(batch.section(Section::Tables), 0),
            qkv: address(&qkv.memory),
            sinks: layer.sinks.as_ref().map_or(0, |sinks| address(&sinks.memory)),
            out: address(&out.memory),
            partials: address(&batch.partials),
            stride: qkv.stride as u32,
            out_stride: out.stride as u32,
            behind: layer.mask.behind.min(group.schedule.reach.behind),
            ahead: layer.mask.ahead,
            early_tiles: group.schedule.reach.early_tiles,
            stages: 0,
            scale: self.scale(),
        };
        // SAFETY: the batch's works and merges lie within its rows, its tables and the partial results, and the kernels
        // check page ids.
        unsafe {
            for (blocks, first_work, works) in extent.launches() {
                let Attend { kernel, block } = group.kernels.attend(blocks);
                let (threads, shared_bytes) = (block.threads, block.shared_bytes());
                let grid = Grid { blocks: [shape.kv_heads * block.shares, works, 1], threads, shared_bytes };
                let works = arguments.works + (first_work * size_of::<Work>()) as u64;
                let arguments = AttentionArguments { works, stages: block.stages as u32, ..arguments };
                stream.launch(kernel, grid, &[&ByValue(arguments)])?;
            }
            let Some(merge) = &group.kernels.merge else { return Ok(()) };
            let grid = Grid::new([extent.merges, shape.kv_heads, 1], 32);
            stream.launch(merge, grid, &[&ByValue(arguments), &batch.section(Section::Merges(layer.group))])
        }
    }

    /// Appends the weights of each KV head to each probe's list.
    pub fn weigh_keys(&self, out: &mut Vec<Vec<u64>>) -> Result<()> {
        assert_eq!(self.group.probes.len(), self.batch.probe_count, "a group with a window cannot be probed");
        out.resize(self.group.probes.len(), Vec::new());
        self.group.probes.iter().zip(out).try_for_each(|(&probe, out)| self.weigh_keys_for(probe, out))
    }

    fn weigh_keys_for(&self, probe: DeviceProbe, out: &mut Vec<u64>) -> Result<()> {
        let Self { stream, batch, qkv, .. } = self;
        let kv_heads = self.pool.layout.shape.kv_heads;
        let mut words = vec![0u64; kv_heads * probe.scored_slots()];
        let memory = stream.zeroed(size_of_val(&words[..]), "the weights of keys")?;
        let grid = Grid::new([probe.lines().div_ceil(ROTATING_WARPS * WARP_LINES), kv_heads, 1], 32 * ROTATING_WARPS);
        let (pool, tables) = (ByValue(self.pool_layer()), batch.section(Section::Tables));
        let arguments: [&dyn Argument; _] =
            [&pool, &ByValue(probe), &tables, &qkv.memory, &qkv.stride, &self.scale(), &memory];
        // SAFETY: the probe's rows lie in a span whose table covers them, and `memory` has a word for each result.
        unsafe { stream.launch(&self.group.kernels.weigh_keys, grid, &arguments) }?;
        stream.download(memory.start(), bytemuck::cast_slice_mut(&mut words))?;
        out.extend(words);
        Ok(())
    }
}
