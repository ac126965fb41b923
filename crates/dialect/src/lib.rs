//! How each model family writes a conversation with tools.
//!
//! A [`Dialect`] is found by trying the model's chat template. It arranges [`Message`]s so that the template drops and
//! refuses none of them, and names the [`CallFormat`] in which the model's calls are parsed and enforced.

mod call_format;
mod dialect;
mod json;
mod message;
mod parser;
mod tool_prompt;

pub use call_format::{CALL_CLOSE, CALL_OPEN, CallFormat};
pub use dialect::Dialect;
pub use json::ShapeLimit;
pub use message::{CUSTOM_INPUT, Call, Message, Role};
pub use parser::{CallParser, Callable, Piece, ReplyParser};
