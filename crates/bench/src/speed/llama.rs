//! What llama.cpp's programs have in common: the settings that make one an equal peer, and the check of its weights.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use rekindle_engine::Device;
use rekindle_kernels::KvFormat;
use rekindle_models::Checkpoint;

use super::machine::Machine;
use crate::process::with_huge_pages;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flavour {
    Bench,
    /// The `llama-bench` of ik_llama.cpp.
    IkBench,
    Server,
}

/// One of llama.cpp's programs, and the file that it is to run.
#[derive(Clone)]
pub struct LlamaProgram {
    pub flavour: Flavour,
    pub program: PathBuf,
    pub gguf: PathBuf,
    /// Further arguments, such as `-fa 0`.
    pub settings: Vec<String>,
}

/// An option's spellings, and its value. A switch has an empty one.
type Setting = (&'static [&'static str], String);

impl LlamaProgram {
    /// With the settings that `machine` calls for, where the user has not chosen others.
    pub(super) fn configured(&self, machine: &Machine) -> Result<Self> {
        ensure!(self.gguf.is_file(), "there is no GGUF file at {}", self.gguf.display());
        let help = Command::new(&self.program).arg("--help").output();
        let help = help.with_context(|| format!("cannot run {}", self.program.display()))?;
        Ok(self.with_defaults(self.equal_settings(machine, &String::from_utf8_lossy(&help.stdout))))
    }

    fn equal_settings(&self, machine: &Machine, help: &str) -> Vec<Setting> {
        let mut settings: Vec<Setting> = vec![(&["-t", "--threads"], machine.threads.to_string())];
        let mut set = |spellings, value: &str| settings.push((spellings, value.into()));
        set(&["-fa", "--flash-attn"], if self.flavour == Flavour::Server { "on" } else { "1" });
        // Mapped weights would lie in the page cache, which has no huge pages for them. Older builds have other options.
        if help.contains("--load-mode") {
            set(&["--load-mode", "-lm"], "none");
        } else if self.flavour == Flavour::Server {
            set(&["--no-mmap", "--mmap"], "");
        } else if help.contains("--mmap") {
            set(&["--mmap", "-mmp"], "0");
        }
        if machine.kv == KvFormat::Q8 {
            set(&["-ctk", "--cache-type-k"], "q8_0");
            set(&["-ctv", "--cache-type-v"], "q8_0");
        }
        set(&["-ngl", "--gpu-layers", "--n-gpu-layers"], if machine.is_gpu() { "999" } else { "0" });
        if machine.is_gpu() {
            // A GPU reads prompts faster in these batches than in the default 512 and 2,048.
            set(&["-ub", "--ubatch-size"], "2048");
            set(&["-b", "--batch-size"], "8192");
        }
        match machine.device {
            _ if self.flavour == Flavour::IkBench => {}
            // Naming it keeps a model off further GPUs, and makes a build without CUDA fail instead of using the CPU.
            Device::Cuda(ordinal) => set(&["-dev", "--device"], &format!("CUDA{ordinal}")),
            _ => set(&["-dev", "--device"], "none"),
        }
        settings
    }

    /// Adds those of the `defaults` that its settings do not name. To `llama-bench`, a repeated option means more tests.
    pub(super) fn with_defaults(&self, defaults: impl IntoIterator<Item = Setting>) -> Self {
        let is_chosen = |spellings: &[&str]| self.settings.iter().any(|word| spellings.contains(&word.as_str()));
        let missing = defaults.into_iter().filter(|(spellings, _)| !is_chosen(spellings));
        let words = missing.flat_map(|(spellings, value)| [spellings[0].into(), value]).filter(|word| !word.is_empty());
        Self { settings: self.settings.iter().cloned().chain(words).collect(), ..self.clone() }
    }

    pub(super) fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        with_huge_pages(&mut command).arg("-m").arg(&self.gguf).args(&self.settings);
        command
    }

    /// Refuses other weights than Rekindle's, as far as their `bytes` show it: a file may or may not repeat a tied head.
    pub(super) fn check_weights(&self, bytes: u64, machine: &Machine) -> Result<()> {
        let ours = &machine.weights;
        let is_near = |expected: usize| (bytes as f64 / expected as f64 - 1.0).abs() < 0.02;
        // llama.cpp also counts tensors that Rekindle counts otherwise or not at all, such as a multi-token head's.
        let is_same_to_rekindle = || {
            let file = Checkpoint::open(&self.gguf.to_string_lossy(), None);
            file.is_ok_and(|file| file.storage(file.stored_format()).bytes == ours.bytes)
        };
        ensure!(
            is_near(ours.bytes) || is_near(ours.bytes + ours.embedding_bytes) || is_same_to_rekindle(),
            "{} holds {}, but Rekindle has {} in {}; give both engines the same weights",
            self.gguf.display(),
            ByteSize(bytes),
            ByteSize(ours.bytes as u64),
            ours.name
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(flavour: Flavour, own: &str, machine: &Machine, help: &str) -> String {
        let settings = own.split_whitespace().map(String::from).collect();
        let program = LlamaProgram { flavour, program: PathBuf::new(), gguf: PathBuf::new(), settings };
        program.with_defaults(program.equal_settings(machine, help)).settings.join(" ")
    }

    #[test]
    fn a_peer_on_a_gpu_gets_all_layers_the_same_card_and_the_same_kv() {
        let mut machine = Machine::example(Device::Cuda(1), 0);
        machine.kv = KvFormat::Q8;
        assert_eq!(
            settings(Flavour::Server, "--ubatch-size 512", &machine, "-lm, --load-mode MODE"),
            "--ubatch-size 512 -t 6 -fa on --load-mode none -ctk q8_0 -ctv q8_0 -ngl 999 -b 8192 -dev CUDA1"
        );
    }

    #[test]
    fn a_file_is_the_same_weights_whatever_llama_cpp_counts_in_it() {
        let gguf = format!("{}/../../tests/fixtures/gguf/families/qwen3_5-Q8_0.gguf", env!("CARGO_MANIFEST_DIR"));
        let (file, mut machine) = (Checkpoint::open(&gguf, None).unwrap(), Machine::example(Device::Cpu, 0));
        let program =
            LlamaProgram { flavour: Flavour::Server, program: PathBuf::new(), gguf: gguf.into(), settings: Vec::new() };
        assert!(program.check_weights(131_584, &machine).is_err());
        machine.weights = file.storage(file.stored_format());
        program.check_weights(131_584, &machine).unwrap();
    }

    #[test]
    fn older_builds_read_their_weights_too() {
        let settings = |flavour| settings(flavour, "", &Machine::example(Device::Cpu, 0), "--mmap, --no-mmap");
        assert_eq!(settings(Flavour::Server), "-t 6 -fa on --no-mmap -ngl 0 -dev none");
        assert_eq!(settings(Flavour::IkBench), "-t 6 -fa 1 --mmap 0 -ngl 0");
    }
}
