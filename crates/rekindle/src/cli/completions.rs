//! `rekindle completions`

use clap_complete::Shell;

use super::stdio;

/// Print the script that makes a shell complete Rekindle's commands and options
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  rekindle completions bash > ~/.local/share/bash-completion/completions/rekindle\n  \
    rekindle completions zsh > ~/.zfunc/_rekindle\n  \
    rekindle completions fish > ~/.config/fish/completions/rekindle.fish"
)]
pub struct Args {
    /// The shell that will read it
    shell: Shell,
}

pub fn run(args: Args, mut command: clap::Command) -> anyhow::Result<()> {
    // The generator panics if a write fails, as into a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "rekindle", &mut script);
    stdio::print(script)
}
