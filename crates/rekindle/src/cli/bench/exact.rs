//! `rekindle bench exact`.

use anyhow::Result;
use rekindle_bench::exact;

use super::options::{MAX_TOKENS, count};
use super::report::ReportArgs;
use crate::cli::model_args::ModelArgs;
use crate::cli::overwrite::Inputs;

/// Check that batching, shared prefixes, caching, chunking, threads, preemption, drafts and restarts change no bit of any reply
#[derive(clap::Args)]
pub struct Args {
    /// Prompts, each of which is run greedily and with a seed
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = count(2, 1000))]
    prompts: usize,
    /// Tokens in each reply
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = count(4, MAX_TOKENS))]
    tokens: usize,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(Args { prompts, tokens, report, model }: Args) -> Result<()> {
    report.publish("exact", &Inputs::of_model(&model), || exact::run(&model.open()?, &model.options(), prompts, tokens))
}
