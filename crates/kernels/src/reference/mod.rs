//! Every operation written as plainly as possible, with sums in f64. It is the oracle for the fast back ends.

mod attention;
mod backend;
mod checks;
mod encoder;
mod experts;
mod math;
mod recurrent;
mod sample;
mod select;

pub use checks::{selector_edge_cases, upload};
pub use sample::sample_row;

use crate::multi_step::host::MultiStepState;
use crate::{Format, KvFormat, KvStorage};

/// Rounds unquantized weights and KV to its format, pages to its KV format, and nothing else.
pub struct Reference {
    format: Format,
    kv: KvFormat,
    multi_step: MultiStepState,
}

impl Reference {
    pub fn new(format: Format) -> Self {
        Self { format, kv: KvFormat::Full, multi_step: MultiStepState::default() }
    }

    /// One that rounds to the same formats as `backend`.
    pub fn like(backend: &impl KvStorage) -> Self {
        Self { kv: backend.kv_format(), ..Self::new(backend.format()) }
    }
}
