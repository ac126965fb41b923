//! A GPU that has been opened, with the kernels and state that all models on it share.

use super::card::Card;
use super::compile::{Target, Unit};
use super::encoder::EncoderKernels;
use super::experts::LiveRows;
use super::module::Module;
use super::multi_step::MultiStepState;
use super::packed::PackedPrefixes;
use super::product::Products;
use super::quant::QuantizedLoader;
use super::read_at::Reader;
use super::rowwise::Rowwise;
use super::sampler::Sampler;
use super::stream::Stream;
use crate::{Format, KvFormat, Result};

pub struct Cuda {
    pub(super) stream: Stream,
    pub(super) target: Target,
    pub(super) kv: KvFormat,
    pub(super) module: Module,
    pub(super) rowwise: Rowwise,
    pub(super) products: Products,
    pub(super) quantized: QuantizedLoader,
    pub(super) live_rows: LiveRows,
    pub(super) sampler: Sampler,
    pub(super) multi_step: MultiStepState,
    pub(super) reader: Reader,
    pub(super) encoder: EncoderKernels,
    pub(super) prefixes: PackedPrefixes,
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
            live_rows: LiveRows::new(&stream)?,
            sampler: Sampler::new(&stream, Module::load(card, Unit::Sampling, target)?)?,
            multi_step: MultiStepState::new(&stream, 1)?,
            reader: Reader::new(&stream, module)?,
            encoder: EncoderKernels::new(&stream, module)?,
            prefixes: PackedPrefixes::default(),
            kv: KvFormat::Full,
            stream,
            target,
            module,
        })
    }
}
