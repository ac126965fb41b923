use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rekindle_decide::{Answer, Decider, EncoderEngine, Job, Questions, Result, State};
use rekindle_engine::{Device, Engine, Options};
use rekindle_models::{Checkpoint, EncoderCheckpoint};
use serde_json::Value;
use tempfile::TempDir;

/// Found from the working directory, so that a test binary can be copied to a machine with a GPU.
pub fn fixture(name: &str) -> PathBuf {
    let here = std::env::current_dir().unwrap();
    let mut places = here.ancestors().map(|folder| folder.join("tests/fixtures").join(name));
    places.find(|path| path.exists()).expect("tests run inside the repository")
}

/// A copy of a fixture in which one JSON file has another value at `pointer`.
pub fn edited(name: &str, file: &str, pointer: &str, value: Value) -> TempDir {
    fn copy(from: &Path, to: &Path) {
        if from.is_file() {
            return fs::write(to, fs::read(from).unwrap()).unwrap();
        }
        fs::create_dir_all(to).unwrap();
        fs::read_dir(from).unwrap().flatten().for_each(|entry| copy(&entry.path(), &to.join(entry.file_name())));
    }
    let folder = tempfile::tempdir().unwrap();
    copy(&fixture(name), folder.path());
    let mut settings = read_json(&folder.path().join(file));
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    settings.pointer_mut(parent).unwrap()[key] = value;
    fs::write(folder.path().join(file), settings.to_string()).unwrap();
    folder
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn on(device: Device) -> Options {
    Options { device, cache_bytes: Some(64 << 20), ..Options::default() }
}

pub fn load(folder: &Path, options: &Options) -> Decider {
    let name = folder.to_str().unwrap();
    match EncoderCheckpoint::open(name, None).unwrap() {
        Some(checkpoint) => EncoderEngine::load(Arc::new(checkpoint), options).unwrap().into(),
        None => Engine::load(&Checkpoint::open(name, None).unwrap(), options).unwrap().into(),
    }
}

pub fn on_cpu(name: &str) -> Decider {
    load(&fixture(name), &on(Device::Cpu))
}

pub fn job(decider: &Decider, state: &Value, questions: &Value, rotations: bool) -> Result<Job> {
    decider.prepare(Questions::parse(&questions.to_string())?, rotations)?.job(State::Content(state, None))
}

pub fn finish(decider: &Decider, job: Job) -> Vec<Answer> {
    decider.start(vec![job]).unwrap().remove(0).wait().unwrap().answers
}

pub fn decide(decider: &Decider, state: &Value, questions: &Value) -> Vec<Answer> {
    finish(decider, job(decider, state, questions, false).unwrap())
}

pub fn largest_difference(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max)
}
