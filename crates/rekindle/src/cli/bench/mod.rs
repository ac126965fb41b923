//! `rekindle bench`: the options that all benchmarks share, and where their reports go.

mod batching;
mod exact;
mod handoff;
mod perplexity;
mod report;
mod selector;
mod soak;
mod speed;
mod steps;
mod tiers;

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use clap::builder::RangedU64ValueParser;
use rekindle_bench::{Endpoint, Schedule};
use report::ReportArgs;
use url::Url;

/// Beyond any context, and small enough that sums and products of sizes cannot overflow.
const MAX_TOKENS: u64 = 1 << 24;

/// Measure speed, exactness, the cache tiers, hand-off and endurance on this machine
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
        Benchmark::Batching(args) => batching::run(*args),
        Benchmark::Selector(args) => selector::run(*args),
        Benchmark::Steps(args) => steps::run(*args),
        Benchmark::Soak(args) => soak::run(*args),
    }
}

/// The files that a peer's command line names, such as its script.
fn peer_files(words: &[OsString]) -> impl Iterator<Item = &Path> {
    words.iter().map(Path::new).filter(|path| path.is_file())
}

fn count(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    (least..=most).into()
}

#[derive(clap::Args)]
#[command(next_help_heading = "Blocks")]
struct ScheduleArgs {
    /// The most blocks for each workload, rounded up to an even number; an interval takes 4
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = count(2, 200))]
    blocks: usize,
    /// Runs of each engine in a block
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1, 50))]
    repetitions: usize,
    /// After a workload's first two blocks, run only those that are likely to end within this time
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    time_limit: u64,
}

impl ScheduleArgs {
    fn schedule(&self) -> Schedule {
        Schedule {
            blocks: self.blocks,
            repetitions: self.repetitions,
            time_limit: Duration::from_secs(self.time_limit),
        }
    }
}

#[derive(clap::Args)]
struct ServerArgs {
    /// The address of a running OpenAI-compatible server, such as http://127.0.0.1:8080
    #[arg(long, value_parser = web_address)]
    url: Option<Url>,
    /// That server's bearer token
    #[arg(long, value_name = "KEY", env = "REKINDLE_BENCH_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
}

fn web_address(text: &str) -> Result<Url, &'static str> {
    let is_web = |url: &Url| ["http", "https"].contains(&url.scheme());
    text.parse().ok().filter(is_web).ok_or("give a scheme, a host and a port, such as http://127.0.0.1:8080")
}

impl ServerArgs {
    fn endpoint(&self) -> Option<Endpoint> {
        self.url.clone().map(|url| Endpoint { url, api_key: self.api_key.clone() })
    }
}
