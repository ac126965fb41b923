//! The operations that treat each row by itself.

use super::buffers::{Floats, Operand};
use super::kernel::Kernel;
use super::matmul::write_gated;
use super::matrix::Matrix;
use super::thread_pool::ThreadPool;
use crate::{Branch, DeviceOps, Gating};

/// The rows in a task of a norm. Fewer are not worth another thread.
const NORM_GRAIN: usize = 12;
/// The most values in a task that changes rows in place, unless one row has more.
const TASK_VALUES: usize = 1 << 16;

pub fn embed(pool: &mut ThreadPool, tokens: &[u32], table: &Matrix, scale: f32, out: &mut Floats) {
    out.reset(tokens.len(), table.inputs);
    pool.run(tokens.len(), |row, _| {
        // SAFETY: each task has one row.
        let out = unsafe { out.claim(row, 0..out.width) };
        table.look_up(tokens[row] as usize, out);
        out.iter_mut().for_each(|value| *value *= scale);
    });
}

/// Writes to `out` what `norm` makes of a copy of each row.
pub fn normalize(
    kernel: &dyn Kernel,
    pool: &mut ThreadPool,
    x: &Floats,
    out: &mut Operand,
    norm: impl Fn(&mut [f32]) + Sync,
) {
    out.reset(x.rows, x.width);
    pool.run_rows(x.rows, NORM_GRAIN, |row, scratch| {
        let [copy] = scratch.split([x.width]);
        copy.copy_from_slice(x.row(row));
        norm(copy);
        // SAFETY: each row is visited once.
        kernel.write_inputs(copy, 0, unsafe { out.claim(row) });
    });
}

/// Calls `change` on each row.
pub fn in_place(pool: &mut ThreadPool, x: &mut Floats, change: impl Fn(&mut [f32]) + Sync) {
    // A row of logits is worth a thread by itself.
    let grain = (TASK_VALUES / x.width.max(1)).clamp(1, NORM_GRAIN);
    // SAFETY: each row is visited once.
    pool.run_rows(x.rows, grain, |row, _| change(unsafe { x.claim(row, 0..x.width) }));
}

pub fn add_branch<B: DeviceOps<Vector = Vec<f32>>>(
    kernel: &dyn Kernel,
    pool: &mut ThreadPool,
    x: &Floats,
    branch: &Branch<B>,
    stream: &mut Floats,
) {
    assert!(x.rows <= stream.rows && x.width == stream.width, "the buffers differ in shape");
    let &Branch { ref norm, weight, scale } = branch;
    let norm = norm.as_ref().map(|norm| (&norm.gain, norm.epsilon));
    pool.run_rows(x.rows, NORM_GRAIN, |row, scratch| {
        let (mut terms, [copy]) = (x.row(row), scratch.split([x.width]));
        if let Some((gain, epsilon)) = norm {
            copy.copy_from_slice(terms);
            kernel.rms_norm(copy, gain, epsilon);
            terms = copy;
        }
        // SAFETY: each row is visited once.
        let sums = unsafe { stream.claim(row, 0..x.width) };
        sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum = (*sum + weight * term) * scale);
    });
}

pub fn gate(kernel: &dyn Kernel, pool: &mut ThreadPool, [gates, ups]: [&Floats; 2], gating: Gating, out: &mut Operand) {
    assert!([gates.rows, gates.width] == [ups.rows, ups.width], "the buffers differ in shape");
    out.reset(gates.rows, gates.width);
    let lanes = kernel.layout().lanes;
    pool.run_rows(gates.rows, NORM_GRAIN, |row, scratch| {
        let [panels] = scratch.split([2 * gates.width.next_multiple_of(lanes)]);
        let vectors = gates.row(row).chunks(lanes).zip(ups.row(row).chunks(lanes));
        for (panel, (gates, ups)) in panels.chunks_exact_mut(2 * lanes).zip(vectors) {
            panel[..gates.len()].copy_from_slice(gates);
            panel[lanes..][..ups.len()].copy_from_slice(ups);
        }
        // SAFETY: each row is visited once.
        write_gated(kernel, gating, 0, panels, unsafe { out.claim(row) });
    });
}

pub fn scale_by_sigmoid(kernel: &dyn Kernel, pool: &mut ThreadPool, gates: &Floats, x: &mut Operand) {
    assert!(gates.rows == x.rows && [1, x.width].contains(&gates.width), "the gates have another shape");
    pool.run_rows(x.rows, NORM_GRAIN, |row, scratch| {
        let [factors, values] = scratch.split([gates.width, x.padded_width()]);
        factors.copy_from_slice(gates.row(row));
        kernel.sigmoid(factors);
        x.read_row(row, values);
        match *factors {
            [factor] => values.iter_mut().for_each(|value| *value *= factor),
            _ => values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= *factor),
        }
        // SAFETY: each row is visited once.
        kernel.write_inputs(&values[..x.width], 0, unsafe { x.claim(row) });
    });
}

pub fn gather(rows: &[usize], x: &Floats, out: &mut Floats) {
    out.reset(rows.len(), x.width);
    for (to, &from) in rows.iter().enumerate() {
        out.row_mut(to).copy_from_slice(x.row(from));
    }
}

pub fn gather_operand(rows: &[usize], x: &Operand, out: &mut Operand) {
    out.reset(rows.len(), x.width);
    for (to, &from) in rows.iter().enumerate() {
        // SAFETY: `out` is borrowed exclusively.
        unsafe { out.copy_row(to, x, from) };
    }
}
