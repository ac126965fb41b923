//! `rekindle bench speed`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{ArgGroup, ValueEnum};
use rekindle_bench::CommandLine;
use rekindle_bench::speed::{self, Flavour, GgufTimer, Kind, PeerSource, Plan};

use super::options::{MAX_TOKENS, ScheduleArgs, ServerArgs, count, peer_files};
use super::report::ReportArgs;
use crate::Draft;
use crate::cli::model_args::ModelArgs;
use crate::cli::overwrite::Inputs;
use crate::cli::wrong_call::WrongCall;

/// Time prefill and decoding against the hardware's ceilings, and against other engines
#[derive(clap::Args)]
pub struct Args {
    /// What to time [default: all; with no peer but --url, streams]
    #[arg(long, value_delimiter = ',', value_name = "WORK")]
    only: Vec<Kind>,
    /// Prompt lengths for prefill [default: 512,4096]
    #[arg(long, value_delimiter = ',', value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    lengths: Vec<usize>,
    /// Tokens read before decoding at depth [default: 4096]
    #[arg(long, value_delimiter = ',', value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    depths: Vec<usize>,
    /// Numbers of simultaneous streams [default: 1,2,4,8,16,32,64]
    #[arg(long, value_delimiter = ',', value_name = "N", value_parser = count(1, 4096))]
    streams: Vec<usize>,
    /// The length of each stream's prompt [default: 64]
    #[arg(long, value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    stream_prompt: Option<usize>,
    /// Tokens that each stream decodes while it is timed
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count(1, MAX_TOKENS))]
    tokens: usize,
    #[command(flatten)]
    schedule: ScheduleArgs,
    #[command(flatten)]
    peer: PeerArgs,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Peers", group = ArgGroup::new("gguf_timers").args(["llama_bench", "ik_llama_bench"]).multiple(true))]
struct PeerArgs {
    /// Compare prefill and one stream with llama.cpp's llama-bench
    #[arg(long, value_name = "PATH", requires = "gguf")]
    llama_bench: Option<PathBuf>,
    /// The same, with that of ik_llama.cpp
    #[arg(long, value_name = "PATH", requires = "gguf")]
    ik_llama_bench: Option<PathBuf>,
    /// The same weights, for either llama-bench
    #[arg(long, value_name = "FILE", requires = "gguf_timers")]
    gguf: Option<PathBuf>,
    /// Further arguments for llama.cpp's llama-bench, with one value each
    #[arg(long, value_name = "ARGS", default_value = "-fa 1", allow_hyphen_values = true, requires = "llama_bench")]
    llama_bench_args: String,
    /// The same for ik_llama.cpp's
    #[arg(
        long,
        value_name = "ARGS",
        default_value = "-fa 1 -rtr 1",
        allow_hyphen_values = true,
        requires = "ik_llama_bench"
    )]
    ik_llama_bench_args: String,
    #[command(flatten)]
    server: ServerArgs,
    /// Compare with a program that answers lines of JSON; takes the rest of the command line
    #[arg(long, value_names = ["PROGRAM", "ARG"], num_args = 1.., allow_hyphen_values = true)]
    peer_command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    if matches!(args.only[..], [Kind::Drafting]) && args.model.options().draft == Draft::Off {
        bail!(WrongCall("--only drafting has nothing to time with --draft off".to_owned()));
    }
    let inputs = Inputs::of_model(&args.model).and(&args.peer.gguf).and(peer_files(&args.peer.peer_command));
    let peers = args.peer.sources();
    let (plan, schedule) = (args.plan(&peers), args.schedule.schedule());
    args.report
        .publish("speed", &inputs, || speed::run(&args.model.open()?, &args.model.options(), &plan, schedule, &peers))
}

impl Args {
    fn plan(&self, peers: &[PeerSource]) -> Plan {
        let default = if matches!(peers, [PeerSource::Server(_)]) { &[Kind::Streams] } else { Kind::value_variants() };
        Plan {
            kinds: if self.only.is_empty() { default } else { &self.only }.to_vec(),
            lengths: self.lengths.clone(),
            depths: self.depths.clone(),
            streams: self.streams.clone(),
            stream_prompt: self.stream_prompt,
            tokens: self.tokens,
        }
    }
}

impl PeerArgs {
    fn sources(&self) -> Vec<PeerSource> {
        let timer = |flavour, program: &Option<PathBuf>, settings: &str| {
            let settings = settings.split_whitespace().map(String::from).collect();
            Some(PeerSource::LlamaBench(GgufTimer {
                flavour,
                program: program.clone()?,
                gguf: self.gguf.clone()?,
                settings,
            }))
        };
        let sources = [
            timer(Flavour::LlamaCpp, &self.llama_bench, &self.llama_bench_args),
            timer(Flavour::IkLlamaCpp, &self.ik_llama_bench, &self.ik_llama_bench_args),
            self.server.endpoint().map(PeerSource::Server),
            CommandLine::new(&self.peer_command).map(PeerSource::Command),
        ];
        sources.into_iter().flatten().collect()
    }
}
