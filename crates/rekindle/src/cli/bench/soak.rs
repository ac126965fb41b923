//! `rekindle bench soak`.

use std::time::Duration;

use anyhow::Result;
use rekindle_bench::soak::{self, Plan};

use super::options::count;
use super::report::ReportArgs;
use crate::cli::model_args::ModelArgs;
use crate::cli::overwrite::Inputs;

/// Overload a server of its own on loopback, kill it midway, and check that nothing fails, leaks or changes
///
/// The soak chooses the server's cache itself, in a temporary folder, so the cache options have no effect.
/// Nor has --verify, since replies must be exact.
#[derive(clap::Args)]
pub struct Args {
    /// How long the clients keep sending
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = count(5, 86_400))]
    seconds: usize,
    /// Clients that send at once
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count(1, 256))]
    clients: usize,
    /// Chooses what each client sends
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(Args { seconds, clients, seed, report, model }: Args) -> Result<()> {
    report.publish("soak", &Inputs::of_model(&model), || {
        // Any download happens here, where its progress shows.
        model.open()?;
        let (duration, model_arguments) = (Duration::from_secs(seconds as u64), model.server_arguments());
        soak::run(&Plan { model_arguments, duration, clients, seed })
    })
}
