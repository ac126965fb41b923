//! The back end for NVIDIA GPUs from Ampere on. `docs/gpu.md` explains how it keeps results exact.
//!
//! The driver, NVRTC and cuBLASLt are loaded at run time, so building needs none of them.
#![allow(unsafe_code)]

mod attention;
mod backend;
mod batch;
mod blas;
mod buffers;
mod card;
mod compile;
mod encoder;
mod gate;
mod gating;
mod lanes;
mod matrix;
mod measure;
mod memory;
mod module;
mod multiplier;
mod noise;
mod operands;
mod pages;
mod plans;
mod probe;
mod product;
mod quant;
mod read_at;
mod rowwise;
mod sampler;
mod schedule;
mod selector;
mod stream;
mod streamed;
mod tensor_map;

use card::Card;
pub use card::has_gpu;
use compile::{Target, Unit};
use encoder::EncoderKernels;
use lanes::Lanes;
use module::Module;
use pages::{Layout, Prefixes};
use product::Products;
use quant::QuantizedLoader;
use read_at::Reader;
use rowwise::Rowwise;
use sampler::Sampler;
use stream::Stream;

use crate::{AttentionShape, Format, Result};

/// Raise it when this back end's host code changes the bits of results or the layout of pages. Changes to the kernels
/// show in the hash of their sources, and changes to the models in `ARITHMETIC_VERSION`.
const HOST_CODE_VERSION: u32 = 2;

pub struct Cuda {
    stream: Stream,
    target: Target,
    module: Module,
    rowwise: Rowwise,
    products: Products,
    quantized: QuantizedLoader,
    sampler: Sampler,
    lanes: Lanes,
    reader: Reader,
    encoder: EncoderKernels,
    prefixes: Prefixes,
}

impl Cuda {
    /// Opens the GPU of this number, with the fastest kernels that it can run.
    pub fn new(ordinal: usize, format: Format) -> Result<Self> {
        let card = Card::get(ordinal)?;
        Self::on(card, format, card.architecture == 90)
    }

    /// Uses the kernels written for Ampere even on Hopper, so that one card can test both sets.
    pub fn with_ampere_kernels(ordinal: usize, format: Format) -> Result<Self> {
        Self::on(Card::get(ordinal)?, format, false)
    }

    fn on(card: &'static Card, format: Format, hopper: bool) -> Result<Self> {
        let (stream, target) = (Stream::new(card)?, Target { architecture: card.architecture, hopper, format });
        let module = Module::load(card, Unit::Rows, target)?;
        Ok(Self {
            rowwise: Rowwise::new(module)?,
            products: Products::new(&stream, module, format)?,
            quantized: QuantizedLoader::new(target),
            sampler: Sampler::new(&stream, Module::load(card, Unit::Sampling, target)?)?,
            lanes: Lanes::new(&stream, 1)?,
            reader: Reader::new(&stream, module)?,
            encoder: EncoderKernels::new(&stream, module)?,
            prefixes: Prefixes::default(),
            stream,
            target,
            module,
        })
    }

    fn layout(&self, shape: AttentionShape) -> Layout {
        Layout { shape, format: self.target.format }
    }
}
