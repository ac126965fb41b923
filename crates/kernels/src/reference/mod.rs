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

use crate::Format;
use crate::multi_step::host::MultiStepState;

/// Rounds unquantized weights and KV to its format, and nothing else.
pub struct Reference {
    format: Format,
    multi_step: MultiStepState,
}

impl Reference {
    pub fn new(format: Format) -> Self {
        Self { format, multi_step: MultiStepState::default() }
    }
}
