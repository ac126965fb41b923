//! The conversation layer: a [`ChatRequest`] goes in, and [`ChatEvent`]s come out. It knows no HTTP.
//!
//! [`Chat::prepare`] turns a request into one for the engine, with its prompt, its grammar and its stops, and gives the
//! [`ReplyParser`] for the engine's events. The caller submits it, so that it can wait in a thread or in a task, and ask
//! for several replies. Chat completions, Responses, Messages and the library all come this way.

mod chat;
mod constraint;
mod error;
mod event;
mod grammar;
mod layout;
mod plan;
mod prefill;
mod prompt;
mod reply;
mod request;
mod retrieval;
mod tools;

pub use chat::Chat;
pub use constraint::{Constraint, ConstraintKind};
pub use error::{Error, Result};
pub use event::{ChatEvent, Outcome, StopCause, Usage};
pub use prefill::{drop_begun_call, move_prefill_to_reasoning};
pub use rekindle_dialect::{Call, MAX_NAME_BYTES as MAX_TOOL_NAME_BYTES, Message, Role, ShapeLimit};
pub use reply::{Prepared, ReplyParser};
pub use request::{ChatRequest, Ending};
pub use retrieval::{NOTHING_FOUND, RERANK_TOP_K, SearchCost};
pub use tools::{MAX_TOOLS, Tool, ToolChoice};
