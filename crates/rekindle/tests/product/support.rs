use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rekindle_engine::{Completion, Device, Engine, Options, Request, Sampling};
use rekindle_models::Checkpoint;
use serde_json::Value;
use tempfile::TempDir;

/// Found from the working directory, so that a test binary can be copied to a machine with a GPU.
pub fn fixture(name: &str) -> String {
    let here = std::env::current_dir().unwrap();
    let mut places = here.ancestors().map(|folder| folder.join("tests/fixtures").join(name));
    places.find(|path| path.exists()).expect("tests run inside the repository").display().to_string()
}

/// A copy of a fixture for a test to edit.
pub fn copy_of(name: &str) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    copy_into(name, copy.path());
    copy
}

fn copy_into(name: &str, folder: &Path) {
    for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap).filter(|file| file.path().is_file()) {
        fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
}

/// Changes the bytes of one tensor in a checkpoint of a single file.
pub fn edit_tensor(checkpoint: &Path, tensor: &str, edit: impl FnOnce(&mut [u8])) {
    let path = checkpoint.join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
    let [start, end] = [0, 1].map(|side| data + header[tensor]["data_offsets"][side].as_u64().unwrap() as usize);
    edit(&mut bytes[start..end]);
    fs::write(path, bytes).unwrap();
}

pub fn on(device: Device) -> Options {
    Options { device, cache_bytes: Some(64 << 20), ..Options::default() }
}

pub fn engine(model: &str, options: &Options) -> Engine {
    Engine::load(&Checkpoint::open(model, None).unwrap(), options).unwrap()
}

/// Token ids below 400, which no fixture uses for special tokens.
pub fn tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(10..400)).collect()
}

/// An odd `seed` samples with it, and an even one is greedy.
pub fn request(prompt: Vec<u32>, max_tokens: usize, seed: u64) -> Request {
    let seeded = Sampling { temperature: 0.9, top_p: 0.95, seed: Some(seed), ..Sampling::default() };
    let sampling = if seed % 2 == 1 { seeded } else { Sampling::default() };
    Request { max_tokens: Some(max_tokens), ignore_eos: true, logprobs: Some(3), sampling, ..Request::new(prompt) }
}

/// Every token id and log-probability bit of a reply.
pub fn bits(completion: &Completion) -> Vec<u32> {
    let mut bits = Vec::new();
    for token in &completion.tokens {
        let logprobs = token.logprobs.as_ref().unwrap();
        bits.extend([token.id, logprobs.chosen.to_bits()]);
        bits.extend(logprobs.top.iter().flat_map(|&(id, logprob)| [id, logprob.to_bits()]));
    }
    bits
}

pub fn complete(engine: &Engine, request: &Request) -> Completion {
    engine.submit(request.clone()).unwrap().wait().unwrap()
}

/// A folder in which to run the program, which also holds its cache.
pub struct Desk(TempDir);

pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Desk {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn save(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Puts a fixture into this desk's Hugging Face cache under a `name`, and returns its folder there.
    pub fn cache_model(&self, name: &str, checkpoint: &str) -> PathBuf {
        let repository = self.path(&format!(".cache/huggingface/hub/models--{}", name.replace('/', "--")));
        let snapshot = repository.join("snapshots/0123abcd");
        fs::create_dir_all(&snapshot).unwrap();
        fs::create_dir(repository.join("refs")).unwrap();
        fs::write(repository.join("refs/main"), "0123abcd").unwrap();
        copy_into(checkpoint, &snapshot);
        snapshot
    }

    /// The program with none of the caller's settings.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rekindle"));
        command.args(arguments).current_dir(self.0.path()).env_clear();
        command.envs([("HF_HUB_OFFLINE", "1"), ("REKINDLE_DEVICE", "cpu"), ("REKINDLE_THREADS", "1")]);
        command.env("HOME", self.0.path()).env("REKINDLE_MODEL", fixture("qwen3"));
        command.env("REKINDLE_CACHE_DIR", self.path("cache"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(arguments), "")
    }

    /// The command that asks one question about `document.txt`, for a reply with log-probabilities.
    pub fn asking(&self, more: &[&str]) -> Command {
        self.command(&[&["ask", "document.txt", "Why?", "--json", "--logprobs", "--max-tokens", "8"], more].concat())
    }

    pub fn ask(&self, more: &[&str]) -> Value {
        Outcome::of(&mut self.asking(more), "").objects().remove(0)
    }
}

impl Outcome {
    pub fn of(command: &mut Command, input: &str) -> Self {
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code().unwrap(), stdout, stderr }
    }

    /// The JSON lines of a run that succeeded.
    #[track_caller]
    pub fn objects(&self) -> Vec<Value> {
        assert_eq!(self.status, 0, "{}", self.stderr);
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_refused(&self, status: i32, words: &[&str]) {
        let Self { stdout, stderr, .. } = self;
        assert_eq!((self.status, stdout.as_str()), (status, ""), "{stderr}");
        assert_eq!(stderr.matches("error:").count(), 1, "{stderr}");
        assert!(words.iter().all(|word| stderr.contains(word)), "{stderr} lacks one of {words:?}");
    }
}

/// A text of about 25 tokens a line.
pub fn document(lines: usize) -> String {
    (0..lines).map(|line| format!("Line {line} says that the café opens at {}.\n", line * 7 % 24)).collect()
}

/// What a reply says, without what depends on the cache and the clock.
pub fn said(reply: &Value) -> [&Value; 4] {
    assert!(reply["logprobs"].is_array());
    ["text", "prompt_tokens", "token_ids", "logprobs"].map(|field| &reply[field])
}
