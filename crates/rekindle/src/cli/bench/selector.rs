//! `rekindle bench selector`.

use anyhow::Result;
use rekindle_bench::selector::{self, Plan};
use rekindle_engine::Options;
use rekindle_kernels::selection::MAX_RANK;

use super::options::count;
use super::report::ReportArgs;
use crate::cli::model_args::DeviceArgs;
use crate::cli::overwrite::Inputs;

/// Check and time the last stage of a drafter model, on random weights
#[derive(clap::Args)]
pub struct Args {
    /// Tokens in the vocabulary
    #[arg(long, value_name = "N", default_value_t = 129_280, value_parser = count(64, 1 << 19))]
    vocabulary: usize,
    /// The rank of the Markov head
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count(1, MAX_RANK as u64))]
    rank: usize,
    /// Timed calls for each row of the report
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count(1, 10_000))]
    calls: usize,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn run(Args { vocabulary, rank, calls, device, report }: Args) -> Result<()> {
    let options = Options { device: device.device, threads: device.threads().try_into().ok(), ..Options::default() };
    report
        .publish("selector", &Inputs::default(), || selector::run(&options, Plan { vocabulary, rank, replays: calls }))
}
