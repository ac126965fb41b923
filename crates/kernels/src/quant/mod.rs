//! Quantized weights, in the block types of GGUF files.
//!
//! Every type is read as [`Block`]s of 32 weights, so a back end knows only a type's bits, its table if it has one, and
//! its [`Scaling`].

mod bits;
mod block;
mod grid;
mod round;
#[cfg(target_arch = "x86_64")]
pub(crate) mod round_avx2;
mod types;

pub(crate) use bits::{Piece, Pieces, pack_codes, pieces};
pub(crate) use block::Block;
pub(crate) use round::{magnitude, nearest, round_to_q4, round_to_q8};
pub(crate) use types::Scaling;
pub use types::{BLOCK, Quant};
