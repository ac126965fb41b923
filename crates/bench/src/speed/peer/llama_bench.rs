//! llama.cpp's `llama-bench`.
//!
//! One process serves all the blocks of a workload, so that the model is loaded and a depth is read only once. It is
//! given the same test many times over, and is suspended between them while Rekindle has its turn.

use std::iter;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rekindle_engine::{Device, Model};
use serde::Deserialize;
use sysinfo::Signal;

use super::gguf::{GgufTimer, Test, sizes};
use super::{Peer, Setting};
use crate::process::JsonLines;
use crate::speed::{Timer, Workload};

pub struct LlamaBench {
    timer: GgufTimer,
    latest: Option<Test>,
}

/// The part of a line of `--output jsonl` that is used.
#[derive(Deserialize)]
struct Line {
    #[serde(flatten)]
    test: Test,
    n_threads: usize,
    n_prompt: usize,
    n_gen: usize,
    n_depth: usize,
}

impl LlamaBench {
    pub fn new(timer: &GgufTimer) -> Result<Self> {
        Ok(Self { timer: timer.checked()?, latest: None })
    }

    fn command(&self, warm_up: [usize; 3], timed: [usize; 3], setting: Setting) -> Command {
        let list = |size: usize| {
            let tests = iter::once(warm_up).chain(iter::repeat_n(timed, setting.schedule.runs()));
            tests.map(|test| test[size].to_string()).collect::<Vec<_>>().join(",")
        };
        let mut command = self.timer.command(&["-p", &list(0), "-n", &list(1), "-d", &timed[2].to_string()], setting);
        // The delay comes before each test's clock starts, and is when the process is suspended.
        command.args(["--delay", "1", "-o", "jsonl"]);
        if setting.model.placement.device == Device::Cpu {
            command.args(["--no-op-offload", "1"]);
            // Its own warm-up reads the whole prompt before every test. That for decoding is one token, and stays.
            command.args((timed[0] > 0).then_some("--no-warmup"));
        }
        command
    }
}

impl Peer for LlamaBench {
    fn name(&self) -> &str {
        "llama.cpp"
    }

    fn description(&self) -> String {
        self.timer.describe(self.latest.as_ref())
    }

    fn continuation(&mut self, _: &[u32], _: usize, _: &Model) -> Result<Option<String>> {
        Ok(None)
    }

    fn prepare<'a>(&'a mut self, workload: Workload, setting: Setting<'a>) -> Result<Option<Timer<'a>>> {
        let (Some(warm_up), Some(timed)) = (sizes(workload.warm_up(setting.model)), sizes(workload)) else {
            return Ok(None);
        };
        let mut process = JsonLines::spawn(&mut self.command(warm_up, timed, setting))?;
        let test = next_test(&mut process, warm_up, setting.threads)?;
        self.timer.check_weights(&test, setting.model)?;
        self.latest = Some(test);
        Ok(Some(Box::new(move || {
            let resumed = Instant::now();
            signal(&process, Signal::Continue)?;
            let time = Duration::from_nanos(next_test(&mut process, timed, setting.threads)?.avg_ns);
            ensure!(time <= resumed.elapsed(), "llama-bench's clock ran while it was suspended; use a quieter machine");
            Ok(time)
        })))
    }
}

/// Waits for the test under way, and suspends the process.
fn next_test(process: &mut JsonLines, sizes: [usize; 3], threads: usize) -> Result<Test> {
    let Line { test, n_threads, n_prompt, n_gen, n_depth } = process.read()?;
    signal(process, Signal::Stop)?;
    let (asked, ran) = ((sizes, threads), ([n_prompt, n_gen, n_depth], n_threads));
    ensure!(ran == asked, "llama-bench ran ([prompt, generated, depth], threads) = {ran:?} instead of {asked:?}");
    ensure!(test.avg_ns > 0, "llama-bench reported a time of zero");
    Ok(test)
}

fn signal(process: &JsonLines, signal: Signal) -> Result<()> {
    let supported = process.child.signal(signal);
    ensure!(supported, "this system cannot suspend llama-bench between blocks; compare with llama-server and --url");
    Ok(())
}
