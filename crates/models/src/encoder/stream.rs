//! The rows that pass from one of an encoder's layers to the next.

use rekindle_kernels::{AttentionShape, Backend, Result};

/// The residual stream of some rows, and what attention found for them.
pub(super) struct Stream<B: Backend> {
    pub residual: B::Floats,
    pub attended: B::Operand,
}

impl<B: Backend> Stream<B> {
    pub fn new(backend: &mut B, rows: usize, hidden_size: usize, attention: AttentionShape) -> Result<Self> {
        let residual = backend.floats(rows, hidden_size)?;
        Ok(Self { residual, attended: backend.operand(rows, attention.query_width())? })
    }

    /// Takes the batch's output rows from `all_rows`.
    pub fn gather(&mut self, backend: &mut B, batch: &B::Batch, all_rows: &Self) -> Result<()> {
        backend.gather(batch, &all_rows.residual, &mut self.residual)?;
        backend.gather_operand(batch, &all_rows.attended, &mut self.attended)
    }
}
