//! What a job gives a model of either kind, and what it gets back.
//!
//! A *listing* is one question with its candidates in one order. A model gives label logits for each listing, and a
//! question's logits are their mean.

use rekindle_handoff::Context;
use serde_json::Value;

use crate::{Error, Question, Result};

/// Bounds the memory and the tokenizing that one request can ask for, which rotations multiply.
const MAX_QUESTION_TOKENS: usize = 1 << 20;

/// What the questions are about.
pub enum State<'a> {
    /// A string, an object or an array, and the salt of the cache entries that it may share.
    Content(&'a Value, Option<String>),
    /// A document or a conversation that a chat model has read, and the salt.
    Context(&'a Context, Option<String>),
}

#[derive(Clone, Copy)]
pub(crate) struct Listing<'a> {
    pub question: &'a Question,
    /// Indices of its candidates.
    pub order: &'a [usize],
}

/// One logit for each candidate of a listing, in its order.
pub(crate) struct LabelLogits {
    pub logits: Vec<f64>,
    pub label_mass: Option<f64>,
}

/// One input of the model, as another engine would have to run it.
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// A chat model's candidate tokens, or the positions of an encoder's markers.
    pub read: Vec<u32>,
}

/// Tokenizes each listing with `tokenize`, whose result has `length` tokens.
pub(crate) fn tokenize_all<'a, T>(
    listings: impl Iterator<Item = Listing<'a>>,
    tokenize: impl Fn(Listing) -> Result<T>,
    length: impl Fn(&T) -> usize,
) -> Result<Vec<T>> {
    let mut total = 0;
    let counted = |listing: Listing| {
        let tokenized = tokenize(listing)?;
        spend(&mut total, length(&tokenized), listing.question)?;
        Ok(tokenized)
    };
    listings.map(counted).collect()
}

/// Adds the `tokens` of `question` to a request's `total`, which has a limit.
pub(crate) fn spend(total: &mut usize, tokens: usize, question: &Question) -> Result<()> {
    *total += tokens;
    if *total > MAX_QUESTION_TOKENS {
        let reason = format!("takes the questions beyond {MAX_QUESTION_TOKENS} tokens in all; ask fewer at a time");
        return Err(Error::too_long(question.path(), reason));
    }
    Ok(())
}
