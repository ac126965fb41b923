//! The three products of a model, sent to the kernel that suits their format and row count.

use std::collections::BTreeSet;

use super::buffers::{Rows, padded_rows, padded_width};
use super::gate::GatedProduct;
use super::gating::{ApplyGate, GatesAndUps, KernelGating};
use super::matrix::Matrix;
use super::memory::Memory;
use super::module::{Kernel, Module};
use super::multiplier::Multiplier;
use super::operands::{Operands, Part, Size};
use super::plans::Plans;
use super::quant::{self, TurnCounters};
use super::stream::{Grid, Stream};
use super::streamed::Epilogue;
use crate::{Format, Limits, Result};

/// Up to here the engine's own kernel is the faster one.
const FEW_ROWS: usize = 32;
/// Beyond this, Hopper's gated product has work for both blocks of each pair.
const MANY_ROWS: usize = 128;
/// How many rows' gates and ups are held in f32 at once, when they are not combined as they are made.
const GATED_ROWS: usize = 4096;

/// The gates, and below them the ups.
pub struct GatedMatrix {
    matrix: Matrix,
    /// Scratch for the products of [`GATED_ROWS`] rows, shared by all layers.
    products: Memory,
}

pub struct Products {
    multiplier: Multiplier,
    library: Plans,
    add_bias: Kernel,
    apply_gate: ApplyGate,
    gated_product: Option<GatedProduct>,
    gate_products: Option<Memory>,
    counters: TurnCounters,
    expected: BTreeSet<LibraryUse>,
}

/// The products of one shape that go to the library.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LibraryUse {
    inner: usize,
    /// See [`Part::halves`].
    first_columns: usize,
    outputs: usize,
    /// The least and the most.
    rows: [usize; 2],
    /// Whether it multiplies only the rows whose logits are wanted.
    is_head: bool,
}

impl Products {
    pub fn new(stream: &Stream, module: Module, format: Format) -> Result<Self> {
        let multiplier = Multiplier::new(module, format)?;
        let (add_bias, apply_gate) = (module.kernel("add_bias")?, ApplyGate::new(module)?);
        let gated_product = (module.hopper && format != Format::F32).then(|| GatedProduct::new(module)).transpose()?;
        let library = Plans::new(stream, module, format)?;
        Ok(Self {
            multiplier,
            library,
            add_bias,
            apply_gate,
            gated_product,
            gate_products: None,
            counters: TurnCounters::new(stream)?,
            expected: BTreeSet::new(),
        })
    }

    /// Notes a matrix for [`warm_up`](Self::warm_up).
    pub fn expect(&mut self, matrix: &Matrix, is_gated: bool) {
        let is_head = !is_gated && matrix.outputs > quant::MAX_EXPANDED_OUTPUTS;
        let least_rows = 1 + if matrix.quantized.is_some() { quant::FEW_ROWS } else { FEW_ROWS };
        let most_rows = if is_gated { self.most_unfused_rows().min(GATED_ROWS) } else { usize::MAX };
        let (inner, outputs) = (padded_width(matrix.inputs), padded_width(matrix.outputs) << u8::from(is_gated));
        let first_columns = matrix.quantized.as_ref().map_or(inner, |quantized| quantized.first_columns);
        self.expected.insert(LibraryUse { inner, first_columns, outputs, rows: [least_rows, most_rows], is_head });
    }

    /// Beyond this, a gated product has a kernel of its own.
    fn most_unfused_rows(&self) -> usize {
        if self.gated_product.is_some() { MANY_ROWS } else { usize::MAX }
    }

    /// Chooses the library's kernels for every row count, so that no request waits for that.
    pub fn warm_up(&mut self, stream: &Stream, limits: Limits) -> Result<()> {
        for LibraryUse { inner, first_columns, outputs, rows: [least, most], is_head } in
            std::mem::take(&mut self.expected)
        {
            let most = most.min(if is_head { limits.outputs } else { limits.rows });
            for rows in BTreeSet::from_iter((least..=most).map(padded_rows)) {
                self.has_library_kernels(stream, Part::halves(Size { rows, inner, outputs }, first_columns))?;
            }
        }
        Ok(())
    }

    pub fn gated_matrix(&mut self, stream: &Stream, matrix: Matrix) -> Result<GatedMatrix> {
        self.expect(&matrix, true);
        let bytes = GATED_ROWS * 2 * padded_width(matrix.outputs) * 4;
        let products = match self.gate_products.take() {
            Some(memory) if memory.bytes() >= bytes => memory,
            // Zeroed for `initcheck`, which does not see all of the library's stores.
            _ => stream.zeroed(bytes, "activations")?,
        };
        self.gate_products = Some(products.clone());
        Ok(GatedMatrix { matrix, products })
    }

    /// `out = x Wᵀ + bias`, or `+=` if it is to `add`.
    pub fn project(&mut self, stream: &Stream, x: &Rows, matrix: &Matrix, out: &mut Rows, add: bool) -> Result<()> {
        assert_eq!(x.width, matrix.inputs);
        out.prepare(x.count, matrix.outputs);
        let bias = matrix.bias.as_ref().map(|bias| &bias.memory);
        let epilogue = if add { Epilogue::Add { bias } } else { Epilogue::Store { bias } };
        let size = Size { rows: x.count, inner: x.stride, outputs: out.stride };
        let on = Operands { x: x.row(0), weights: &matrix.memory, out: out.row(0) };
        let Some(quantized) = &matrix.quantized else {
            // SAFETY: the sizes were checked above.
            return unsafe { self.multiply(stream, size, on, bias, add) };
        };
        let parts = Part::halves(size, quantized.first_columns);
        if !quantized.expands_for(x.count) || !self.has_library_kernels(stream, parts.clone())? {
            return quantized.multiply(stream, &self.counters, x, out, epilogue);
        }
        quantized.expand(stream)?;
        for part in parts {
            self.library.run(stream, &self.multiplier, part, on, add || part.columns[0] > 0)?;
        }
        // SAFETY: the sizes were checked above.
        unsafe { self.add_bias(stream, size, on, bias) }
    }

    fn has_library_kernels(&mut self, stream: &Stream, mut parts: impl Iterator<Item = Part>) -> Result<bool> {
        parts.try_fold(true, |all, part| Ok(all & self.library.prepare(stream, &self.multiplier, part)?))
    }

    /// # Safety
    /// As for [`multiply`](Self::multiply).
    unsafe fn add_bias(&self, stream: &Stream, size: Size, on: Operands, bias: Option<&Memory>) -> Result<()> {
        let Some(bias) = bias else { return Ok(()) };
        // SAFETY: the caller vouches for the buffers.
        unsafe { stream.launch(&self.add_bias, Grid::over(size.rows, size.outputs), &[bias, &size.outputs, &on.out]) }
    }

    pub fn project_gated(
        &mut self,
        stream: &Stream,
        x: &Rows,
        gated: &GatedMatrix,
        gating: KernelGating,
        out: &mut Rows,
    ) -> Result<()> {
        let GatedMatrix { matrix, products } = gated;
        assert_eq!(x.width, matrix.inputs);
        out.prepare(x.count, matrix.outputs);
        let epilogue = Epilogue::Gate { width: out.width, gating };
        match &matrix.quantized {
            Some(quantized) if quantized.expands_for(x.count) => quantized.expand(stream)?,
            Some(quantized) => return quantized.multiply(stream, &self.counters, x, out, epilogue),
            None => {}
        }
        if let Some(fused) = self.gated_product.as_ref().filter(|_| x.count > self.most_unfused_rows()) {
            return fused.run(stream, x, matrix, gating, out);
        }
        for first in (0..x.count).step_by(GATED_ROWS) {
            let size = Size { rows: GATED_ROWS.min(x.count - first), inner: x.stride, outputs: 2 * out.stride };
            let on = Operands { x: x.row(first), weights: &matrix.memory, out: out.row(first) };
            // SAFETY: the sizes were checked above, and `products` was made for this matrix.
            unsafe {
                match &self.multiplier {
                    Multiplier::TensorCores(own) if size.rows <= FEW_ROWS => {
                        own.run(stream, size, on, epilogue)?;
                    }
                    _ => {
                        self.multiply(stream, size, Operands { out: products.start(), ..on }, None, false)?;
                        let (gates, ups) = (products.start(), products.at(4 * out.stride));
                        let from = GatesAndUps { gates, ups, stride: 2 * out.stride };
                        self.apply_gate.run(stream, from, gating, out, first..first + size.rows)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// The operands have this size, whose `inner` and `outputs` are padded, and a bias has a value for each output.
    pub unsafe fn multiply(
        &mut self,
        stream: &Stream,
        size: Size,
        on: Operands,
        bias: Option<&Memory>,
        add: bool,
    ) -> Result<()> {
        let rows = size.rows;
        if rows == 0 {
            return Ok(());
        }
        let is_large =
            if matches!(self.multiplier, Multiplier::Plain(_)) { size.fills(stream.card) } else { rows > FEW_ROWS };
        let done = is_large && self.library.run(stream, &self.multiplier, Part::whole(size), on, add)?;
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            match &self.multiplier {
                _ if done => {}
                Multiplier::TensorCores(own) => return own.run(stream, size, on, Epilogue::plain(add, bias)),
                plain => plain.run(stream, size, on, add)?,
            }
            self.add_bias(stream, size, on, bias)
        }
    }
}
