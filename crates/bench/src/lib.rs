//! Rekindle's benchmarks. `method` is how all of them measure, [`report`] is how all of them publish, and each other
//! public module is one benchmark. Progress goes to standard error.

// First, so that its macro reaches every other module.
#[macro_use]
mod progress;

pub mod batching;
pub mod documents;
pub mod exact;
pub mod handoff;
mod http;
mod method;
mod metrics;
pub mod perplexity;
mod process;
pub mod report;
pub mod selector;
mod server_process;
pub mod soak;
pub mod speed;
mod squad;
mod status;
pub mod steps;
mod text;
pub mod tiers;

pub use http::Endpoint;
pub use method::Schedule;
pub use process::{CommandLine, clean_up_on_signals};
