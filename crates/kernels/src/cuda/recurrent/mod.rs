//! Recurrent layers. `docs/gpu.md` has their design, and recurrent_chunk.cu their formula.

mod arguments;
mod heads;
mod record;

pub use heads::RecurrentScratch;
pub use record::RecordLayout;

use self::arguments::RecurrentArguments;
use self::heads::Heads;
use super::batch::LoadedBatch;
use super::buffers::Rows;
use super::compile::{Target, Unit};
use super::defines::STATE_CHUNK;
use super::extent::Section;
use super::memory::Memory;
use super::module::{Kernel, Module};
use super::slab_pool::SlabPool;
use super::stream::{ByValue, Grid, Stream};
use crate::state::{InputColumns, Recurrence, RecurrentShape, StateLayout};
use crate::{PageIo, RecurrentInputs, RecurrentWeights, Result};

/// Of a block of a layer without matrices, each for a channel.
const CONV_THREADS: usize = 128;

pub struct RecurrentLayer {
    layout: StateLayout,
    layer: usize,
    /// A row of all channels for each tap, and then one of biases.
    conv: Memory,
    kernels: Kernels,
}

enum Kernels {
    Heads(Box<Heads>),
    Convolution(Kernel),
}

impl RecurrentLayer {
    pub(super) fn new(stream: &Stream, target: Target, weights: RecurrentWeights) -> Result<Self> {
        let RecurrentWeights { shape, layer, heads, .. } = weights;
        let RecurrentShape { kind, key_dim, taps, .. } = shape;
        shape.check()?;
        assert_eq!(heads.is_some(), shape.matrix_values() > 0, "only a layer with matrices has weights for its heads");
        let module = Module::load(stream.card, Unit::Recurrent { kind, key_dim, taps }, target)?;
        let kernels = match heads {
            Some(heads) => {
                let layout = RecordLayout { shape, format: target.format };
                Kernels::Heads(Box::new(Heads::new(stream, module, layout, heads)?))
            }
            None => Kernels::Convolution(module.kernel("convolve_rows")?),
        };
        let conv = stream.uploaded(bytemuck::cast_slice(&conv_by_tap(weights)), "weights")?;
        Ok(Self { layout: StateLayout::new(shape, target.format, STATE_CHUNK), layer, conv, kernels })
    }

    pub(super) fn run(
        &self,
        stream: &Stream,
        batch: &LoadedBatch,
        inputs: RecurrentInputs<Rows>,
        pool: &SlabPool,
        scratch: &RecurrentScratch,
        out: &mut Rows,
    ) -> Result<()> {
        let (shape, extent) = (self.layout.shape, &batch.extent);
        out.prepare(extent.rows, shape.value_width());
        if extent.rows == 0 {
            return Ok(());
        }
        assert!(extent.states.spans > 0 && self.layer < batch.states.layers(), "each span has a state for the layer");
        assert!(self.layout.page_bytes() <= pool.page_bytes(), "the layer's state fits a page");
        let whole = |rows: &Rows| stream.address(rows.row(0), extent.rows * rows.row_bytes);
        let per_head_columns = shape.columns().per_head();
        let (per_head, per_head_stride) = match inputs.per_head {
            Some(apart) => {
                assert_eq!((inputs.rows.width, apart.width), (per_head_columns.start, per_head_columns.len()));
                (whole(apart), apart.stride)
            }
            None => {
                assert_eq!(inputs.rows.width, shape.input_width());
                (whole(inputs.rows) + (size_of::<f32>() * per_head_columns.start) as u64, inputs.rows.stride)
            }
        };
        let [spans, chunks, targets] = batch.states.places(extent.states).map(|place| stream.address(place, 0));
        let arguments = RecurrentArguments {
            slabs: pool.address(stream),
            slab_bytes: pool.slabs.bytes as u64,
            page_bytes: pool.page_bytes() as u64,
            pages_per_slab: pool.pages_per_slab() as u32,
            page_count: pool.page_count() as u32,
            spans,
            chunks,
            targets,
            span_count: extent.states.spans as u32,
            target_words: 1 + batch.states.layers() as u32,
            positions: stream.address(batch.section(Section::Positions), 0),
            rows: whole(inputs.rows),
            stride: inputs.rows.stride as u32,
            per_head,
            per_head_stride: per_head_stride as u32,
            conv: stream.address(self.conv.start(), 0),
            out: whole(out),
            out_stride: out.stride as u32,
            ..self.shape_arguments()
        };
        // SAFETY: the rows were checked above, and the kernels check pages and positions.
        unsafe {
            match &self.kernels {
                Kernels::Heads(heads) => heads.run(stream, extent, scratch, arguments),
                Kernels::Convolution(kernel) => {
                    let blocks = [shape.conv_channels().div_ceil(CONV_THREADS), extent.states.chunks, 1];
                    stream.launch(kernel, Grid::new(blocks, CONV_THREADS), &[&ByValue(arguments)])
                }
            }
        }
    }

    /// Those that no step changes.
    fn shape_arguments(&self) -> RecurrentArguments {
        let (layout, shape) = (self.layout, self.layout.shape);
        let InputColumns { q, k, v, z, .. } = shape.columns();
        let conv_column = q.start.min(k.start).min(v.start);
        let [q_channel, k_channel, v_channel] = [q, k, v].map(|part| (part.start - conv_column) as u32);
        RecurrentArguments {
            layer: self.layer as u32,
            conv_column: conv_column as u32,
            gate_column: z.start as u32,
            q_channel,
            k_channel,
            v_channel,
            channels: shape.conv_channels() as u32,
            logged_width: shape.logged_width() as u32,
            matrices_start: layout.matrices().start as u32,
            log_start: layout.logged_row(0).start as u32,
            log_stride: layout.log_stride() as u32,
            key_heads: shape.key_heads as u32,
            value_heads: shape.value_heads as u32,
            value_dim: shape.value_dim as u32,
            ..RecurrentArguments::default()
        }
    }
}

fn conv_by_tap(RecurrentWeights { shape, conv, conv_bias, .. }: RecurrentWeights) -> Vec<f32> {
    if shape.kind == Recurrence::TokenShift {
        return Vec::new();
    }
    assert_eq!(conv.len(), shape.conv_channels() * shape.taps);
    let taps = (0..shape.taps).flat_map(|tap| conv[tap..].iter().step_by(shape.taps).copied());
    let biases = (0..shape.conv_channels()).map(|channel| conv_bias.map_or(0.0, |biases| biases[channel]));
    taps.chain(biases).collect()
}
