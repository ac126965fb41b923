//! What a scheduler can have a device do.

use std::sync::Arc;

use rekindle_cache::{GroupStorage, PageOp};
use rekindle_kernels::Ceilings;
use rekindle_kernels::multi_step::AcceptedToken;
use rekindle_kernels::sampling::SampleResult;
use rekindle_models::Drafted;

use crate::{Block, KvTransfer, MultiStepDecode, Placement, PreparedPrefix, Step};

/// A loaded model with its page memory.
pub trait Executor: Send {
    fn placement(&self) -> &Placement;
    /// Does `ops` in order, and returns when they are done.
    fn prepare_pages(&mut self, ops: &[PageOp]) -> rekindle_kernels::Result<()>;
    /// Runs the drafter, and returns a draft for each block.
    fn draft(&mut self, blocks: &[Block]) -> rekindle_kernels::Result<Vec<Vec<Drafted>>>;
    /// Starts the forward pass of `step`, which is not empty. It reads none of the step's masks.
    fn forward(&mut self, step: &Step) -> rekindle_kernels::Result<()>;
    /// Returns when the device has done all that was started.
    fn wait(&mut self) -> rekindle_kernels::Result<()>;
    /// Ends the step of the last forward pass, and replaces the contents of `samples` with one for each of its outputs.
    fn sample(&mut self, step: &Step, samples: &mut Vec<SampleResult>) -> rekindle_kernels::Result<()>;
    /// Both at once, for a step whose masks are known.
    fn step(&mut self, step: &Step, samples: &mut Vec<SampleResult>) -> rekindle_kernels::Result<()> {
        self.forward(step)?;
        self.sample(step, samples)
    }
    /// Queues all steps of `decode`, waits once, and returns each sequence's accepted tokens.
    fn multi_step_decode(&mut self, decode: &MultiStepDecode) -> rekindle_kernels::Result<Vec<Vec<AcceptedToken>>>;
    /// The weights for each of the last step's probes, by layer, head and slot.
    fn take_key_weights(&mut self) -> Vec<Vec<u64>>;
    /// Adds a packed prefix to the first group, and returns its id.
    fn add_packed(&mut self, prefix: PreparedPrefix) -> rekindle_kernels::Result<u32>;
    fn remove_packed(&mut self, id: u32) -> rekindle_kernels::Result<()>;
    fn measure_ceilings(&mut self) -> rekindle_kernels::Result<Ceilings>;
    /// How many experts have had rows, summed over all layers and steps so far.
    fn experts_read(&mut self) -> rekindle_kernels::Result<u64>;
}

/// An executor, and the storage for each group of its [`Placement::layout`].
pub struct Loaded {
    pub executor: Box<dyn Executor>,
    pub groups: Vec<GroupStorage>,
    pub transfer: Arc<dyn KvTransfer>,
}
