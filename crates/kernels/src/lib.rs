//! Rekindle's back ends: the [`Backend`] contract, its CPU and CUDA implementations, and a plain [`reference`] to
//! test them against. This crate knows neither models nor requests.

mod allocator;
mod backend;
mod batch;
pub mod cpu;
pub mod cuda;
mod dense;
mod drawn;
mod encoder;
mod error;
mod kv;
mod kv_format;
pub mod multi_step;
mod page_io;
mod probe;
mod quant;
pub mod reference;
pub mod sampling;
pub mod selection;
pub mod shared_prefix;
pub mod state;
mod tensor;
mod tile_map;

pub use allocator::return_large_buffers;
pub use backend::{
    AttentionLayer, AttentionOps, Backend, Branch, Ceilings, DeviceOps, Expert, ExpertBiases, ExpertLayer, ExpertOps,
    ExpertShape, Gating, HeadNorms, HeadWeights, KeyHeadOrder, KvStorage, LinearOps, Norm, PositionScales,
    PrefixPacker, RecurrentInputs, RecurrentOps, RecurrentWeights, Rotary, RowOps, SamplingOps, Scoring,
};
pub use batch::{Batch, GroupTables, Limits, Mask, Slots, Span};
pub use dense::{DenseKv, DenseKvIo};
pub use encoder::{Activation, EncoderBackend, LayerNorm};
pub use error::{Error, Result};
pub use kv::{AttentionShape, KvGroup, NO_PAGE, PAGE_TOKENS, PackedKv, PackedPrefix, PageCopy, PageId, Slabs};
pub use kv_format::{KvFormat, Q8Block};
pub use page_io::{HostMemory, PageIo};
pub use probe::Probe;
pub use quant::Quant;
pub use tensor::{Conversion, Encoding, Format, Tensor};
pub use tile_map::KvTileMap;
