//! A server that a benchmark starts for itself, on a free loopback port.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rekindle_engine::{Options, Verify};

use crate::http::{Client, Endpoint, fresh_salt};
use crate::process::{Child, this_program};

/// A large model takes minutes to load and to hash.
pub(crate) const START_LIMIT: Duration = Duration::from_mins(15);
/// Short, since a start is timed by it.
const LOG_POLL: Duration = Duration::from_millis(2);
/// How much of its log a server that did not start gets to quote.
const QUOTED_LINES: usize = 3;

/// Is killed when dropped.
pub(crate) struct ServerProcess {
    pub child: Child,
    pub log: PathBuf,
    pub address: SocketAddr,
    /// Keeps other users of the machine out.
    pub key: String,
    pub client: Client,
    /// From starting the process until it listened, which includes loading the model.
    pub start_time: Duration,
}

impl ServerProcess {
    /// Starts this program as `rekindle serve`, with the cache and the rule for drafts that `options` have. Its log and
    /// its contexts lie in `folder`, and so does its disk tier unless `options` place it.
    pub fn rekindle(folder: &Path, model_arguments: &[String], options: &Options) -> Result<Self> {
        let mut command = this_program()?;
        // The log must name the port.
        command.env_remove("RUST_LOG");

        let tiers = &options.tiers;
        command.arg("serve").args(model_arguments).arg("--context-dir").arg(folder.join("contexts"));
        command.arg("--cache-dir").arg(tiers.directory.clone().unwrap_or_else(|| folder.join("cache")));
        command.args(options.cache_bytes.map(|bytes| format!("--cache-device={bytes}B")));
        command.args(tiers.host_bytes.map(|bytes| format!("--cache-host={bytes}B")));
        command.args(tiers.disk_bytes.map(|bytes| format!("--cache-disk={bytes}B")));
        command.args(tiers.always_load.then_some("--cache-always-load"));
        command.args((options.verify == Verify::Rejection).then_some("--verify=rejection"));
        // Other users can read a command line, and the address may hold a password.
        command.envs(tiers.remote.as_ref().map(|url| ("REKINDLE_CACHE_REMOTE", url.expose_secret())));
        Self::start(&mut command, "REKINDLE_API_KEY", folder)
    }

    /// Waits until the server listens. It must take its key from `key_variable`, and name its address in its log.
    pub fn start(command: &mut Command, key_variable: &str, folder: &Path) -> Result<Self> {
        let (key, log) = (fresh_salt(), folder.join(format!("{}.log", fresh_salt())));
        command.args(["--host", "127.0.0.1", "--port", "0"]).env(key_variable, &key);
        let output = File::create(&log)?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);

        let start = Instant::now();
        let child = Child::spawn(command)?;
        let address = announced_address(&child, &log)?;
        let start_time = start.elapsed();
        let client =
            Client::connect(&Endpoint { url: format!("http://{address}").parse()?, api_key: Some(key.clone()) })?;
        Ok(Self { child, log, address, key, client, start_time })
    }
}

fn announced_address(server: &Child, log: &Path) -> Result<SocketAddr> {
    let start = Instant::now();
    loop {
        let (ended, log) = (server.has_ended()?, fs::read(log)?);
        let log = String::from_utf8_lossy(&log);
        let announcement = log.split_once("listening on http://").map(|(_, rest)| rest);
        if let Some((address, _)) = announcement.and_then(|rest| rest.split_once(char::is_whitespace)) {
            return address.parse().with_context(|| format!("the server listens on `{address}`, which is no address"));
        }
        if ended {
            let lines = Vec::from_iter(log.lines().map(|line| line.trim_start_matches("error: ")));
            bail!("the server did not start: {}", lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n"));
        }
        ensure!(start.elapsed() < START_LIMIT, "the server did not listen within {START_LIMIT:?}");
        thread::sleep(LOG_POLL);
    }
}
