//! The part of a Rekindle server's `GET /status` that the benchmarks read.

use serde::Deserialize;

#[derive(Deserialize)]
pub struct Status {
    pub model: String,
    pub runs_on: String,
    pub max_model_len: usize,
    pub requests: Requests,
    pub pages: Pages,
    pub tiers: Vec<TierStatus>,
}

#[derive(Deserialize)]
pub struct Requests {
    pub running: usize,
    pub waiting: usize,
    pub preempted: u64,
}

#[derive(Deserialize)]
pub struct Pages {
    pub held: usize,
    pub bytes_each: usize,
    pub state_bytes: usize,
}

#[derive(Deserialize)]
pub struct TierStatus {
    pub tier: String,
    pub cached_tokens: u64,
}
