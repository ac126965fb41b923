//! What chat and text completions share: their options, the queue, and the way from engine events to a response.

mod grammar;
mod job;
mod logprobs;
mod options;
mod prompt;
mod queue;
mod replies;
mod respond;
mod responder;

pub use grammar::{Constraint, TextPlan, blame};
pub use job::{Choice, Fields, Job};
pub use logprobs::{ChatLogprobs, Speller, TextLogprobs};
pub use options::{Options, checked_salt};
pub use prompt::Prompt;
pub use queue::{Places, Queue};
pub use respond::respond;
pub use responder::STEPS_HEADER;
