//! `rekindle bench perplexity`.

use std::path::PathBuf;

use anyhow::Result;
use rekindle_bench::perplexity;

use super::options::{MAX_TOKENS, count};
use super::report::ReportArgs;
use crate::cli::encoding::EncodingArgs;
use crate::cli::input;
use crate::cli::model_args::ModelArgs;
use crate::cli::overwrite::Inputs;

/// Measure how well the model predicts a text, as llama-perplexity does, to see what a weight or KV format loses
#[derive(clap::Args)]
pub struct Args {
    /// A text file, or - for standard input
    text: PathBuf,
    /// Tokens in each chunk, of which the second half is scored
    #[arg(long, value_name = "TOKENS", default_value_t = 512, value_parser = count(4, MAX_TOKENS))]
    chunk_tokens: usize,
    /// The most chunks to read [default: the whole text]
    #[arg(long, value_name = "N", value_parser = count(1, MAX_TOKENS))]
    chunks: Option<usize>,
    #[command(flatten)]
    encoding: EncodingArgs,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    args.report.publish("perplexity", &Inputs::of_model(&args.model).and([&args.text]), || {
        let text = input::read_plain_text(&args.text, args.encoding)?;
        perplexity::run(&args.model.open()?, &args.model.options(), &text, args.chunk_tokens, args.chunks)
    })
}
