//! What a reply consists of.

use rekindle_documents::Citation;
use rekindle_engine::Hits;

/// Text is never empty. Reasoning, text and calls may follow each other in any order, and `Finished` comes last.
#[derive(Debug, Clone, PartialEq)]
pub enum ChatEvent {
    /// So many of the prompt's tokens are read, and more remain.
    Prefill(usize),
    Reasoning(String),
    Text(String),
    /// The start of a call. Its `id` must come back with it unchanged, since it tells how the model spelled the call.
    Call {
        id: String,
        name: String,
    },
    /// More of the latest call's JSON arguments, or of a custom tool's input. They are passed on as the model writes
    /// them, so they end early if the reply does, and are sure to be valid only under a grammar.
    Arguments(String),
    Finished(Outcome),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Outcome {
    pub stop: StopCause,
    /// With the prompts that chose among sections.
    pub usage: Usage,
    /// What the answer rests on, if the context was made of files.
    pub sources: Option<Vec<Citation>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum StopCause {
    EndOfTurn,
    /// The turn ended after one or more calls.
    ToolCalls,
    StopString(String),
    /// One of the request's own stop tokens.
    StopToken(u32),
    /// The token limit or the end of the context.
    Length,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// The prompt tokens whose KV was reused.
    pub cached_tokens: usize,
    /// Those of them that each cache tier supplied. The others came from the context's file.
    pub hits: Hits,
    pub completion_tokens: usize,
    /// Those of the completion's tokens that are its reasoning, with its markers.
    pub reasoning_tokens: usize,
}
