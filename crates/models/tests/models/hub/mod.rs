//! Downloads and the Hugging Face cache. The settings are environment variables, so each start is a process of its own.

mod etags;
mod faults;
mod gguf;

use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, thread};

use rekindle_models::{Checkpoint, DownloadProgress};
use serde_json::{Map, json};
use tempfile::TempDir;

use crate::fixture::{self, assert_says};
use crate::mock_hub::{COMMIT, Fault, MockHub, TOKEN, etag, fixture_files};

const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];
/// A start that takes this long has hung.
const DEADLINE: Duration = Duration::from_secs(60);
/// With this variable set to a model, the test `ACTING_TEST` opens that model and exits.
const MODEL_TO_OPEN: &str = "REKINDLE_TEST_OPEN";
const ACTING_TEST: &str = "hub::a_download_reports_progress_and_lands_in_the_standard_layout";

struct PrintProgress;

impl DownloadProgress for PrintProgress {
    fn update(&self, file: &str, done: u64, total: u64) {
        eprintln!("progress {file} {done} {total}");
    }
}

fn open_and_exit(model: &str) -> ! {
    thread::spawn(|| {
        thread::sleep(DEADLINE);
        eprintln!("the start hung");
        process::exit(1)
    });
    let opened = Checkpoint::open(model, Some(Arc::new(PrintProgress)));
    match opened.and_then(|checkpoint| checkpoint.chat_template()) {
        Ok(template) => process::exit(i32::from(template.is_none())),
        Err(error) => {
            eprintln!("{error}");
            process::exit(1)
        }
    }
}

/// A user with an empty home folder, and a hub of their own.
struct User {
    home: TempDir,
    hub: MockHub,
}

impl User {
    fn new() -> Self {
        Self { home: TempDir::new().unwrap(), hub: MockHub::start() }
    }

    fn path(&self, in_home: &str) -> PathBuf {
        self.home.path().join(in_home)
    }

    /// The cache's folder for `acme/name`.
    fn folder(&self, name: &str) -> PathBuf {
        self.path(&format!(".cache/huggingface/hub/models--acme--{name}"))
    }

    fn cached(&self, name: &str, file: &str) -> PathBuf {
        self.folder(name).join("snapshots").join(COMMIT).join(file)
    }

    #[track_caller]
    fn assert_starts_without_a_request(&self, model: &str) {
        self.hub.take_requests();
        for settings in [&[][..], OFFLINE] {
            assert_eq!(self.open(model, settings), Ok(Vec::new()));
            let requests = self.hub.take_requests();
            assert!(requests.is_empty(), "{model}: {requests:?}");
        }
    }

    /// The progress that was reported, or the message.
    fn open(&self, model: &str, settings: &[(&str, &str)]) -> Result<Vec<String>, String> {
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", ACTING_TEST, "--nocapture"])
            .current_dir(&self.home)
            .env_clear()
            .env("HOME", self.home.path())
            .envs([(MODEL_TO_OPEN, model), ("HF_ENDPOINT", &self.hub.endpoint())])
            .envs(settings.iter().copied())
            .output()
            .unwrap();
        let printed = String::from_utf8(output.stderr).unwrap();
        let (progress, message): (Vec<_>, _) =
            printed.lines().map(String::from).partition(|l| l.starts_with("progress"));
        if output.status.success() { Ok(progress) } else { Err(message.join("\n")) }
    }
}

#[test]
fn a_download_reports_progress_and_lands_in_the_standard_layout() {
    if let Ok(model) = env::var(MODEL_TO_OPEN) {
        open_and_exit(&model);
    }
    let user = User::new();
    let progress = user.open("acme/qwen2", &[]).unwrap();
    let folder = user.folder("qwen2");
    assert_eq!(fs::read_to_string(folder.join("refs/main")).unwrap(), COMMIT);
    for file in ["config.json", "tokenizer.json", "generation_config.json", "model-00003-of-00003.safetensors"] {
        let served = fs::read(fixture::path("qwen2").join(file)).unwrap();
        let blob = folder.join("blobs").join(etag(file, &served));
        let link = user.cached("qwen2", file);
        assert!(link.read_link().unwrap().is_relative());
        assert_eq!(link.canonicalize().unwrap(), blob.canonicalize().unwrap());
        assert_eq!(fs::read(blob).unwrap(), served);
        assert!(progress.contains(&format!("progress {file} {0} {0}", served.len())), "{progress:?}");
    }
    let requests = user.hub.take_requests();
    let is_pinned = |path: &str| path.contains(COMMIT) || path.ends_with("main/config.json");
    assert!(requests.iter().all(|request| is_pinned(&request.path)), "{requests:?}");
}

#[test]
fn a_cached_model_starts_without_a_request() {
    let user = User::new();
    for name in ["qwen2", "qwen3"] {
        user.open(&format!("acme/{name}"), &[]).unwrap();
        user.assert_starts_without_a_request(&format!("acme/{name}"));
        // Other tools do not record which files a model lacks.
        fs::remove_dir_all(user.folder(name).join(".no_exist")).ok();
    }
    user.assert_starts_without_a_request("acme/qwen2");

    // A template in a file may have a second one beside it, which Python's list of the files rules out.
    let files = Map::from_iter(fixture_files("qwen3").unwrap().into_keys().map(|file| (file, json!({"size": 1}))));
    let trees = user.folder("qwen3").join("trees");
    fs::create_dir(&trees).unwrap();
    fs::write(trees.join(format!("{COMMIT}.json")), json!({"format_version": 1, "files": files}).to_string()).unwrap();
    user.assert_starts_without_a_request("acme/qwen3");
}

#[test]
fn the_template_for_tools_is_downloaded_also_for_a_model_that_was_cached_without_it() {
    const FILE: &str = "additional_chat_templates/tool_use.jinja";
    let (user, mut files) = (User::new(), fixture_files("qwen3").unwrap());
    files.insert(FILE.to_owned(), b"tools".into());
    user.hub.publish("tools", files);
    for _ in 0..2 {
        user.open("acme/tools", &[]).unwrap();
        assert_eq!(fs::read(user.cached("tools", FILE)).unwrap(), b"tools");
        fs::remove_file(user.cached("tools", FILE)).unwrap();
    }
}

#[test]
fn the_cache_is_where_the_settings_say() {
    let user = User::new();
    for (variable, hub) in [("HF_HUB_CACHE", "."), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")] {
        let folder = user.path(variable);
        let setting = (variable, folder.to_str().unwrap());
        user.open("acme/llama", &[setting]).unwrap();
        assert!(folder.join(hub).join("models--acme--llama").is_dir());
        user.open("acme/llama", &[setting, ("HF_HUB_OFFLINE", "1")]).unwrap();
    }
    assert!(!user.path(".cache").exists());
}

#[test]
fn offline_nothing_is_requested() {
    let user = User::new();
    for value in ["1", "TRUE"] {
        let message = user.open("acme/llama", &[("HF_HUB_OFFLINE", value)]).unwrap_err();
        assert_says(message, &["acme/llama is not in the Hugging Face cache", "unset HF_HUB_OFFLINE"]);
    }
    assert!(user.hub.take_requests().is_empty());
    user.open("acme/llama", &[("HF_HUB_OFFLINE", "0")]).unwrap();
}

#[test]
fn restricted_models_need_the_token_from_the_environment_or_the_login() {
    let user = User::new();
    assert_says(user.open("gated/llama", &[]).unwrap_err(), &["access to gated/llama is restricted", "HF_TOKEN"]);
    assert_says(user.open("private/llama", &[]).unwrap_err(), &["private/llama", "HF_TOKEN"]);
    user.open("gated/llama", &[("HF_TOKEN", TOKEN)]).unwrap();
    fs::write(user.path(".cache/huggingface/token"), TOKEN).unwrap();
    user.open("private/llama", &[]).unwrap();
}

#[test]
fn an_unknown_model_is_named() {
    let user = User::new();
    for settings in [&[][..], &[("HF_TOKEN", TOKEN)]] {
        assert_says(user.open("acme/lama", settings).unwrap_err(), &["acme/lama is neither a folder", "spelling"]);
    }
    fs::create_dir(user.path("models")).unwrap();
    assert_says(user.open("models/lama", &[]).unwrap_err(), &["no folder \"models/lama\""]);
}

#[test]
fn a_failed_download_is_reported_and_the_next_start_completes_it() {
    let user = User::new();
    for file in ["config.json", "model.safetensors"] {
        user.hub.set_faults(move |request| (request.file == file && request.method == "GET").then_some(Fault::Closed));
        assert_says(user.open("acme/llama", &[]).unwrap_err(), &["could not download", file, "try again"]);
    }
    user.hub.recover();
    let progress = user.open("acme/llama", &[]).unwrap();
    assert!(!progress.is_empty() && progress.iter().all(|line| line.contains("model.safetensors")), "{progress:?}");
}

#[test]
fn a_cached_model_starts_without_an_optional_file_that_cannot_be_asked_for() {
    let user = User::new();
    user.open("acme/llama", &[]).unwrap();
    fs::remove_file(user.cached("llama", "generation_config.json")).unwrap();
    user.hub.set_faults(|_| Some(Fault::Closed));
    for settings in [&[][..], &[("HF_HUB_OFFLINE", "1")]] {
        assert_eq!(user.open("acme/llama", settings), Ok(Vec::new()));
    }
}

#[test]
fn a_tag_downloads_one_gguf_file_which_then_starts_without_a_request() {
    let user = User::new();
    assert_says(user.open("acme/gguf:Q4_K_M", &[("HF_HUB_OFFLINE", "1")]).unwrap_err(), &["Q4_K_M", "HF_HUB_OFFLINE"]);
    for (tag, file) in [("Q4_K_M", "qwen3-Q4_K_M.gguf"), ("bf16", "llama-BF16.gguf")] {
        let progress = user.open(&format!("acme/gguf:{tag}"), &[]).unwrap();
        assert!(!progress.is_empty() && progress.iter().all(|line| line.contains(file)), "{progress:?}");
        user.assert_starts_without_a_request(&format!("acme/gguf:{tag}"));
    }
}
