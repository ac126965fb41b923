//! The command line. Results go to standard output; progress, logs and errors go to standard error.

// Those macros panic on a full disk. `stdio` has what takes their place.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod ask;
mod bench;
mod cache;
mod chat;
mod completions;
mod decide;
mod destination;
mod documents;
mod editor;
mod encoding;
mod extract;
mod input;
mod inspect;
mod logging;
mod model_args;
mod output;
mod overwrite;
mod pack;
mod progress;
mod reply_args;
mod sender;
mod serve;
mod stderr;
mod stdio;
mod store_args;
#[cfg(test)]
mod tests;
mod values;
mod wrong_call;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use rekindle_documents::{WORKER_COMMAND, run_worker};
use wrong_call::WrongCall;

/// An exact LLM inference engine for work that returns to the same context.
#[derive(Parser)]
#[command(name = "rekindle", version)]
#[command(after_help = "Examples:\n  rekindle ask handbook.md \"How many days of leave do I get?\"\n  rekindle serve")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Ask(ask::Args),
    Chat(chat::Args),
    Serve(serve::Args),
    Pack(pack::Args),
    Inspect(inspect::Args),
    Extract(extract::Args),
    Decide(decide::Args),
    Calibrate(decide::calibrate::Args),
    Cache(cache::Args),
    Bench(bench::Args),
    Completions(completions::Args),
}

/// A variable that is empty counts as unset. Compose files and service units leave many that way.
fn without_empty_variables(command: clap::Command) -> clap::Command {
    let unbind = |arg: clap::Arg| match arg.get_env().and_then(env::var_os) {
        Some(value) if value.is_empty() => arg.env(None),
        _ => arg,
    };
    command.mut_args(unbind).mut_subcommands(without_empty_variables)
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let status = match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<stdio::ReaderClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            stdio::message(format_args!("error: {error:#}"));
            ExitCode::from(if error.is::<WrongCall>() { 2 } else { 1 })
        }
    };
    stderr::flush_queue();
    status
}

fn run() -> Result<()> {
    // It is no part of the interface, so neither the help nor the shells' completions know it.
    if let [_, command, extension] = &Vec::from_iter(env::args_os())[..]
        && command == WORKER_COMMAND
    {
        return Ok(run_worker(&extension.to_string_lossy())?);
    }
    rekindle_kernels::return_large_buffers();
    stdio::survive_file_size_limit()?;
    let matches = match without_empty_variables(Cli::command()).try_get_matches() {
        Ok(matches) => matches,
        Err(refusal) if refusal.use_stderr() => refusal.exit(),
        // For --help and --version, clap itself would exit with 0 even if it could not print them.
        Err(help) => return stdio::stdout_outcome(help.print().and_then(|()| io::stdout().flush())),
    };
    let Cli { command } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    logging::init();

    match command {
        Command::Ask(args) => ask::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Pack(args) => pack::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Extract(args) => extract::run(args),
        Command::Decide(args) => decide::run(args),
        Command::Calibrate(args) => decide::calibrate::run(args),
        Command::Cache(args) => cache::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Completions(args) => completions::run(args, Cli::command()),
    }
}
