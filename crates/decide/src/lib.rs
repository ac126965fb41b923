//! Typed questions about a state, answered with probabilities by a chat model or a decision encoder. This crate does
//! not know HTTP.
//!
//! [`Decider::prepare`] tokenizes [`Questions`] once for any number of states. [`Prepared::job`] adds a state and makes
//! the last checks, so whatever is refused is refused before any model work. [`Decider::start`] runs jobs, batched with
//! whatever else is running, which never changes a bit of an [`Answer`].

mod answer;
mod calibration;
mod chat;
mod decider;
mod encoder;
mod error;
mod fit;
mod job;
mod listing;
mod question;

pub use answer::{Answer, Decision};
pub use calibration::Calibration;
pub use decider::Decider;
pub use encoder::{EncoderEngine, EncoderStats};
pub use error::{Error, Result};
pub use fit::{Example, Quality, cross_validate, fit};
pub use job::{Job, Pending, Prepared};
pub use listing::{Prompt, State};
pub use question::{Candidate, MAX_QUESTIONS, Question, Questions};
pub use rekindle_models::QuestionType;
