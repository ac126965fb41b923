//! What the kernels for quantized weights are compiled for.

use crate::Format;
use crate::quant::{Quant, Scaling};

/// What the kernels tell apart. A K type's factors are multiplied into its scales.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Form {
    pub bits: usize,
    /// Its name in quantized.cu.
    pub scaling: &'static str,
    /// Whether the scales also hold bf16's largest power of two. They can if the weights are below about 4.
    pub small_scales: bool,
}

impl Form {
    pub fn of(quant: Quant, small_scales: bool) -> Self {
        let scaling = match quant.scaling() {
            Scaling::Centered | Scaling::Factor | Scaling::Power => "CENTERED",
            Scaling::Offset | Scaling::Nested | Scaling::NestedHalves => "OFFSET",
            Scaling::Halves => "HALVES",
        };
        Self { bits: quant.bits(), scaling, small_scales }
    }
}

/// A byte in the low bits of an element, times the format's largest power of two, is its value divided by this.
pub fn byte_factor(format: Format) -> f32 {
    if format == Format::Bf16 { 64.0 } else { 512.0 }
}
