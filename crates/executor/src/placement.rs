//! Where a model runs, and what fits there.

use rekindle_cache::SlabLayout;
use rekindle_kernels::{Format, KvFormat};

use crate::{Device, DraftCapacity};

/// What a scheduler may ask of an executor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    /// The size of the KV cache, in units of [`SlabLayout::page_bytes`].
    pub pages: usize,
    /// Sequences in a step, and also rows whose logits it computes.
    pub sequences: usize,
    /// Prompt tokens in a step, besides one token for each sequence that is decoding.
    pub chunk: usize,
    /// The same while some sequence is decoding, and so waiting for the step to end.
    pub mixed_chunk: usize,
    /// The most steps in a [`MultiStepDecode`], and whether to take them all even where fewer would serve better.
    pub steps: usize,
    pub fixed_steps: bool,
    /// About how many rows take as long to compute as the weights take to read.
    pub free_rows: usize,
    pub drafter: Option<DraftCapacity>,
}

/// Where and how a model runs.
#[derive(Debug, Clone)]
pub struct Placement {
    /// [`Device::Cpu`] or [`Device::Cuda`].
    pub device: Device,
    /// The hardware, its kernels and any rounding of the KV, for people.
    pub description: String,
    pub format: Format,
    pub kv: KvFormat,
    /// The groups of pages: the model's KV, then any drafter's, and then any recurrent state.
    pub layout: SlabLayout,
    pub capacity: Capacity,
}
