//! A request that has been read, as chat and text completions both hand it on.

use std::sync::Arc;

use rekindle_chat::SearchCost;
use rekindle_engine::{Error, Event, Request};
use rekindle_handoff::ServedFrom;
use serde::Serialize;

use super::options::{Delivery, Returns};
use super::{Prompt, Speller};
use crate::error::ApiError;

/// One element of a response's `choices`. It gathers the events of its reply, and gives out what it has gathered
/// either after each of them or once at the end, so that chunks always add up to the whole.
pub trait Choice: Send + 'static {
    const ID_PREFIX: &'static str;
    const WHOLE_OBJECT: &'static str;
    const CHUNK_OBJECT: &'static str;
    /// Whether vLLM's fields about the prompt stand in each choice, or once beside them.
    const TELLS_PROMPT: bool;
    type Whole: Serialize;
    type Chunk: Serialize;

    fn push(&mut self, event: Event, speller: &Speller);
    fn take_chunks(&mut self, index: usize, speller: &Speller) -> Vec<Self::Chunk>;
    fn into_whole(self, index: usize, speller: &Speller) -> Self::Whole;
}

/// A request that is ready for the engine.
pub struct Job<C> {
    /// The settings for every reply.
    pub request: Request,
    pub prompts: Vec<Arc<Prompt>>,
    /// The same number for each prompt, in the prompts' order.
    pub choices: Vec<C>,
    pub delivery: Delivery,
    pub returns: Returns,
    pub fields: Fields,
    pub served_from: Option<ServedFrom>,
    pub search: SearchCost,
}

/// What the engine is asked for: `n` replies to each prompt.
pub struct Submission<'a> {
    pub request: &'a Request,
    pub prompts: &'a [Arc<Prompt>],
    pub n: usize,
    pub is_streamed: bool,
    pub fields: Fields,
    pub served_from: Option<ServedFrom>,
    pub search: SearchCost,
}

impl<C> Job<C> {
    pub fn submission(&self) -> Submission<'_> {
        let Self { request, prompts, choices, delivery, fields, .. } = self;
        let is_streamed = matches!(delivery, Delivery::Stream(_));
        Submission {
            request,
            prompts,
            n: choices.len() / prompts.len(),
            is_streamed,
            fields: *fields,
            served_from: self.served_from,
            search: self.search,
        }
    }
}

/// The request's fields that the engine's prompt and grammar were made from, to name in an error.
#[derive(Clone, Copy)]
pub struct Fields {
    pub prompt: &'static str,
    pub grammar: &'static str,
}

impl Fields {
    pub fn blame(self, error: Error) -> ApiError {
        ApiError::from_engine(error, self.prompt, self.grammar)
    }
}
