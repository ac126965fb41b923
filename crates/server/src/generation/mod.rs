//! What the routes that generate text share: their options, the queue, and the way from engine events to a response.

mod chat_reply;
mod grammar;
mod job;
mod logprobs;
mod options;
mod prompt;
mod queue;
mod replies;
mod respond;
mod responder;

pub use chat_reply::{ChatReply, EventWriter, chat_request, document_context, event_stream};
pub use grammar::{TextPlan, read_constraint};
pub use job::{Choice, Fields, Job};
pub use logprobs::{ChatLogprobs, Speller, TextLogprobs};
pub use options::{Options, checked_salt};
pub use prompt::Prompt;
pub use queue::{Places, Queue};
pub use respond::{prepare, respond};
pub use responder::STEPS_HEADER;
