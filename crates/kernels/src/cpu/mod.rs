//! The CPU back end.
//!
//! A kernel holds the inner loops for one instruction set and format, and states the layout that they read.
//! The drivers of products and attention do the blocking and the threads, and are the same for every kernel.

#![allow(unsafe_code)]

mod activations;
mod attention;
mod backend;
mod batch;
mod buffers;
mod convolution;
mod encoder;
mod experts;
mod float_panels;
mod groups;
mod host;
mod isa;
mod kernel;
mod kv_tile;
mod markov;
mod matmul;
mod matrix;
mod measure;
mod memory;
mod packer;
mod page_store;
mod pages;
mod panel_layout;
mod prefetch;
mod product;
mod quant;
mod recurrent;
mod rotary;
mod rowwise;
mod sampler;
mod scan;
mod selector;
mod simd;
mod slabs;
mod streaming;
#[cfg(test)]
mod task_count_tests;
mod tasks;
mod thread_pool;
mod tile;
mod vector_ops;

use attention::Attention;
pub use host::free_memory;
pub use isa::Isa;
use kernel::Kernel;
use memory::Arena;
pub(crate) use memory::Region;
use packer::Packer;
pub use rotary::sin_cos;
use sampler::Sampler;
use streaming::Streaming;
use thread_pool::ThreadPool;

use crate::multi_step::host::MultiStepState;
use crate::{Error, Format, KvFormat, Result};

/// More threads than any machine has cores.
const MAX_THREADS: usize = 1024;

/// The host's processor.
pub struct Cpu {
    isa: Isa,
    kernel: Box<dyn Kernel>,
    streaming: Streaming,
    pool: ThreadPool,
    arena: Arena,
    attention: Attention,
    kv: KvFormat,
    /// Whether any matrix is quantized, so that the integer instructions set the ceiling.
    quantized: bool,
    multi_step: MultiStepState,
    sampler: Option<Sampler>,
}

impl Cpu {
    /// With the fastest kernels that the processor can run. By default there is a thread for each physical core that
    /// the process may use.
    pub fn new(format: Format, threads: Option<usize>) -> Result<Self> {
        Self::with_isa(Isa::supported()[0], format, threads)
    }

    pub fn with_isa(isa: Isa, format: Format, threads: Option<usize>) -> Result<Self> {
        let kernel = kernel::choose(isa, format).ok_or_else(|| {
            Error::Unavailable(format!(
                "this processor cannot run the {isa} kernels; its best are {}",
                Isa::supported()[0]
            ))
        })?;
        let isa = if isa == Isa::Avx512Bf16 && format != Format::Bf16 { Isa::Avx512 } else { isa };
        let threads = threads.unwrap_or_else(host::default_threads);
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Unsupported(format!("cannot run on {threads} threads; ask for 1 to {MAX_THREADS}")));
        }
        Ok(Self {
            isa,
            kernel,
            streaming: Streaming::of(isa),
            pool: ThreadPool::new(threads)?,
            arena: Arena::default(),
            attention: Attention::default(),
            kv: KvFormat::Full,
            quantized: false,
            multi_step: MultiStepState::default(),
            sampler: None,
        })
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    fn packer(&mut self) -> Packer<'_> {
        Packer {
            isa: self.isa,
            layout: self.kernel.layout(),
            streaming: self.streaming,
            quantized: &mut self.quantized,
            pool: &mut self.pool,
            arena: &mut self.arena,
        }
    }
}
