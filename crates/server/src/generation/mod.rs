//! What chat and text completions share: their options, the queue, and the way from engine events to a response.

mod grammar;
mod logprobs;
mod options;
mod queue;
mod replies;
mod response;

pub use grammar::{Constraint, Keywords, TextPlan, json_rule};
pub use logprobs::{ChatLogprobs, TextLogprobs};
pub use options::{Options, checked_salt};
pub use queue::{Places, Queue};
use rekindle_engine::FinishReason;
pub use replies::Fields;
pub use response::{Choice, Job, respond};

pub fn finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Stop => "stop",
        FinishReason::Length => "length",
    }
}
