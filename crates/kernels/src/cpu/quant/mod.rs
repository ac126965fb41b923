//! Products with quantized weights, in integers. `docs/quantization.md` describes their arithmetic.

mod band;
mod block_layout;
mod dot;
mod inputs;
mod kernel;
mod panels;
#[cfg(test)]
mod tests;
mod tile;
mod weights;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(super) use inputs::rounded_bytes;
pub(super) use kernel::choose;
pub(super) use panels::QuantizedPanels;
