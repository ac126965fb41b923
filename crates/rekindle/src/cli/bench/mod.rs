//! `rekindle bench`

mod batching;
mod documents;
mod exact;
mod handoff;
mod options;
mod perplexity;
mod report;
mod selector;
mod soak;
mod speed;
mod steps;
mod tiers;

use anyhow::Result;
use clap::Subcommand;

/// Measure speed, exactness, the cache tiers, hand-off, search and endurance on this machine
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rekindle bench speed --out results")]
pub struct Args {
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(Subcommand)]
enum Benchmark {
    #[command(after_help = "Example:\n  rekindle bench speed --only prefill,decode --lengths 512 --blocks 4")]
    Speed(Box<speed::Args>),
    #[command(after_help = "Example:\n  rekindle bench exact -m HuggingFaceTB/SmolLM2-135M-Instruct --prompts 4")]
    Exact(Box<exact::Args>),
    #[command(after_help = "Example:\n  rekindle bench perplexity book.txt --weights q4 --chunks 8")]
    Perplexity(Box<perplexity::Args>),
    #[command(after_help = "Example:\n  rekindle bench tiers -m HuggingFaceTB/SmolLM2-135M-Instruct --lengths 1024")]
    Tiers(Box<tiers::Args>),
    #[command(after_help = "Example:\n  rekindle bench handoff --conditions A1,B1,B2,B10 --documents 4 --out results")]
    Handoff(Box<handoff::Args>),
    #[command(after_help = "Example:\n  rekindle bench documents xquad.en.json --out results")]
    Documents(Box<documents::Args>),
    #[command(after_help = "Example:\n  rekindle bench batching -m HuggingFaceTB/SmolLM2-135M-Instruct --out results")]
    Batching(Box<batching::Args>),
    #[command(after_help = "Example:\n  rekindle bench selector --vocabulary 49152 --out results")]
    Selector(Box<selector::Args>),
    #[command(after_help = "Example:\n  rekindle bench steps -m HuggingFaceTB/SmolLM2-135M-Instruct --rounds 8")]
    Steps(Box<steps::Args>),
    #[command(after_help = "Example:\n  rekindle bench soak -m HuggingFaceTB/SmolLM2-135M-Instruct --seconds 600")]
    Soak(Box<soak::Args>),
}

pub fn run(args: Args) -> Result<()> {
    rekindle_bench::clean_up_on_signals()?;
    match args.benchmark {
        Benchmark::Speed(args) => speed::run(*args),
        Benchmark::Exact(args) => exact::run(*args),
        Benchmark::Perplexity(args) => perplexity::run(*args),
        Benchmark::Tiers(args) => tiers::run(*args),
        Benchmark::Handoff(args) => handoff::run(*args),
        Benchmark::Documents(args) => documents::run(*args),
        Benchmark::Batching(args) => batching::run(*args),
        Benchmark::Selector(args) => selector::run(*args),
        Benchmark::Steps(args) => steps::run(*args),
        Benchmark::Soak(args) => soak::run(*args),
    }
}
