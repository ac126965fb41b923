//! The `llama-bench` of llama.cpp, and that of ik_llama.cpp.

use std::iter;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Deserialize;
use sysinfo::Signal;

use super::contract::{Peer, Setting};
use crate::method::Timer;
use crate::process::JsonLines;
use crate::speed::bare::workload::Workload;
use crate::speed::llama::{Flavour, LlamaProgram};

pub struct LlamaBench {
    timer: LlamaProgram,
    /// Known after the first test.
    build: String,
}

/// A test's prompt tokens, generated tokens and depth.
type Sizes = [usize; 3];

/// The part of a test's JSON report that both programs give.
#[derive(Deserialize)]
struct Test {
    build_commit: String,
    model_type: String,
    model_size: u64,
    avg_ns: u64,
}

/// The part of a line of llama.cpp's `--output jsonl` that is used.
#[derive(Deserialize)]
struct Line {
    #[serde(flatten)]
    test: Test,
    n_prompt: usize,
    n_gen: usize,
    n_depth: usize,
}

/// `None` if `llama-bench` cannot do this work.
fn sizes(workload: Workload) -> Option<Sizes> {
    match workload {
        Workload::Prefill { tokens } => Some([tokens, 0, 0]),
        Workload::Decode { streams: 1, depth, tokens } => Some([0, tokens, depth]),
        Workload::Decode { .. } => None,
    }
}

impl LlamaBench {
    pub fn new(timer: LlamaProgram) -> Self {
        Self { timer, build: String::new() }
    }

    /// Runs each test that `tests` lists once.
    fn command(&self, tests: &str) -> Command {
        let mut command = self.timer.command();
        command.args(tests.split(' ')).args(["-r", "1"]);
        command
    }

    /// The test's time.
    fn accept(&mut self, test: Test, setting: Setting) -> Result<Duration> {
        self.timer.check_weights(test.model_size, setting.machine)?;
        ensure!(test.avg_ns > 0, "{} reported a time of zero", self.timer.program.display());
        self.build = format!(", build {}, {}", test.build_commit, test.model_type);
        Ok(Duration::from_nanos(test.avg_ns))
    }

    /// One process of llama.cpp serves all the blocks of a workload, so that the model is loaded and a depth is read
    /// only once. It is given the same test many times over, and is suspended between them while Rekindle has its turn.
    fn start_suspended<'a>(&'a mut self, warm_up: Sizes, timed: Sizes, setting: Setting<'a>) -> Result<Timer<'a>> {
        let list = |size: usize| {
            let tests = iter::once(warm_up).chain(iter::repeat_n(timed, setting.schedule.runs()));
            tests.map(|test| test[size].to_string()).collect::<Vec<_>>().join(",")
        };
        let mut command = self.command(&format!("-p {} -n {} -d {}", list(0), list(1), timed[2]));
        // The delay comes before each test's clock starts, and is when the process is suspended.
        command.args(["--delay", "1", "-o", "jsonl"]);
        if !setting.machine.is_gpu() {
            command.args(["--no-op-offload", "1"]);
            // Its own warm-up reads the whole prompt before every test. That for decoding is one token, and stays.
            command.args((timed[0] > 0).then_some("--no-warmup"));
        }
        let mut process = JsonLines::spawn(&mut command)?;
        self.accept(next_test(&mut process, warm_up)?, setting)?;
        Ok(Box::new(move || {
            let resumed = Instant::now();
            signal(&process, Signal::Continue)?;
            let time = self.accept(next_test(&mut process, timed)?, setting)?;
            ensure!(time <= resumed.elapsed(), "llama-bench's clock ran while it was suspended; use a quieter machine");
            Ok(time)
        }))
    }

    /// ik_llama.cpp cannot wait between tests, so each run is a process. That touches the weights with one token before
    /// its clock starts.
    fn run_once(&mut self, [prompt, generated, depth]: Sizes, setting: Setting) -> Result<Duration> {
        let test = match depth {
            0 => format!("-p {prompt} -n {generated}"),
            _ => format!("-p 0 -n 0 -gp {depth},{generated}"),
        };
        let [test]: [Test; 1] = JsonLines::spawn(self.command(&test).args(["-o", "json"]))?.read_to_end()?;
        self.accept(test, setting)
    }
}

impl Peer for LlamaBench {
    fn name(&self) -> &str {
        if self.timer.flavour == Flavour::IkBench { "ik_llama.cpp" } else { "llama.cpp" }
    }

    fn description(&self) -> String {
        format!("llama-bench {}{}", self.timer.settings.join(" "), self.build)
    }

    fn prepare<'a>(&'a mut self, workload: Workload, setting: Setting<'a>) -> Result<Option<Timer<'a>>> {
        let Some((warm_up, timed)) = sizes(workload.warm_up(setting.model)).zip(sizes(workload)) else {
            return Ok(None);
        };
        Ok(Some(match self.timer.flavour {
            Flavour::IkBench => Box::new(move || self.run_once(timed, setting)),
            _ => self.start_suspended(warm_up, timed, setting)?,
        }))
    }
}

/// Waits for the test under way, and suspends the process.
fn next_test(process: &mut JsonLines, asked: Sizes) -> Result<Test> {
    let Line { test, n_prompt, n_gen, n_depth } = process.read()?;
    signal(process, Signal::Stop)?;
    let ran = [n_prompt, n_gen, n_depth];
    ensure!(ran == asked, "llama-bench ran [prompt, generated, depth] = {ran:?} instead of {asked:?}");
    Ok(test)
}

fn signal(process: &JsonLines, signal: Signal) -> Result<()> {
    let supported = process.child.signal(signal);
    ensure!(supported, "this system cannot suspend llama-bench between blocks; compare with --llama-server");
    Ok(())
}
