//! Linear layers: what becomes of a product's sums.

use super::buffers::{Floats, Operand, OperandRow};
use super::kernel::Kernel;
use super::matrix::{GatedMatrix, Matrix};
use super::thread_pool::ThreadPool;
use crate::Gating;

/// `out = x Wᵀ + bias`, or `out += …` if `add` is set.
pub fn project(kernel: &dyn Kernel, pool: &mut ThreadPool, x: &Operand, weights: &Matrix, out: &mut Floats, add: bool) {
    assert!(!add || out.rows == x.rows, "the buffers differ in their rows");
    out.reset(x.rows, weights.outputs);
    let out = &*out;
    weights.panels.multiply(kernel, pool, x, &|row, first, sums| {
        let columns = first..weights.outputs.min(first + sums.len());
        let sums = &mut sums[..columns.len()];
        if let Some(bias) = &weights.bias {
            add_to(sums, &bias[columns.clone()]);
        }
        // SAFETY: each row and column of the product is finished once.
        let out = unsafe { out.claim(row, columns) };
        if add { kernel.add_scaled(out, 1.0, sums) } else { out.copy_from_slice(sums) }
    });
}

pub fn project_gated(
    kernel: &dyn Kernel,
    pool: &mut ThreadPool,
    x: &Operand,
    weights: &GatedMatrix,
    gating: Gating,
    out: &mut Operand,
) {
    out.reset(x.rows, weights.outputs);
    let out = &*out;
    weights.panels.multiply(kernel, pool, x, &|row, first, sums| {
        // SAFETY: each row and column of the product is finished once.
        write_gated(kernel, gating, first, sums, unsafe { out.claim(row) });
    });
}

/// Gates the `sums` of a [`GatedMatrix`]'s panels, from the output `first` on.
pub fn write_gated(kernel: &dyn Kernel, gating: Gating, first: usize, sums: &mut [f32], out: OperandRow) {
    kernel.gate(gating, sums);
    let (column, count) = (first / 2, sums.len() / 2);
    kernel.write_inputs(&sums[..count.min(out.width() - column)], column, out);
}

pub fn add_to(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}
