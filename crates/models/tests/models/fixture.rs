//! The committed checkpoints, and scratch copies of them to edit.

use std::path::{Path, PathBuf};
use std::{env, fs};

use rekindle_kernels::Limits;
use rekindle_kernels::cpu::Cpu;
use rekindle_models::{Checkpoint, Decoder, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

use crate::sequence::Sequence;

pub const FAMILIES: [&str; 4] = ["llama", "qwen2", "qwen3", "mistral"];
pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Found from the working directory, so that a test binary also runs in a checkout on another machine.
pub fn path(name: &str) -> PathBuf {
    let here = env::current_dir().unwrap();
    let folder = here.ancestors().map(|folder| folder.join("tests/fixtures")).find(|folder| folder.is_dir());
    folder.expect("run the tests inside the repository").join(name)
}

/// What the folder `name` holds, in order of name.
pub fn list(name: &str) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(path(name)).unwrap().map(|entry| entry.unwrap().path()));
    assert!(!paths.is_empty(), "{name} is empty");
    paths.sort();
    paths
}

pub fn family_ggufs() -> impl Iterator<Item = PathBuf> {
    list("gguf/families").into_iter().filter(|path| path.extension().unwrap() == "gguf")
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> T {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn open_folder(folder: &Path) -> Result<Checkpoint> {
    Checkpoint::open(folder.to_str().unwrap(), None)
}

pub fn open(family: &str) -> Checkpoint {
    open_folder(&path(family)).unwrap()
}

/// Downloads it if the Hugging Face cache lacks it.
pub fn smollm2() -> Checkpoint {
    Checkpoint::open(SMOLLM2, None).unwrap()
}

/// Each fixture and SmolLM2, with what transformers made of it.
pub fn all_with_expected() -> Vec<(Checkpoint, Value)> {
    let tiny = FAMILIES.map(|family| (open(family), read_json(&path(family).join("expected.json"))));
    tiny.into_iter().chain([(smollm2(), read_json(&path("smollm2-135m.json")))]).collect()
}

/// Loads the weights on the CPU, and runs one step.
pub fn compute_one_token(checkpoint: &Checkpoint) -> Result<()> {
    let mut cpu = Cpu::new(checkpoint.stored_format(), Some(1))?;
    let limits = Limits { rows: 1, outputs: 1, context: 1 };
    let mut decoder = Decoder::load(&mut cpu, checkpoint, limits)?;
    let mut sequence = Sequence::new(&mut cpu, checkpoint.spec(), limits)?;
    sequence.step(&mut cpu, &mut decoder, &sequence.batch(&[0], 0, 1)).map(drop)
}

pub struct Scratch(TempDir);

impl Scratch {
    pub fn of(family: &str) -> Self {
        let copy = Self(TempDir::new().unwrap());
        for entry in fs::read_dir(path(family)).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), copy.0.path().join(entry.file_name())).unwrap();
        }
        copy
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn edit(self, file: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.file(file)).unwrap_or_default();
        edit(&mut bytes);
        fs::create_dir_all(self.file(file).parent().unwrap()).unwrap();
        fs::write(self.file(file), bytes).unwrap();
        self
    }

    pub fn edit_json(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        self.edit(file, |bytes| {
            let mut value = serde_json::from_slice(bytes).unwrap();
            edit(&mut value);
            *bytes = value.to_string().into();
        })
    }

    /// Sets the given `fields` of a JSON file.
    pub fn set(self, file: &str, fields: Value) -> Self {
        self.edit_json(file, |value| value.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone()))
    }

    pub fn without(self, file: &str) -> Self {
        fs::remove_file(self.file(file)).unwrap();
        self
    }

    pub fn open(&self) -> Result<Checkpoint> {
        open_folder(self.0.path())
    }
}

/// Asserts that `message` is one line that holds all `parts`.
#[track_caller]
pub fn assert_says(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    assert!(!message.contains('\n') && parts.iter().all(|part| message.contains(part)), "{message:?} lacks {parts:?}");
}
