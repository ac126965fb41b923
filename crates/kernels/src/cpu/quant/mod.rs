//! Products with quantized weights, in integers. `docs/quantization.md` describes their arithmetic.

#[cfg(target_arch = "aarch64")]
mod arm;
mod band;
mod block_layout;
mod dot;
mod inputs;
mod kernel;
mod panels;
#[cfg(not(target_arch = "aarch64"))]
mod portable;
#[cfg(test)]
mod tests;
mod tile;
mod weights;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_rounding;

pub(super) use inputs::rounded_bytes;
pub(super) use kernel::choose;
pub(super) use panels::QuantizedPanels;
