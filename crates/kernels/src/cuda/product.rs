//! The three products of a model, sent to the kernel that suits their format and row count.

use super::buffers::{Rows, padded_width};
use super::gate::GatedProduct;
use super::gating::{ApplyGate, GatesAndUps, KernelGating};
use super::matrix::Matrix;
use super::memory::Memory;
use super::module::{Kernel, Module};
use super::multiplier::Multiplier;
use super::operands::{Operands, Size};
use super::plans::Plans;
use super::stream::{Grid, Stream};
use super::streamed::Epilogue;
use crate::{Format, Result};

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
}

impl Products {
    pub fn new(stream: &Stream, module: Module, format: Format) -> Result<Self> {
        let multiplier = Multiplier::new(module, format)?;
        let (add_bias, apply_gate) = (module.kernel("add_bias")?, ApplyGate::new(module)?);
        let gated_product = (module.hopper && format != Format::F32).then(|| GatedProduct::new(module)).transpose()?;
        let library = Plans::new(stream, module, format)?;
        Ok(Self { multiplier, library, add_bias, apply_gate, gated_product, gate_products: None })
    }

    pub fn gated_matrix(&mut self, stream: &Stream, matrix: Matrix) -> Result<GatedMatrix> {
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
        if let Some(quantized) = &matrix.quantized
            && quantized.multiply_or_expand(stream, x, out, epilogue)?
        {
            return Ok(());
        }
        let size = Size { rows: x.count, inner: x.stride, outputs: out.stride };
        let on = Operands { x: x.row(0), weights: &matrix.memory, out: out.row(0) };
        // SAFETY: the sizes were checked above.
        unsafe { self.multiply(stream, size, on, bias, add) }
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
        if let Some(quantized) = &matrix.quantized
            && quantized.multiply_or_expand(stream, x, out, epilogue)?
        {
            return Ok(());
        }
        if let Some(fused) = self.gated_product.as_ref().filter(|_| x.count > MANY_ROWS) {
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
        let Size { rows, outputs, .. } = size;
        if rows == 0 {
            return Ok(());
        }
        let is_large =
            if matches!(self.multiplier, Multiplier::Plain(_)) { size.fills(stream.card) } else { rows > FEW_ROWS };
        let done = is_large && self.library.run(stream, &self.multiplier, size, on, add)?;
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            match &self.multiplier {
                _ if done => {}
                Multiplier::TensorCores(own) => return own.run(stream, size, on, Epilogue::plain(add, bias)),
                plain => plain.run(stream, size, on, add)?,
            }
            bias.map_or(Ok(()), |bias| {
                stream.launch(&self.add_bias, Grid::over(rows, outputs), &[bias, &outputs, &on.out])
            })
        }
    }
}
