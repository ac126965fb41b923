//! Runs planned steps on a device. It knows neither queues nor policy.

mod candidates;
mod device;
mod drafting;
mod encoder;
mod options;
mod ranks;
mod run;
mod runner;
mod tiers;
mod transfer;

pub use device::{Opened, load, measure_ceilings, open};
pub use drafting::{Block, DraftCapacity};
pub use encoder::{EncoderExecutor, EncoderPlacement, load_encoder};
pub use options::{Device, Draft, Options, Verify};
pub use rekindle_cache::PageOp;
use rekindle_cache::{GroupStorage, SlabLayout};
use rekindle_kernels::run::Gained;
use rekindle_kernels::sampling::{Pick, SampleBatch};
use rekindle_kernels::{Batch, Ceilings, Format, PackedKv};
pub use rekindle_models::Drafted;
pub use run::{Member, MemberSlots, Run};
pub use transfer::{Export, Import, SequenceKv};

/// Everything that one pass through the model needs.
#[derive(Debug, Default)]
pub struct Step {
    pub batch: Batch,
    /// One row for each of the batch's outputs.
    pub sampling: SampleBatch,
    /// Pairs of a sampling row and a token whose log-probability is added to that row's likeliest.
    pub candidates: Vec<[u32; 2]>,
    /// The sampling rows whose token's rank is to be reported.
    pub ranked: Vec<usize>,
    /// Where the drafter stores the features of the batch's rows. Its outputs are those rows.
    pub features: Batch,
    pub imports: Vec<Import>,
    pub exports: Vec<Export>,
}

impl Step {
    /// Empties the step and keeps its allocations.
    pub fn clear(&mut self) {
        self.batch.clear();
        self.sampling.clear();
        self.candidates.clear();
        self.ranked.clear();
        self.features.clear();
        self.imports.clear();
        self.exports.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.batch.tokens.is_empty() && self.imports.is_empty()
    }
}

/// What a scheduler may ask of an executor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capacity {
    /// The size of the KV cache, in units of [`Placement::page_bytes`].
    pub pages: usize,
    /// Sequences in a step, and also rows whose logits it computes.
    pub sequences: usize,
    /// Prompt tokens in a step, besides one token for each sequence that is decoding.
    pub chunk: usize,
    /// The same while some sequence is decoding, and so waiting for the step to end.
    pub mixed_chunk: usize,
    /// The most steps in a [`Run`], and whether to take them all even where fewer would serve better.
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
    /// The hardware and its kernels, for people.
    pub description: String,
    pub format: Format,
    /// The groups of KV pages: the model's, and then any drafter's.
    pub layout: SlabLayout,
    /// See [`SlabLayout::page_bytes`].
    pub page_bytes: usize,
    pub capacity: Capacity,
}

/// A loaded model with its page memory.
pub trait Executor: Send {
    fn placement(&self) -> &Placement;
    /// Does `ops` in order, and returns when they are done.
    fn prepare_pages(&mut self, ops: &[PageOp]) -> rekindle_kernels::Result<()>;
    /// Runs the drafter, and returns a draft for each block.
    fn draft(&mut self, blocks: &[Block]) -> rekindle_kernels::Result<Vec<Vec<Drafted>>>;
    /// Runs `step`, and replaces the contents of `picks` with one for each of its outputs.
    fn step(&mut self, step: &Step, picks: &mut Vec<Pick>) -> rekindle_kernels::Result<()>;
    /// Queues all of `run`, waits once, and returns what each member has gained.
    fn run(&mut self, run: &Run) -> rekindle_kernels::Result<Vec<Vec<Gained>>>;
    /// The weights for each of the last step's probes, by layer, head and slot.
    fn take_key_weights(&mut self) -> Vec<Vec<u64>>;
    /// Puts a packed prefix on the device, for the first group, and returns its id.
    fn add_packed(&mut self, kv: &PackedKv) -> rekindle_kernels::Result<u32>;
    fn remove_packed(&mut self, id: u32) -> rekindle_kernels::Result<()>;
    fn measure_ceilings(&mut self) -> rekindle_kernels::Result<Ceilings>;
}

/// An executor, and the storage for each group of its [`Placement::layout`].
pub struct Loaded {
    pub executor: Box<dyn Executor>,
    pub groups: Vec<GroupStorage>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Backend(#[from] rekindle_kernels::Error),
    #[error(transparent)]
    Model(#[from] rekindle_models::Error),
    /// The weights or the cache do not fit. The message gives both sizes and the way out.
    #[error("too little memory: {0}")]
    Memory(String),
    /// A lower tier's settings cannot work.
    #[error(transparent)]
    Tiers(std::io::Error),
}
