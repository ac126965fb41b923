//! How each model family writes a conversation with tools.
//!
//! A [`Dialect`] is found by trying the model's chat template. It arranges [`Message`]s so that the template drops and
//! refuses none of them, and names the [`CallFormat`] in which the model's calls are parsed and enforced. A new family
//! is a row in [`format`], and at most a reader of its arguments.

mod arguments;
mod call_id;
mod dialect;
pub mod format;
mod json;
mod markers;
mod message;
mod parser;
mod probe;
mod spelling;
mod string;
mod tool_prompt;
mod turns;

pub use dialect::Dialect;
pub use format::{CallFormat, Syntax};
pub use json::{Nesting, ShapeLimit};
pub use markers::Markers;
pub use message::{CUSTOM_INPUT, Call, MAX_NAME_BYTES, Message, Role, is_name_character};
pub use parser::{Callable, End, Piece, ReplyParser};
pub use string::CustomInput;
pub use tool_prompt::INTRODUCTION as TOOL_PROMPT_START;
