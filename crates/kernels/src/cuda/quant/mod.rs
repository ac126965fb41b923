//! Matrices that stay quantized on the card. See quantized.cu.
//!
//! Few rows are multiplied as the weights are read. For many, the matrix is first expanded into a buffer that all matrices
//! share, and then multiplied like any other. Both give the same bits.

pub mod form;
pub mod pack;
mod product;
mod turns;

use form::{CHUNK_COLUMNS, SPAN_COLUMNS};
use pack::{Packed, pack};
use product::{Launch, StreamedProduct, Weights};
use turns::Turn;
pub use turns::TurnCounters;

use super::buffers::{Rows, padded_width};
use super::compile::{Target, Unit};
use super::defines::EXPANDING_WARPS;
use super::memory::{Memory, Place};
use super::module::{Kernel, Module};
use super::stream::{ByValue, Grid, Stream};
use super::streamed::Epilogue;
use crate::{Error, Format, Quant, Result, Tensor};

/// Each 64 rows pass over the weights once more. Expanding takes about as long as four such passes.
pub const FEW_ROWS: usize = 256;
/// A matrix with more outputs is taken for a head, which is too large to expand and has few rows as a rule. The input
/// projection of a recurrent layer can have over 20,000, and small vocabularies have 32,000.
pub const MAX_EXPANDED_OUTPUTS: usize = 30_000;
/// From this many inputs on, halving a matrix gains more in decoding than adding the halves costs.
const LEAST_HALVED_INPUTS: usize = 6144;

/// Outputs of a matrix that have one block type.
struct Segment {
    memory: Memory,
    tiles: usize,
    first: usize,
    outputs: usize,
    product: StreamedProduct,
    embed: Kernel,
    expand: Kernel,
    fence: Kernel,
}

/// The weights of a quantized matrix.
pub struct Quantized {
    /// Where they are expanded for a product of many rows. Other matrices use it too.
    pub expanded: Memory,
    pub inputs: usize,
    /// Of the gates, if the matrix is gated.
    pub outputs: usize,
    /// Those of the first half, or all. The second half's product is added to the first's, for any number of rows.
    pub first_columns: usize,
    segments: Vec<Segment>,
    inner: usize,
    /// The padded height of the gates, or 0 if the matrix is not gated.
    ups: usize,
    expands: bool,
}

/// Makes quantized matrices, and keeps the buffer in which they are expanded.
pub struct QuantizedLoader {
    target: Target,
    expanded: Option<Memory>,
}

impl QuantizedLoader {
    pub fn new(target: Target) -> Self {
        Self { target, expanded: None }
    }

    pub fn matrix(&mut self, stream: &Stream, parts: &[Tensor]) -> Result<Quantized> {
        let (inputs, mut outputs, mut segments) = (parts[0].columns, 0, Vec::new());
        assert!(parts.iter().all(|part| part.columns == inputs), "the parts differ in width");
        for parts in parts.chunk_by(|a, b| a.encoding == b.encoding) {
            let rows: Vec<_> =
                parts.iter().flat_map(|part| (0..part.rows).map(|row| part.slice(row..row + 1).bytes)).collect();
            let size = [rows.len().div_ceil(16), inputs];
            let packed = pack(quant_of(&parts[0]), widened_format(self.target)?, size, |row| rows.get(row).copied());
            segments.push(self.segment(stream, &packed, outputs, rows.len())?);
            outputs += rows.len();
        }
        self.assemble(stream, segments, [inputs, outputs], 0)
    }

    /// The gates, and below them the ups.
    pub fn gated_matrix(&mut self, stream: &Stream, gate: Tensor, up: Tensor) -> Result<Quantized> {
        assert!((gate.encoding, gate.rows, gate.columns) == (up.encoding, up.rows, up.columns), "gate and up differ");
        let (inputs, outputs) = (gate.columns, gate.rows);
        let packed = pack(quant_of(&gate), widened_format(self.target)?, [outputs.div_ceil(8), inputs], |row| {
            let output = row / 16 * 8 + row % 8;
            (output < outputs).then(|| [gate, up][row / 8 % 2].slice(output..output + 1).bytes)
        });
        let segments = vec![self.segment(stream, &packed, 0, outputs)?];
        self.assemble(stream, segments, [inputs, outputs], padded_width(outputs))
    }

    fn segment(&self, stream: &Stream, packed: &Packed, first: usize, outputs: usize) -> Result<Segment> {
        let module = Module::load(stream.card, Unit::Quantized(packed.form), self.target)?;
        let in_turn = |name| module.kernel(name).map(|kernel| Kernel { starts_early: false, ..kernel });
        let memory = stream.uploaded(&packed.bytes, "weights")?;
        Ok(Segment {
            memory,
            tiles: packed.tiles,
            first,
            outputs,
            product: StreamedProduct::new(module, packed.form.span_bytes())?,
            embed: module.kernel("embed")?,
            expand: in_turn("expand")?,
            fence: in_turn("fence")?,
        })
    }

    fn assemble(
        &mut self,
        stream: &Stream,
        segments: Vec<Segment>,
        [inputs, outputs]: [usize; 2],
        ups: usize,
    ) -> Result<Quantized> {
        let (inner, expands) = (padded_width(inputs), ups > 0 || outputs <= MAX_EXPANDED_OUTPUTS);
        let bytes = if expands { 2 * (padded_width(outputs) + ups) * inner } else { 0 };
        let expanded = match self.expanded.take() {
            Some(memory) if memory.bytes() >= bytes => memory,
            _ => stream.zeroed(bytes, "expanded weights")?,
        };
        self.expanded = Some(expanded.clone());
        // With two tiles or fewer for each multiprocessor, a product takes as long as one chain of steps, not as its reading.
        let is_narrow = matches!(&segments[..], [only] if only.tiles <= 2 * stream.card.processors);
        let halves = if is_narrow && ups == 0 && inner >= LEAST_HALVED_INPUTS { 2 } else { 1 };
        let first_columns = (inner / halves).next_multiple_of(SPAN_COLUMNS).min(inner);
        Ok(Quantized { expanded, inputs, outputs, first_columns, segments, inner, ups, expands })
    }
}

/// The format that quantized weights are widened to.
pub fn widened_format(target: Target) -> Result<Format> {
    if target.format == Format::F32 {
        return Err(Error::Unsupported("the GPU multiplies quantized weights in bf16 or f16, not in f32".into()));
    }
    Ok(target.format)
}

fn quant_of(tensor: &Tensor) -> Quant {
    tensor.encoding.quant().expect("floats are not stacked with quantized weights")
}

impl Quantized {
    /// Whether a product of this many rows is better made from the [expanded](Self::expand) weights.
    pub fn expands_for(&self, rows: usize) -> bool {
        self.expands && rows > FEW_ROWS
    }

    /// Multiplies any number of rows as the weights are read. `out` has been prepared for the rows of `x`.
    pub fn multiply(
        &self,
        stream: &Stream,
        counters: &TurnCounters,
        x: &Rows,
        out: &Rows,
        epilogue: Epilogue,
    ) -> Result<()> {
        assert!(x.stride == self.inner && (out.count, out.width) == (x.count, self.outputs));
        if x.count == 0 || self.outputs == 0 {
            return Ok(());
        }
        let side_by_side = self.segments[0].product.hopper;
        let blocking = |segment: &Segment| {
            let all_tiles =
                if side_by_side { self.segments.iter().map(|other| other.tiles).sum() } else { segment.tiles };
            segment.product.blocking(stream.card, x, [segment.tiles, all_tiles], self.first_columns)
        };
        let mut turn = Turn::default();
        for (index, segment) in self.segments.iter().enumerate() {
            turn = Turn { awaited: turn.passed, ..Turn::default() };
            if let Some(next) = self.segments.get(index + 1).filter(|_| side_by_side) {
                (turn.passed, turn.next_blocks) = (counters.take(stream), blocking(next).blocks() as u32);
            }
            let launch = Launch { x, weights: self.weights(stream, segment), out, epilogue, turn };
            segment.product.run(stream, &blocking(segment), launch)?;
        }
        Ok(())
    }

    /// Looks up `out.count` of the `tokens`, which are below `vocabulary`.
    pub fn embed(&self, stream: &Stream, tokens: Place, vocabulary: usize, scale: f32, out: &Rows) -> Result<()> {
        assert_eq!(out.stride, self.inner);
        let grid = Grid::over(out.count, 4 * self.inner.div_ceil(CHUNK_COLUMNS));
        // SAFETY: the rows fit, and the kernel checks the tokens.
        self.segments.iter().try_for_each(|segment| unsafe {
            stream.launch(
                &segment.embed,
                grid,
                &[&self.weights(stream, segment), &tokens, &vocabulary, &scale, &out.memory],
            )
        })
    }

    pub fn expand(&self, stream: &Stream) -> Result<()> {
        for segment in &self.segments {
            let grid = Grid::new(
                [self.inner.div_ceil(CHUNK_COLUMNS * EXPANDING_WARPS), segment.tiles, 1],
                32 * EXPANDING_WARPS,
            );
            // SAFETY: the buffer was made for this matrix or a larger one.
            unsafe { stream.launch(&segment.expand, grid, &[&self.weights(stream, segment), &self.expanded]) }?;
        }
        // SAFETY: the kernel does nothing.
        unsafe { stream.launch(&self.segments[0].fence, Grid::new([1; 3], 32), &[]) }
    }

    fn weights(&self, stream: &Stream, segment: &Segment) -> ByValue<Weights> {
        let [first, outputs, inner, ups, tile_count] =
            [segment.first, segment.outputs, self.inner, self.ups, segment.tiles].map(|size| size as u32);
        ByValue(Weights { tiles: stream.address(segment.memory.start(), 0), first, outputs, inner, ups, tile_count })
    }
}
