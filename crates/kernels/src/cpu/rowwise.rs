//! The operations that treat each row by itself.

use super::buffers::{Floats, Operand};
use super::kernel::Kernel;
use super::matmul::write_gated;
use super::matrix::Matrix;
use super::tasks::{TASK_VALUES, rows_per_task};
use super::thread_pool::ThreadPool;
use crate::{Branch, DeviceOps, Gating};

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
    pool.run_rows(x.rows, rows_per_task(x.width), |row, scratch| {
        let [copy] = scratch.split([x.width]);
        copy.copy_from_slice(x.row(row));
        norm(copy);
        // SAFETY: each row is visited once.
        kernel.write_inputs(copy, 0, unsafe { out.claim(row) });
    });
}

/// Calls `change` on each row.
pub fn in_place(pool: &mut ThreadPool, x: &mut Floats, change: impl Fn(&mut [f32]) + Sync) {
    // SAFETY: each row is visited once.
    pool.run_rows(x.rows, rows_per_task(x.width), |row, _| change(unsafe { x.claim(row, 0..x.width) }));
}

/// Calls `change` on each part of each row. A row of logits is worth several threads.
pub fn in_place_by_parts(pool: &mut ThreadPool, x: &mut Floats, change: impl Fn(&mut [f32]) + Sync) {
    let parts = x.width.div_ceil(TASK_VALUES);
    pool.run_rows(x.rows * parts, rows_per_task(x.width), |index, _| {
        let first = index % parts * TASK_VALUES;
        // SAFETY: each part is visited once.
        change(unsafe { x.claim(index / parts, first..x.width.min(first + TASK_VALUES)) });
    });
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
    pool.run_rows(x.rows, rows_per_task(x.width), |row, scratch| {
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
    pool.run_rows(gates.rows, rows_per_task(2 * gates.width), |row, scratch| {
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
    pool.run_rows(x.rows, rows_per_task(x.width), |row, scratch| {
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

pub fn gather(pool: &mut ThreadPool, rows: &[usize], x: &Floats, out: &mut Floats) {
    out.reset(rows.len(), x.width);
    pool.run_rows(rows.len(), rows_per_task(x.width), |to, _| {
        // SAFETY: each row is visited once.
        unsafe { out.claim(to, 0..x.width) }.copy_from_slice(x.row(rows[to]));
    });
}

pub fn gather_operand(pool: &mut ThreadPool, rows: &[usize], x: &Operand, out: &mut Operand) {
    out.reset(rows.len(), x.width);
    // SAFETY: each row is visited once.
    pool.run_rows(rows.len(), rows_per_task(x.width), |to, _| unsafe { out.copy_row(to, x, rows[to]) });
}
