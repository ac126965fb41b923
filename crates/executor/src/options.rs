//! What a user may choose about how a model runs.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use rekindle_cache::TierOptions;
use rekindle_kernels::cpu::Isa;
use rekindle_kernels::{Format, KvFormat};
use rekindle_models::Checkpoint;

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
    /// [`Mtp`](Self::Mtp) if the checkpoint has a usable head and there is memory for it, and otherwise
    /// [`Suffix`](Self::Suffix).
    #[default]
    Auto,
    /// Nothing is drafted.
    Off,
    /// From the request's own text, and from earlier replies under the same cache salt.
    Suffix,
    /// Also from the checkpoint's own multi-token head, for as long as that pays. It is an error if there is none.
    Mtp,
    /// Also from the DSpark or DFlash drafter of this Hugging Face name or in this folder.
    Model(String),
}

impl Draft {
    /// Whether it asks for drafts of a model, and not only for suffix drafts, when `checkpoint` is run.
    #[doc(hidden)]
    pub fn uses_model(&self, checkpoint: &Checkpoint) -> bool {
        match self {
            Self::Auto => matches!(checkpoint.mtp_head(), Ok(Some(_))),
            Self::Off | Self::Suffix => false,
            Self::Mtp | Self::Model(_) => true,
        }
    }
}

/// When a model's draft is accepted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verify {
    /// If it is the very token that would have been sampled without it.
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
    /// For all pages of the KV cache, a drafter's too. An encoder keeps no cache.
    pub kv: KvFormat,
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
