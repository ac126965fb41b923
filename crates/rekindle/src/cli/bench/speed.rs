//! `rekindle bench speed`.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ArgGroup;
use rekindle_bench::CommandLine;
use rekindle_bench::speed::{self, Flavour, Kind, LlamaProgram, Peers, Plan, Setup};

use super::options::{MAX_TOKENS, ScheduleArgs, ServerArgs, count, peer_files};
use super::report::ReportArgs;
use crate::Draft;
use crate::cli::model_args::ModelArgs;
use crate::cli::overwrite::Inputs;
use crate::cli::wrong_call::WrongCall;

/// Time the bare engine and the server against the hardware's ceilings, and against other engines
///
/// Default sizes are given for a CPU, and then for a GPU. They shrink to fit the model and the memory.
#[derive(clap::Args)]
pub struct Args {
    /// What to time [default: all; with no peer but --url, streams]
    #[arg(long, value_delimiter = ',', value_name = "WORK")]
    only: Vec<Kind>,
    /// Prompt lengths for prefill [default: 512,4096; 512,8192], and the longest for first-token [256; 3072]
    #[arg(long, value_delimiter = ',', value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    lengths: Vec<usize>,
    /// Tokens read before decoding, for depth, served-depth and deep-streams [default: 4096; 32768]
    #[arg(long, value_delimiter = ',', value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    depths: Vec<usize>,
    /// Numbers of simultaneous streams [default: 1,2,4,8,16,32,64; 8,32,64], also for sampling [8], clients and prefix [16; 32]
    #[arg(long, value_delimiter = ',', value_name = "N", value_parser = count(1, 4096))]
    streams: Vec<usize>,
    /// The number of streams for deep-streams [default: 4; 8]
    #[arg(long, value_name = "N", value_parser = count(1, 4096))]
    deep_streams: Option<usize>,
    /// The length of each stream's own prompt [default: 64], also for clients [64; 1024], sampling and prefix [8; 64]
    #[arg(long, value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    stream_prompt: Option<usize>,
    /// The length of the prefix that streams share [default: 2048; 16384]
    #[arg(long, value_name = "TOKENS", value_parser = count(1, MAX_TOKENS))]
    prefix: Option<usize>,
    /// Tokens that each stream decodes while it is timed [default: 32; 128]
    #[arg(long, value_name = "N", value_parser = count(1, MAX_TOKENS))]
    tokens: Option<usize>,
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
#[command(next_help_heading = "Peers")]
#[command(group = ArgGroup::new("gguf_peers").args(["llama_bench", "ik_llama_bench", "llama_server"]).multiple(true))]
struct PeerArgs {
    /// Compare the bare engine's prefill and one stream with llama.cpp's llama-bench
    #[arg(long, value_name = "PATH", requires = "gguf")]
    llama_bench: Option<PathBuf>,
    /// The same, with that of ik_llama.cpp
    #[arg(long, value_name = "PATH", requires = "gguf")]
    ik_llama_bench: Option<PathBuf>,
    /// Compare the served work with llama.cpp's llama-server, which is started with the slots that the work needs
    #[arg(long, value_name = "PATH", requires = "gguf")]
    llama_server: Option<PathBuf>,
    /// The same weights, for any of these three
    #[arg(long, value_name = "FILE", requires = "gguf_peers")]
    gguf: Option<PathBuf>,
    /// Arguments for llama.cpp's llama-bench, with one value each; they take the place of the benchmark's own choices
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true, requires = "llama_bench")]
    llama_bench_args: Option<String>,
    /// The same for ik_llama.cpp's
    #[arg(
        long,
        value_name = "ARGS",
        default_value = "-rtr 1",
        allow_hyphen_values = true,
        requires = "ik_llama_bench"
    )]
    ik_llama_bench_args: Option<String>,
    /// The same for llama-server
    #[arg(long, value_name = "ARGS", allow_hyphen_values = true, requires = "llama_server")]
    llama_server_args: Option<String>,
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
    let peers = args.peer.peers();
    let (plan, schedule) = (&args.plan(&peers), args.schedule.schedule());
    args.report.publish_as_it_goes("speed", &inputs, |keep| {
        let (checkpoint, options) = (&args.model.open()?, &args.model.options());
        let model_arguments = &args.model.server_arguments();
        speed::run(&Setup { checkpoint, options, model_arguments, plan, schedule, peers: &peers }, keep)
    })
}

impl Args {
    fn plan(&self, peers: &Peers) -> Plan {
        let has_other_peers = self.peer.gguf.is_some() || peers.command.is_some();
        let default: &[Kind] = if peers.running_server.is_some() && !has_other_peers {
            &[Kind::Streams]
        } else {
            &[Kind::Bare, Kind::Served]
        };
        Plan {
            kinds: if self.only.is_empty() { default } else { &self.only }.to_vec(),
            lengths: self.lengths.clone(),
            depths: self.depths.clone(),
            streams: self.streams.clone(),
            deep_streams: self.deep_streams,
            stream_prompt: self.stream_prompt,
            prefix: self.prefix,
            tokens: self.tokens,
        }
    }
}

impl PeerArgs {
    fn peers(&self) -> Peers {
        let llama = |flavour, program: &Option<PathBuf>, settings: &Option<String>| {
            let settings = settings.iter().flat_map(|words| words.split_whitespace()).map(String::from).collect();
            Some(LlamaProgram { flavour, program: program.clone()?, gguf: self.gguf.clone()?, settings })
        };
        let llama_benches = [
            llama(Flavour::Bench, &self.llama_bench, &self.llama_bench_args),
            llama(Flavour::IkBench, &self.ik_llama_bench, &self.ik_llama_bench_args),
        ];
        Peers {
            llama_benches: llama_benches.into_iter().flatten().collect(),
            command: CommandLine::new(&self.peer_command),
            llama_server: llama(Flavour::Server, &self.llama_server, &self.llama_server_args),
            running_server: self.server.endpoint(),
        }
    }
}
