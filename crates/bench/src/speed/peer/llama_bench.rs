//! llama.cpp's `llama-bench`.
//!
//! One process serves all the blocks of a workload, so that the model is loaded and a depth is read only once. It is
//! given the same test many times over, and is suspended between them while Rekindle has its turn.

use std::iter;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use rekindle_engine::{Device, Model};
use serde::Deserialize;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, Signal, System};

use super::{Peer, Process, Setting};
use crate::speed::workload::Dimensions;
use crate::speed::{Timer, Workload};

pub struct LlamaBench {
    program: PathBuf,
    gguf: PathBuf,
    settings: Vec<String>,
    /// From its latest answer.
    build: String,
}

/// The part of a line of `--output jsonl` that is used.
#[derive(Deserialize)]
struct Test {
    build_commit: String,
    backends: String,
    model_type: String,
    model_size: u64,
    n_threads: usize,
    n_prompt: usize,
    n_gen: usize,
    n_depth: usize,
    avg_ns: u64,
}

/// A workload's prompt tokens, generated tokens and depth, if `llama-bench` can do it.
fn sizes(workload: Workload) -> Option<[usize; 3]> {
    match workload {
        Workload::Prefill { tokens } => Some([tokens, 0, 0]),
        Workload::Decode { streams: 1, depth, tokens } => Some([0, tokens, depth]),
        Workload::Decode { .. } | Workload::Serve { .. } => None,
    }
}

impl LlamaBench {
    pub fn new(program: &Path, gguf: &Path, settings: &[String]) -> Result<Self> {
        ensure!(gguf.is_file(), "there is no GGUF file at {}", gguf.display());
        Ok(Self { program: program.into(), gguf: gguf.into(), settings: settings.into(), build: String::new() })
    }

    fn command(&self, warm_up: [usize; 3], timed: [usize; 3], setting: Setting) -> Command {
        let list = |size: usize| {
            let tests = iter::once(warm_up).chain(iter::repeat_n(timed, setting.schedule.runs()));
            tests.map(|test| test[size].to_string()).collect::<Vec<_>>().join(",")
        };
        let mut command = Command::new(&self.program);
        command.arg("-m").arg(&self.gguf).args(["-p", &list(0), "-n", &list(1), "-d", &timed[2].to_string()]);
        command.args(["-t", &setting.threads.to_string()]).args(&self.settings);
        // The delay comes before each test's clock starts, and is when the process is suspended.
        command.args(["-r", "1", "--delay", "1", "-o", "jsonl"]);
        if setting.model.placement.device == Device::Cpu {
            command.args(["-ngl", "0", "--no-op-offload", "1"]);
            // Its own warm-up reads the whole prompt before every test. That for decoding is one token, and stays.
            command.args((timed[0] > 0).then_some("--no-warmup"));
        }
        command
    }

    /// Refuses other weights, as far as their size shows it. A file may or may not repeat a tied head.
    fn check_weights(&self, test: &Test, model: &Model) -> Result<()> {
        let (storage, format) = (&model.storage, &model.storage.name);
        let head_bytes = Dimensions::of(model).head_weights * storage.bytes / model.config.parameters();
        let sizes = [storage.bytes, storage.bytes + head_bytes];
        ensure!(
            sizes.iter().any(|&size| (test.model_size as f64 / size as f64 - 1.0).abs() < 0.02),
            "{} holds {} ({}), but {} has {} in {format}; give both engines the same weights",
            self.gguf.display(),
            ByteSize(test.model_size),
            test.model_type,
            model.name,
            ByteSize(sizes[0] as u64)
        );
        Ok(())
    }
}

impl Peer for LlamaBench {
    fn name(&self) -> &str {
        "llama.cpp"
    }

    fn description(&self) -> String {
        format!("llama-bench {}{}", self.settings.join(" "), self.build)
    }

    fn goal(&self, workload: Workload, model: &Model) -> Option<f64> {
        let [short_prefill, long_prefill, decode, deep_decode] = match &*model.storage.name {
            "Q8_0" | "q8" => [3.0, 3.0, 1.3, 2.0],
            "Q4_K_M" => [2.0, 2.5, 1.3, 2.0],
            _ => [1.3, 2.0, 1.1, 1.8],
        };
        match workload {
            _ if model.placement.device != Device::Cpu => None,
            Workload::Prefill { tokens: 512 } => Some(short_prefill),
            Workload::Prefill { tokens: 4096 } => Some(long_prefill),
            Workload::Decode { streams: 1, depth: 0, .. } => Some(decode),
            Workload::Decode { streams: 1, depth: 4096, .. } => Some(deep_decode),
            _ => None,
        }
    }

    fn continuation(&mut self, _: &[u32], _: usize, _: &Model) -> Result<Option<String>> {
        Ok(None)
    }

    fn prepare<'a>(&'a mut self, workload: Workload, setting: Setting<'a>) -> Result<Option<Timer<'a>>> {
        let (Some(warm_up), Some(timed)) = (sizes(workload.warm_up(setting.model)), sizes(workload)) else {
            return Ok(None);
        };
        let mut process = Process::spawn(&mut self.command(warm_up, timed, setting))?;
        let test = next_test(&mut process, warm_up, setting.threads)?;
        self.check_weights(&test, setting.model)?;
        self.build = format!(", build {}, {}, {}", test.build_commit, test.backends, test.model_type);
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
fn next_test(process: &mut Process, sizes: [usize; 3], threads: usize) -> Result<Test> {
    let test: Test = process.read()?;
    signal(process, Signal::Stop)?;
    let (asked, ran) = ((sizes, threads), ([test.n_prompt, test.n_gen, test.n_depth], test.n_threads));
    ensure!(ran == asked, "llama-bench ran ([prompt, generated, depth], threads) = {ran:?} instead of {asked:?}");
    ensure!(test.avg_ns > 0, "llama-bench reported a time of zero");
    Ok(test)
}

/// A process that has ended needs no signal, and reading from it says what happened.
fn signal(process: &Process, signal: Signal) -> Result<()> {
    let (pid, mut system) = (Pid::from_u32(process.child.id()), System::new());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let supported = system.process(pid).is_none_or(|process| process.kill_with(signal).is_some());
    ensure!(supported, "this system cannot suspend llama-bench between blocks; compare with llama-server and --url");
    Ok(())
}
