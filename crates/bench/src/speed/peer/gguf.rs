//! What the `llama-bench` of llama.cpp and that of ik_llama.cpp have in common.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use rekindle_engine::{Device, Model};
use serde::Deserialize;

use super::Setting;
use crate::speed::Workload;

/// A program that times a GGUF file.
#[derive(Clone)]
pub struct GgufTimer {
    pub program: PathBuf,
    pub gguf: PathBuf,
    /// Further arguments, such as `-fa 0`.
    pub settings: Vec<String>,
}

/// The part of a test's JSON report that both programs give.
#[derive(Deserialize)]
pub(super) struct Test {
    build_commit: String,
    model_type: String,
    model_size: u64,
    pub avg_ns: u64,
}

/// A workload's prompt tokens, generated tokens and depth, if `llama-bench` can do it.
pub(super) fn sizes(workload: Workload) -> Option<[usize; 3]> {
    match workload {
        Workload::Prefill { tokens } => Some([tokens, 0, 0]),
        Workload::Decode { streams: 1, depth, tokens } => Some([0, tokens, depth]),
        Workload::Decode { .. } | Workload::Serve { .. } => None,
    }
}

impl GgufTimer {
    pub(super) fn checked(&self) -> Result<Self> {
        ensure!(self.gguf.is_file(), "there is no GGUF file at {}", self.gguf.display());
        Ok(self.clone())
    }

    /// Runs each test that `sizes` list once, where Rekindle runs.
    pub(super) fn command(&self, sizes: &[&str], setting: Setting) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("-m").arg(&self.gguf).args(sizes).args(["-t", &setting.threads.to_string()]);
        command.args(&self.settings).args(["-r", "1"]);
        if setting.model.placement.device == Device::Cpu {
            command.args(["-ngl", "0"]);
        }
        command
    }

    pub(super) fn describe(&self, latest: Option<&Test>) -> String {
        let build = latest.map(|test| format!(", build {}, {}", test.build_commit, test.model_type));
        format!("llama-bench {}{}", self.settings.join(" "), build.unwrap_or_default())
    }

    /// Refuses other weights, as far as their size shows it. A file may or may not repeat a tied head.
    pub(super) fn check_weights(&self, test: &Test, model: &Model) -> Result<()> {
        let (storage, format) = (&model.storage, &model.storage.name);
        let sizes = [storage.bytes, storage.bytes + storage.embedding_bytes];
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
