//! `rekindle bench batching`.

use std::ffi::OsString;

use anyhow::Result;
use rekindle_bench::CommandLine;
use rekindle_bench::batching::{self, PeerSource, Plan, Point};

use super::options::{ScheduleArgs, ServerArgs, count, peer_files};
use super::report::ReportArgs;
use crate::cli::model_args::ModelArgs;
use crate::cli::overwrite::Inputs;

/// Time typed decisions in batches of 8 and packed, and check that batching changes no answer
#[derive(clap::Args)]
pub struct Args {
    /// Such as choice-l256-q8 or multicontext-choice-32 [default: eight for an encoder; noul-l512-q16 for a chat model]
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    points: Vec<Point>,
    /// Questions of each type that are also checked, alone against packed and in 16 bits against f32
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count(0, 1024))]
    checked: usize,
    #[command(flatten)]
    server: ServerArgs,
    /// Compare an encoder with a program that answers lines of JSON; takes the rest of the command line
    #[arg(long, value_names = ["PROGRAM", "ARG"], num_args = 1.., allow_hyphen_values = true, conflicts_with = "url")]
    peer_command: Vec<OsString>,
    #[command(flatten)]
    schedule: ScheduleArgs,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let command = CommandLine::new(&args.peer_command).map(PeerSource::Command);
    let plan = Plan {
        points: args.points,
        checked_questions: args.checked,
        schedule: args.schedule.schedule(),
        peer: command.or(args.server.endpoint().map(PeerSource::Server)),
    };
    let inputs = Inputs::of_model(&args.model).and(peer_files(&args.peer_command));
    let load = |options: &_| args.model.load_decider(options);
    args.report.publish("batching", &inputs, || batching::run(load, &args.model.options(), plan))
}
