//! The back end for NVIDIA GPUs from Ampere on. `docs/gpu.md` explains how it keeps results exact.
//!
//! The driver, NVRTC and cuBLASLt are loaded at run time, so building needs none of them.
#![allow(unsafe_code)]

mod attention;
mod attention_kernels;
mod backend;
mod batch;
mod blas;
mod buffers;
mod card;
mod compile;
mod defines;
mod device;
mod encoder;
mod experts;
mod extent;
mod gate;
mod gating;
mod group;
mod libraries;
mod matrix;
mod measure;
mod memory;
mod module;
mod multi_step;
mod multiplier;
mod noise;
mod operands;
mod packed;
mod page_layout;
mod pages;
mod plans;
mod probe;
mod product;
mod quant;
mod read_at;
mod recurrent;
mod rowwise;
mod sample_request;
mod sampler;
mod schedule;
mod selector;
mod slab_pool;
mod state_tables;
mod stream;
mod streamed;
mod tensor_map;

pub use card::has_gpu;
pub use device::Cuda;
