//! What every benchmark shares: alternating blocks, their statistics, checks of outputs, ceilings and peak memory.

mod blocks;
mod ceilings;
mod memory;
mod output;
mod statistics;

use anyhow::{Result, ensure};
pub use blocks::{Schedule, Side, Timer, Times};
pub use ceilings::{Ceilings, Cost};
pub use memory::PeakMemory;
pub use output::{Difference, Output};
use rekindle_engine::{Completion, Engine, Options, Request, TierOptions};
use rekindle_kernels::cpu::Cpu;
use rekindle_kernels::{Format, KvFormat, KvGroup};
pub use statistics::{Ratio, bracketed, mean, mean_interval, median, percentile, share_interval};

/// With a lower tier on, an emptied cache would not be cold, and the user's own cache would fill with test prompts.
pub(crate) fn without_lower_tiers(options: &Options) -> Options {
    Options { tiers: TierOptions::default(), ..options.clone() }
}

pub(crate) fn empty_cache(engine: &Engine) -> Result<()> {
    ensure!(engine.reset_cache()?, "the cache cannot be emptied while requests are running");
    Ok(())
}

/// Submits `requests` together, and waits for all of them.
pub(crate) fn complete_all(engine: &Engine, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Completion>> {
    engine.submit_all(requests.into_iter().collect())?.into_iter().map(|stream| Ok(stream.wait()?)).collect()
}

/// The keys and values that a sequence of so many `tokens` needs in order to go on.
pub(crate) fn kv_bytes(groups: &[KvGroup], format: Format, kv: KvFormat, tokens: usize) -> usize {
    groups
        .iter()
        .map(|group| tokens.min(group.window.unwrap_or(tokens)) * group.shape.paged_token_bytes(format, kv))
        .sum()
}

/// The threads on which the CPU back end runs under `options`.
pub(crate) fn cpu_threads(options: &Options) -> Result<usize> {
    Ok(Cpu::new(Format::F32, options.threads.map(Into::into))?.threads())
}
