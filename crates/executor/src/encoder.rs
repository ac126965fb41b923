//! A decision encoder on one back end: its memory budget, and its pass.

use std::time::Duration;

use bytesize::ByteSize;
use rekindle_kernels::{Batch, EncoderBackend, Format, KvGroup, Limits, PAGE_TOKENS};
use rekindle_models::{Encoder, EncoderCheckpoint, QuestionType};

use crate::device::{Opened, open};
use crate::{Device, Error, Options};

/// Products reach their full rate well below this, and a short pass keeps other requests from waiting.
const CPU_TOKENS: usize = 2048;
const GPU_TOKENS: usize = 32_768;
/// A pass has a place for one marker in this many tokens.
const TOKENS_PER_MARKER: usize = 8;

/// Where an encoder runs, and how much one pass holds. Any single row of up to 256 markers fits.
#[derive(Debug, Clone)]
pub struct EncoderPlacement {
    /// [`Device::Cpu`] or [`Device::Cuda`].
    pub device: Device,
    /// The hardware and its kernels, for people.
    pub description: String,
    pub format: Format,
    /// What the weights and all buffers took of a GPU's memory.
    pub device_bytes: Option<usize>,
    pub tokens: usize,
    pub markers: usize,
    /// Each row takes whole pages of its own, numbered from 0.
    pub pages: usize,
}

/// A loaded encoder.
pub trait EncoderExecutor: Send {
    fn placement(&self) -> &EncoderPlacement;
    /// One logit for each output of a batch of rows of one type, and the time by the device's clock.
    fn run(&mut self, kind: QuestionType, batch: &Batch) -> rekindle_kernels::Result<(Vec<f32>, Duration)>;
}

/// Loads `checkpoint` onto the device that `options` name. It keeps no cache, so their budgets do not apply.
pub fn load_encoder(checkpoint: &EncoderCheckpoint, options: &Options) -> Result<Box<dyn EncoderExecutor>, Error> {
    match open(options, options.format.unwrap_or(checkpoint.stored_format))? {
        Opened::Cpu(cpu) => Runner::load(*cpu, Device::Cpu, checkpoint),
        Opened::Cuda(ordinal, gpu) => Runner::load(*gpu, Device::Cuda(ordinal), checkpoint),
    }
}

struct Runner<B: EncoderBackend> {
    /// By type of question, since a back end may record the operations of each.
    loaded: Vec<B::Batch>,
    pages: B::Pages,
    encoder: Encoder<B>,
    backend: B,
    placement: EncoderPlacement,
}

impl<B: EncoderBackend> Runner<B> {
    fn load(mut backend: B, device: Device, checkpoint: &EncoderCheckpoint) -> Result<Box<dyn EncoderExecutor>, Error> {
        let (config, format, free) = (&checkpoint.config, backend.format(), backend.free_memory()?);
        let weights = checkpoint.parameters * format.size();
        if weights > free {
            let (name, [weights, free]) = (&checkpoint.name, [weights, free].map(|bytes| ByteSize(bytes as u64)));
            return Err(Error::Memory(format!("{name} needs {weights} in {format}, and {free} is free on {device}")));
        }
        let tokens = config.row_length.max(if device == Device::Cpu { CPU_TOKENS } else { GPU_TOKENS });
        // Short rows leave much of their last page empty.
        let (markers, page_count) = (tokens / TOKENS_PER_MARKER, 2 * tokens.div_ceil(PAGE_TOKENS));
        let limits = Limits { rows: tokens, outputs: markers, context: config.row_length };

        let encoder = Encoder::load(&mut backend, checkpoint, limits)?;
        let loaded = QuestionType::ALL.iter().map(|_| backend.batch(limits, &[KvGroup::full(config.attention)]));
        let loaded = loaded.collect::<Result<_, _>>()?;
        let pages = backend.pages(config.attention, page_count)?;
        let device_bytes = (device != Device::Cpu).then_some(free.saturating_sub(backend.free_memory()?));
        let description = backend.describe();
        let placement =
            EncoderPlacement { device, description, format, device_bytes, tokens, markers, pages: page_count };
        Ok(Box::new(Self { loaded, pages, encoder, backend, placement }))
    }
}

impl<B: EncoderBackend> EncoderExecutor for Runner<B> {
    fn placement(&self) -> &EncoderPlacement {
        &self.placement
    }

    fn run(&mut self, kind: QuestionType, batch: &Batch) -> rekindle_kernels::Result<(Vec<f32>, Duration)> {
        let Self { backend, encoder, pages, loaded, .. } = self;
        let time = backend.timed(|backend| {
            backend
                .run(batch, &mut loaded[kind as usize], |backend, batch| encoder.forward(backend, kind, batch, pages))
        })?;
        Ok((backend.read(encoder.logits(), batch.outputs.len())?, time))
    }
}
