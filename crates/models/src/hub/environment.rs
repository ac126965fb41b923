//! The environment variables that Python's `huggingface_hub` defines.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Machine images set time-outs of years, with which a stalled download would never be retried.
const MAX_TIMEOUT: Duration = Duration::from_secs(600);

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

pub fn endpoint() -> String {
    variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned())
}

pub fn cache_folder() -> PathBuf {
    let named = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
    named.map_or_else(|| home().join("hub"), PathBuf::from)
}

fn home() -> PathBuf {
    let user_cache = || {
        let default = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
        variable("XDG_CACHE_HOME").map_or_else(default, PathBuf::from)
    };
    variable("HF_HOME").map_or_else(|| user_cache().join("huggingface"), PathBuf::from)
}

/// The token from the environment, or else the one that `hf auth login` stored.
pub fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let files = variable("HF_TOKEN_PATH").map(PathBuf::from).into_iter().chain([home().join("token")]);
    let mut stored = files.filter_map(|path| fs::read_to_string(path).ok());
    variable("HF_TOKEN").or_else(|| stored.find_map(non_blank))
}

/// How long to wait for a file's metadata or for a list of files.
pub fn metadata_timeout() -> Duration {
    timeout("HF_HUB_ETAG_TIMEOUT")
}

/// How long a download may go without receiving a byte.
pub fn download_timeout() -> Duration {
    timeout("HF_HUB_DOWNLOAD_TIMEOUT")
}

fn timeout(name: &str) -> Duration {
    let seconds = variable(name).and_then(|value| value.parse().ok()).filter(|&seconds| seconds > 0);
    seconds.map_or(DEFAULT_TIMEOUT, Duration::from_secs).min(MAX_TIMEOUT)
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| matches!(&*value.to_ascii_lowercase(), "1" | "true" | "yes" | "on"))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().and_then(non_blank)
}

fn non_blank(text: String) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}
