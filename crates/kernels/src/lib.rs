//! Rekindle's back ends: the [`Backend`] contract, its CPU and CUDA implementations, and a plain [`reference`] to
//! test them against. This crate knows neither models nor requests.

mod allocator;
mod backend;
mod batch;
pub mod cpu;
pub mod cuda;
mod dense;
mod encoder;
mod error;
mod kv;
mod lanes;
mod port;
mod probe;
mod quant;
pub mod reference;
pub mod run;
pub mod sampling;
pub mod selection;
mod tensor;

pub use allocator::return_large_buffers;
pub use backend::{Backend, Ceilings, HeadNorms, Norm};
pub use batch::{Batch, Limits, Mask, Span};
pub use dense::{DenseKv, DensePort, SheetMap};
pub use encoder::{Activation, EncoderBackend, LayerNorm};
pub use error::{Error, Result};
pub use kv::{AttentionShape, PAGE_TOKENS, PackedKv, PackedPrefix, PageCopy, PageId};
pub use port::{HostMemory, PagePort};
pub use probe::Probe;
pub use quant::Quant;
pub use tensor::{Conversion, Encoding, Format, Tensor};
