//! Turns requests into steps and sampled tokens into replies. It knows neither tensors nor wire formats.
//!
//! A request travels one way: [`Engine::submit`] checks it, the scheduler finds its cached prefix and packs its tokens
//! into ragged batches, the executor samples tokens, and its reply sends them down a [`Stream`] as [`Event`]s.

mod drafting;
mod engine;
mod error;
mod event;
mod grammar;
mod inspection;
mod jobs;
mod masks;
mod model;
mod owners;
mod penalties;
mod pending;
mod prefix;
mod reply;
mod request;
mod resume_points;
mod scheduler;
mod sequence;
mod text;
mod thread;
mod token_filter;
mod worker;

pub use drafting::{DraftCounts, Drafting};
pub use engine::{Engine, Stream};
pub use error::{Error, Result};
pub use event::{Completion, Event, Finish, FinishReason, Stats, StopReason, Token};
pub use grammar::{ArgumentSyntax, Grammar, GrammarBuilder, JsonOptions, TextConstraint};
pub use inspection::KeyQuery;
pub use model::Model;
pub use owners::CachedText;
pub use pending::Pending;
pub use prefix::Prefix;
pub use rekindle_cache::{
    Change, GroupKind, Hits, Key, MIN_SNAPSHOT_GAP, Owner, RemoteUrl, SNAPSHOT_INTERVAL, TextKeys, Tier, TierOptions,
    TierStats,
};
pub use rekindle_executor::{Device, Draft, Options, SequenceKv, Verify};
pub use rekindle_kernels::sampling::{Logprobs, MAX_TOP_LOGPROBS};
pub use rekindle_kernels::{KvFormat, PAGE_TOKENS};
pub use request::{ReplyFormat, Request, Sampling};
pub use thread::{Inbox, WorkerThread};
