//! The operations that treat each row by itself.

use super::buffers::{Floats, Operand};
use super::kernel::Kernel;
use super::matrix::Matrix;
use super::pool::Pool;

/// The rows in a task of a norm. Fewer are not worth another thread.
pub const NORM_GRAIN: usize = 12;

pub fn embed(pool: &mut Pool, tokens: &[u32], table: &Matrix, out: &mut Floats) {
    out.reset(tokens.len(), table.panels.inputs);
    pool.run(tokens.len(), |row, _| {
        // SAFETY: each task has one row.
        table.look_up(tokens[row] as usize, unsafe { out.claim(row, 0..out.width) });
    });
}

/// Writes to `out` what `norm` makes of a copy of each row.
pub fn normalize(
    kernel: &dyn Kernel,
    pool: &mut Pool,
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

pub fn gather(rows: &[usize], x: &Floats, out: &mut Floats) {
    out.reset(rows.len(), x.width);
    for (to, &from) in rows.iter().enumerate() {
        out.row_mut(to).copy_from_slice(x.row(from));
    }
}

pub fn gather_operand(rows: &[usize], x: &Operand, out: &mut Operand) {
    out.reset(rows.len(), x.width);
    for (to, &from) in rows.iter().enumerate() {
        out.copy_row(to, x, from);
    }
}
