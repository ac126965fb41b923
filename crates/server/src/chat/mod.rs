//! Conversations: from OpenAI's messages and tools to a prompt and a grammar, and from the reply back to a message.

mod choice;
mod dialect;
mod grammar;
mod messages;
mod parser;
mod prompt;
mod tool_prompt;
mod tools;

pub use choice::ChatChoice;
pub use dialect::Dialect;
pub use grammar::reply_grammar;
pub use parser::{CallParser, ReplyParser};
pub use prompt::{Chat, stored_conversation};
