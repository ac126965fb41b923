//! A tensor as a file's header describes it.

use std::ops::Range;

use rekindle_kernels::Encoding;

#[derive(Debug, Clone)]
pub(crate) struct Entry {
    pub(super) shard: usize,
    /// That in which its rows are read, or the name of a format that cannot be read.
    pub(super) encoding: Result<Encoding, String>,
    /// In values, however they are packed.
    pub(super) shape: Vec<usize>,
    pub(super) bytes: Range<usize>,
    pub(super) scales: Option<Scales>,
}

/// Quantized safetensors checkpoints keep a tensor's scales in a tensor of their own.
#[derive(Debug, Clone)]
pub(super) enum Scales {
    /// A power of two for every 32 values of a row.
    Mxfp4(Box<Entry>),
    /// A factor for each block of so many rows and columns.
    Fp8 { factors: Box<Entry>, block: [usize; 2] },
}

impl Entry {
    pub fn new(encoding: Result<Encoding, String>, shape: Vec<usize>, bytes: Range<usize>) -> Self {
        Self { shard: 0, encoding, shape, bytes, scales: None }
    }

    /// Whether it is in this format of safetensors, which is none that a back end reads.
    pub(super) fn has_raw_format(&self, format: &str) -> bool {
        self.encoding.as_ref().is_err_and(|own| own == format)
    }
}
