//! `rekindle bench documents`.

use std::path::PathBuf;

use anyhow::Result;
use rekindle_bench::documents::{self, Plan};

use super::options::{MAX_TOKENS, count};
use super::report::ReportArgs;
use crate::cli::model_args::ModelArgs;
use crate::cli::overwrite::Inputs;

/// Measure answers from a searched folder, beside those from the right file and from passages pasted into one prompt
#[derive(clap::Args)]
pub struct Args {
    /// A file in SQuAD's format, each of whose articles becomes one file
    squad: PathBuf,
    /// Questions about each article whose answers are scored
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count(1, 1000))]
    questions: usize,
    /// Further questions whose first tokens are timed, in this process and again as many in new ones
    #[arg(long, value_name = "N", default_value_t = 24, value_parser = count(1, 1000))]
    timed: usize,
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count(1, MAX_TOKENS))]
    answer_tokens: usize,
    /// Chooses the questions
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let Args { questions, timed, answer_tokens, seed, .. } = args;
    args.report.publish("documents", &Inputs::of_model(&args.model).and([&args.squad]), || {
        let plan = Plan::new(&args.squad, questions, timed, seed)?;
        documents::run(&args.model.open()?, &args.model.options(), &args.model.server_arguments(), &plan, answer_tokens)
    })
}
