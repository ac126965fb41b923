//! Conversations: from OpenAI's messages and tools to a prompt and a grammar, and from the reply back to a message.

mod call_format;
mod choice;
mod dialect;
mod grammar;
mod messages;
mod parser;
mod plan;
mod prompt;
mod tool_prompt;
mod tools;

pub use choice::ChatChoice;
pub use dialect::Dialect;
pub use plan::ReplyPlan;
pub use prompt::{Chat, stored_conversation};
