//! `rekindle bench tiers`.

use anyhow::Result;
use clap::ValueEnum;
use rekindle_bench::tiers::{self, Mode, Plan};
use rekindle_engine::TierOptions;

use super::options::{MAX_TOKENS, ServerArgs, count};
use super::report::ReportArgs;
use crate::cli::model_args::ModelArgs;
use crate::cli::overwrite::Inputs;
use crate::cli::wrong_call::WrongCall;

/// Time the first token with the prompt in each cache tier, and cold
#[derive(clap::Args)]
pub struct Args {
    /// The tiers to serve from [default: all that are on; with --url, device,host]
    #[arg(long, value_delimiter = ',', value_name = "TIER")]
    tiers: Vec<Mode>,
    /// Prompt lengths [default: the powers of two from 1024 to 65536 that fit the context]
    #[arg(long, value_delimiter = ',', value_name = "TOKENS", value_parser = count(2, MAX_TOKENS))]
    lengths: Vec<usize>,
    /// Prompts of each length, rounded up to an even number; an interval takes 4
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count(2, 200))]
    prompts: usize,
    /// Tokens in each reply, which are compared with the cold run's
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count(1, 1024))]
    tokens: usize,
    /// Do not measure what writing the tiers costs, which takes a second engine and doubles the cold runs
    #[arg(long)]
    no_write_cost: bool,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let options = args.model.options();
    let modes = args.modes(&options.tiers)?;
    let plan = Plan { modes, lengths: args.lengths.clone(), repetitions: args.prompts, tokens: args.tokens };
    args.report.publish("tiers", &Inputs::of_model(&args.model), || match args.server.endpoint() {
        Some(endpoint) => tiers::run_against(&endpoint, &plan),
        None => tiers::run(&args.model.open()?, &options, &args.model.server_arguments(), &plan),
    })
}

impl Args {
    fn modes(&self, options: &TierOptions) -> Result<Vec<Mode>, WrongCall> {
        let mut modes = self.tiers.clone();
        if self.server.url.is_some() {
            return match modes.iter().filter(|mode| mode.is_lower_tier()).count() {
                _ if modes.is_empty() => Ok(vec![Mode::Device, Mode::Host]),
                0 | 1 => Ok(modes),
                _ => {
                    Err(WrongCall("only a server's nearest lower tier can serve; name just that one in --tiers".into()))
                }
            };
        }
        let is_on = |mode: &Mode| match mode {
            Mode::Host => options.host_bytes != Some(0),
            Mode::Disk => options.disk_bytes != Some(0),
            Mode::Remote => options.remote.is_some(),
            _ => true,
        };
        if let Some(off) = modes.iter().find(|mode| !is_on(mode)) {
            return Err(WrongCall(format!("the {off} tier is off; set --cache-{off}, or leave it out of --tiers")));
        }
        if modes.is_empty() {
            modes.extend(Mode::value_variants().iter().copied().filter(is_on));
        }
        modes.extend((!self.no_write_cost).then_some(Mode::ColdNoTiers));
        Ok(modes)
    }
}
