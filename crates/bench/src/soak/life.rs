//! One server's share of a soak: from its start under load until it is killed or the clients stop.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{PoisonError, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use reqwest::Method;
use serde::Serialize;
use serde_json::{Value, json};

use super::cases::bytes;
use super::findings::{Check, Findings, Outcome};
use super::memory::Memory;
use super::server::{POLL, Server, parse};
use super::user::User;

const SAMPLES: u32 = 60;
/// The samples after which the clients pause, since a busy server refuses a reset and cannot show a leaked page. Two
/// fall in the warm-up, which on a slow model needs their requests. The last is late, so that little of a life that ends
/// with the kill goes unchecked.
const LULLS: [(u32, &str); 3] =
    [(6, "/reset_prefix_cache?reset_external=true"), (17, "/reset_prefix_cache"), (57, "/reset_prefix_cache")];

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// SIGKILL, under load.
    Killed,
    Drained,
}

/// What one server went through.
#[derive(Default, Serialize)]
pub struct Life {
    pub memory: Memory,
    pub most_waiting: usize,
    pub preemptions: u64,
    pub cached_tokens: BTreeMap<String, u64>,
}

/// Lets `users` loose on `server` for `duration`, and for longer if the lulls take up more than half of that.
pub fn live(server: &Server, users: &mut [User], findings: &Findings, duration: Duration, end: End) -> Life {
    // Clients read-lock this while they act. A writer that waits keeps new readers out.
    let (gate, over) = (RwLock::new(()), AtomicBool::new(false));
    let (mut life, start) = (Life::default(), Instant::now());
    thread::scope(|scope| {
        for user in users {
            scope.spawn(|| {
                while let (_acting, false) = (gate.read().unwrap_or_else(PoisonError::into_inner), over.load(SeqCst)) {
                    user.act(server, findings);
                }
            });
        }
        for sample in 0..SAMPLES {
            let share = duration.saturating_sub(start.elapsed()) / (SAMPLES - sample);
            thread::sleep(share.max(duration / SAMPLES / 2));
            if let Err(trouble) = life.observe(server) {
                findings.record("looks at the status", Err(trouble));
                break;
            }
            if let Some((_, reset)) = LULLS.iter().find(|lull| lull.0 == sample) {
                let _paused = gate.write().unwrap_or_else(PoisonError::into_inner);
                findings.record("resets with every page free", empty_the_cache(server, reset));
            }
        }
        over.store(true, SeqCst);
        if end == End::Killed {
            server.kill();
        }
    });
    findings.record("lives with flat memory", life.memory.check());
    life
}

impl Life {
    fn observe(&mut self, server: &Server) -> Outcome {
        let status = server.status()?;
        self.memory.samples.extend(server.memory());
        self.most_waiting = self.most_waiting.max(status.requests.waiting);
        self.preemptions = status.requests.preempted;
        self.cached_tokens = status.tiers.into_iter().map(|tier| (tier.tier, tier.cached_tokens)).collect();
        Ok(())
    }
}

/// Waits for the requests of clients that have left, which may not even have reached the model yet.
fn empty_the_cache(server: &Server, reset: &str) -> Outcome {
    let start = Instant::now();
    loop {
        let status = server.status()?;
        if status.requests.running + status.requests.waiting == 0 {
            let held = status.pages.held;
            Check::Pages.require(held == 0, || format!("{held} pages are held while nothing runs"))?;
            if parse::<Value>(&server.call(Method::POST, reset, Vec::new())?)?["success"] == true {
                return Ok(());
            }
        }
        Check::Hangs.require(start.elapsed() < server.patience, || "the server stays busy without clients".into())?;
        thread::sleep(POLL);
    }
}

/// A prompt that needs every page can run only if none has leaked, whatever the server's own count says.
pub fn fill_the_cache(server: &Server) -> Outcome {
    empty_the_cache(server, "/reset_prefix_cache")?;
    let prompt = Vec::from_iter((1..server.status()?.max_model_len).map(|position| 10 + position % 200));
    server.call(Method::POST, "/v1/completions", bytes(&json!({"prompt": prompt, "max_tokens": 1}))).map(drop)
}
