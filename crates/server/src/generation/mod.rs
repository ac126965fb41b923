//! What chat and text completions share: their options, the queue, and the way from engine events to a response.

mod grammar;
mod job;
mod logprobs;
mod options;
mod prompt;
mod queue;
mod replies;
mod responder;

pub use grammar::{Constraint, TextPlan, blame};
pub use job::{Choice, Job, respond};
pub use logprobs::{ChatLogprobs, Speller, TextLogprobs};
pub use options::{Options, checked_salt};
pub use prompt::Prompt;
pub use queue::{Places, Queue};
use rekindle_engine::FinishReason;
pub use replies::Fields;
pub use responder::STEPS_HEADER;

pub fn finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Stop => "stop",
        FinishReason::Length => "length",
    }
}
