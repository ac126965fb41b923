//! The options that several benchmarks share.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use rekindle_bench::{Endpoint, Schedule};
use url::Url;

/// Beyond any context, and small enough that sums and products of sizes cannot overflow.
pub const MAX_TOKENS: u64 = 1 << 24;

/// The files that a peer's command line names, such as its script.
pub fn peer_files(words: &[OsString]) -> impl Iterator<Item = &Path> {
    words.iter().map(Path::new).filter(|path| path.is_file())
}

pub fn count(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    (least..=most).into()
}

#[derive(clap::Args)]
#[command(next_help_heading = "Blocks")]
pub struct ScheduleArgs {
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
    pub fn schedule(&self) -> Schedule {
        Schedule {
            blocks: self.blocks,
            repetitions: self.repetitions,
            time_limit: Duration::from_secs(self.time_limit),
        }
    }
}

#[derive(clap::Args)]
pub struct ServerArgs {
    /// The address of a running OpenAI-compatible server, such as http://127.0.0.1:8080
    #[arg(long, value_parser = web_address)]
    pub url: Option<Url>,
    /// That server's bearer token
    #[arg(long, value_name = "KEY", env = "REKINDLE_BENCH_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
}

fn web_address(text: &str) -> Result<Url, &'static str> {
    let is_web = |url: &Url| ["http", "https"].contains(&url.scheme());
    text.parse().ok().filter(is_web).ok_or("give a scheme, a host and a port, such as http://127.0.0.1:8080")
}

impl ServerArgs {
    pub fn endpoint(&self) -> Option<Endpoint> {
        self.url.clone().map(|url| Endpoint { url, api_key: self.api_key.clone() })
    }
}
