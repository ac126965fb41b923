use clap::{CommandFactory, Parser};

use super::Cli;

/// `path` is the words that call `command`.
fn check_examples(command: &clap::Command, path: &str) {
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let examples: Vec<&str> = help.lines().map(str::trim).filter(|line| line.starts_with("rekindle ")).collect();
    assert!(examples.iter().any(|example| example.starts_with(path)), "`{path} --help` has no example");
    for example in examples {
        let words = shlex::split(example).unwrap().into_iter().take_while(|word| word != ">");
        assert_eq!(Cli::try_parse_from(words).err().map(|error| error.to_string()), None, "{example}");
    }
    command.get_subcommands().for_each(|inner| check_examples(inner, &format!("{path} {}", inner.get_name())));
}

#[test]
fn every_command_has_an_example_and_every_example_parses() {
    check_examples(&Cli::command(), "rekindle");
}
