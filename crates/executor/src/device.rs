//! Chooses the back end.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use rekindle_cache::TierOptions;
use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::cuda::{self, Cuda};
use rekindle_kernels::{Backend, Ceilings, Format};
use rekindle_models::Checkpoint;

use crate::runner::{Runner, Tuning};
use crate::{Error, Loaded};

/// Products reach their full rate well below either chunk size, so chunks are kept short enough to cancel promptly.
const CPU: Tuning = Tuning { sequences: 64, chunk: 512, mixed_chunk: 128, steps: 1, free_rows: 6, cache_share: 0.5 };
const GPU: Tuning =
    Tuning { sequences: 256, chunk: 8192, mixed_chunk: 2048, steps: 8, free_rows: 96, cache_share: 0.8 };

/// Where to run a model.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first NVIDIA GPU if there is one that can be used, and otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    /// The NVIDIA GPU of this number.
    Cuda(usize),
}

impl FromStr for Device {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => match name.strip_prefix("cuda:").map(str::parse) {
                Some(Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
                _ => Err("expected auto, cpu, cuda or cuda:N".to_owned()),
            },
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// Where drafts come from. Verifying several drafted tokens costs little more than decoding one.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// Nothing is drafted.
    Off,
    /// From the request's own text, and from earlier replies under the same cache salt.
    #[default]
    Suffix,
    /// Also from the DSpark or DFlash drafter of this Hugging Face name or in this folder.
    Model(String),
}

/// When a model's draft is accepted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verify {
    /// If it is the very token that would have been picked without it.
    #[default]
    Exact,
    /// By the ratio test, which accepts a little more. It keeps the distribution of replies, but not a seed's tokens.
    Rejection,
}

/// How to run a model. Whatever is `None` follows the checkpoint and the machine.
#[derive(Debug, Clone, Default)]
pub struct Options {
    pub device: Device,
    pub format: Option<Format>,
    pub threads: Option<NonZeroUsize>,
    /// The CPU's instruction set.
    pub isa: Option<Isa>,
    /// The memory for KV pages.
    pub cache_bytes: Option<usize>,
    /// The most prompt tokens in a step.
    pub chunk: Option<NonZeroUsize>,
    /// The decode steps, or rounds of a drafter, that run without waiting for the host, whenever that can be done.
    pub steps: Option<NonZeroUsize>,
    pub draft: Draft,
    pub verify: Verify,
    pub tiers: TierOptions,
}

/// Loads `checkpoint` onto the device that `options` name.
pub fn load(checkpoint: &Checkpoint, options: &Options) -> Result<Loaded, Error> {
    match open(options, options.format.unwrap_or(checkpoint.stored_format()))? {
        Opened::Cpu(cpu) => Runner::load(*cpu, Device::Cpu, CPU, checkpoint, options),
        Opened::Cuda(ordinal, gpu) => Runner::load(*gpu, Device::Cuda(ordinal), GPU, checkpoint, options),
    }
}

/// Measures the device that `options` name, on a back end of its own.
pub fn measure_ceilings(options: &Options, format: Format) -> Result<Ceilings, Error> {
    Ok(match open(options, format)? {
        Opened::Cpu(mut cpu) => cpu.measure_ceilings()?,
        Opened::Cuda(_, mut gpu) => gpu.measure_ceilings()?,
    })
}

/// A back end that has no model yet.
pub enum Opened {
    Cpu(Box<Cpu>),
    Cuda(usize, Box<Cuda>),
}

/// Opens the device that `options` name.
pub fn open(options: &Options, format: Format) -> Result<Opened, Error> {
    let gpu = match options.device {
        Device::Cuda(ordinal) => Some((ordinal, Cuda::new(ordinal, format)?)),
        Device::Auto if cuda::has_gpu() => {
            Cuda::new(0, format).inspect_err(|error| tracing::warn!("using the CPU: {error}")).ok().map(|gpu| (0, gpu))
        }
        Device::Auto | Device::Cpu => None,
    };
    if let Some((ordinal, gpu)) = gpu {
        return Ok(Opened::Cuda(ordinal, Box::new(gpu)));
    }
    let threads = options.threads.map(NonZeroUsize::get);
    let cpu = match options.isa {
        Some(isa) => Cpu::with_isa(isa, format, threads)?,
        None => Cpu::new(format, threads)?,
    };
    Ok(Opened::Cpu(Box::new(cpu)))
}
