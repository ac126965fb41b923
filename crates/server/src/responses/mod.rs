//! The data of OpenAI's Responses API: its items and tools, and the store of finished responses.

mod id;
mod item;
mod store;
mod tool;
mod turn;

pub use id::unguessable_id;
pub use item::{Item, ItemKind, ItemRole, Prefill, Status, readable_reasoning};
pub use store::{NewTurn, ResponseStore, StoredResponse};
pub use tool::{InputFormat, Syntax, ToolDefinition, ToolKind, ToolName, WireTool, read_tools};
pub use turn::{Source, Turn};
