//! `rekindle bench steps`.

use anyhow::Result;
use rekindle_bench::steps::{self, Plan};

use super::options::{MAX_TOKENS, count};
use super::report::ReportArgs;
use crate::cli::model_args::ModelArgs;
use crate::cli::overwrite::Inputs;

/// Time 1, 2, 4 and 8 steps in one call, of plain decoding and of the rounds of a --draft model
#[derive(clap::Args)]
pub struct Args {
    /// Tokens read before the steps
    #[arg(long, value_name = "TOKENS", default_value_t = 256, value_parser = count(1, MAX_TOKENS))]
    depth: usize,
    /// Rounds, in each of which every number of steps has its turn
    #[arg(long, value_name = "N", default_value_t = 24, value_parser = count(1, 1000))]
    rounds: usize,
    /// Calls in a turn
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = count(1, 1000))]
    calls: usize,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(Args { depth, rounds, calls, report, model }: Args) -> Result<()> {
    let plan = Plan { depth, rounds, calls };
    report.publish("steps", &Inputs::of_model(&model), || steps::run(&model.open()?, &model.options(), plan))
}
