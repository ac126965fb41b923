//! A child that prints lines of JSON, unasked or one for each line that it is sent.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::child::{Child, with_huge_pages};

/// No answer that is expected comes near this.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// A peer that speaks the protocol of `docs/measuring.md`.
pub struct CommandLine {
    program: OsString,
    arguments: Vec<OsString>,
}

#[derive(Deserialize)]
pub(crate) struct Identity {
    pub name: String,
    pub description: String,
}

impl CommandLine {
    /// `None` if there are no words.
    pub fn new(words: &[OsString]) -> Option<Self> {
        words.split_first().map(|(program, arguments)| Self { program: program.clone(), arguments: arguments.into() })
    }

    pub(crate) fn start(&self) -> Result<(JsonLines, Identity)> {
        let mut process = JsonLines::spawn(with_huge_pages(Command::new(&self.program).args(&self.arguments)))?;
        let identity = process.ask(json!({ "work": "describe" }))?;
        Ok((process, identity))
    }
}

/// It shares our standard error.
pub(crate) struct JsonLines {
    pub child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    program: String,
}

impl JsonLines {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let child = Child::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let (input, output) = child.take_pipes().expect("both were piped");
        Ok(Self { child, input, output: BufReader::new(output), program: command.get_program().display().to_string() })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: impl Serialize) -> Result<T> {
        let line = serde_json::to_string(&request)? + "\n";
        ensure!(self.input.write_all(line.as_bytes()).is_ok(), self.ended());
        self.read()
    }

    pub fn read<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        ensure!(self.output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0, self.ended());
        let (program, shown) = (&self.program, String::from_utf8_lossy(line.trim_ascii()));
        serde_json::from_slice(&line).with_context(|| format!("{program} gave the unexpected answer `{shown:.200}`"))
    }

    /// All that it prints, as one value of any number of lines.
    pub fn read_to_end<T: DeserializeOwned>(&mut self) -> Result<T> {
        let output = self.output.by_ref().take(MAX_LINE_BYTES);
        serde_json::from_reader(output).with_context(|| self.ended())
    }

    /// Refuses a reported time that is not above zero.
    pub fn duration(&self, seconds: f64) -> Result<Duration> {
        let time = Duration::try_from_secs_f64(seconds).ok().filter(|time| !time.is_zero());
        time.with_context(|| format!("{} reported a time of {seconds} seconds", self.program))
    }

    fn ended(&self) -> String {
        format!("{} ended without an answer; see its messages above", self.program)
    }
}
