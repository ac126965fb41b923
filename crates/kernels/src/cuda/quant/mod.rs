//! Matrices that stay quantized on the card. See quantized.cu.
//!
//! Few rows are multiplied as the weights are read. For many, the matrix is first expanded into a buffer that all matrices
//! share, and then multiplied like any other. Both give the same bits.

pub mod form;
pub mod pack;
mod product;

use form::CHUNK_COLUMNS;
use pack::{Packed, pack};
use product::{StreamedProduct, Weights};

use super::buffers::{Rows, padded_width};
use super::compile::{Target, Unit};
use super::defines::EXPANDING_WARPS;
use super::memory::{Memory, Place};
use super::module::{Kernel, Module};
use super::stream::{ByValue, Grid, Stream};
use super::streamed::Epilogue;
use crate::{Error, Format, Quant, Result, Tensor};

/// Each 64 rows pass over the weights once more. Expanding takes about as long as four such passes.
const FEW_ROWS: usize = 256;
/// A matrix with more outputs is taken for a head, which is too large to expand and has few rows as a rule. The input
/// projection of a recurrent layer can have over 20,000, and small vocabularies have 32,000.
const MAX_EXPANDED_OUTPUTS: usize = 30_000;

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
        Ok(Quantized { expanded, inputs, outputs, segments, inner, ups, expands })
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
    /// Does the product for few rows, and says so. For many it only expands the weights.
    /// `out` has been prepared for the rows of `x`.
    pub fn multiply_or_expand(&self, stream: &Stream, x: &Rows, out: &Rows, epilogue: Epilogue) -> Result<bool> {
        assert!(x.stride == self.inner && (out.count, out.width) == (x.count, self.outputs));
        if self.expands && x.count > FEW_ROWS {
            return self.expand(stream).map(|()| false);
        }
        for segment in &self.segments {
            segment.product.run(stream, x, self.weights(stream, segment), out, epilogue)?;
        }
        Ok(true)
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

    fn expand(&self, stream: &Stream) -> Result<()> {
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
