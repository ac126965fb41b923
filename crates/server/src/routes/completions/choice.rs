//! One choice of a text completion.

use std::mem::take;
use std::sync::Arc;

use rekindle_engine::{Event, Logprobs, Request};
use rekindle_models::Tokenizer;
use serde::Serialize;

use crate::generation::{Choice, TextLogprobs, finish_reason};

/// A prompt that is repeated before its reply.
pub struct Echo {
    pub text: String,
    pub tokens: Vec<u32>,
}

pub struct TextChoice {
    /// Taken when the prompt has been read.
    echo: Option<Arc<Echo>>,
    keep_special_tokens: bool,
    /// Where the next token's text starts, in characters.
    offset: usize,
    unsent: Part,
}

#[derive(Default, Serialize)]
pub struct Part {
    index: usize,
    text: String,
    logprobs: Option<TextLogprobs>,
    finish_reason: Option<&'static str>,
}

impl TextChoice {
    pub fn new(echo: Option<Arc<Echo>>, request: &Request) -> Self {
        Self { echo, keep_special_tokens: request.keep_special_tokens, offset: 0, unsent: Part::default() }
    }

    fn echo(&mut self, scores: Option<&[Logprobs]>, tokenizer: &Tokenizer) {
        let Some(echo) = self.echo.take() else { return };
        self.unsent.text += &echo.text;
        self.offset = echo.text.chars().count();
        let Some(scores) = scores else { return };

        // Counted from the end, because a tokenizer may put a token or a space before the text.
        let mut remaining: usize = echo.tokens.iter().map(|&token| characters(tokenizer, token)).sum();
        let logprobs = self.unsent.logprobs.get_or_insert_default();
        for (&token, score) in echo.tokens.iter().zip([None].into_iter().chain(scores.iter().map(Some))) {
            logprobs.push(tokenizer, token, score, self.offset.saturating_sub(remaining));
            remaining -= characters(tokenizer, token);
        }
    }
}

impl Choice for TextChoice {
    const ID_PREFIX: &'static str = "cmpl-";
    const WHOLE_OBJECT: &'static str = "text_completion";
    const CHUNK_OBJECT: &'static str = "text_completion";
    type Whole = Part;
    type Chunk = Part;

    fn push(&mut self, event: Event, tokenizer: &Tokenizer) {
        match event {
            Event::Reading(_) => {}
            Event::PromptLogprobs(scores) => self.echo(Some(&scores), tokenizer),
            Event::Token(token) => {
                self.echo(None, tokenizer);
                self.unsent.text += &token.text;
                if let Some(logprobs) = &token.logprobs {
                    self.unsent.logprobs.get_or_insert_default().push(tokenizer, token.id, Some(logprobs), self.offset);
                }
                if self.keep_special_tokens || !tokenizer.is_special(token.id) {
                    self.offset += characters(tokenizer, token.id);
                }
            }
            Event::Finished(finish) => {
                self.echo(None, tokenizer);
                self.unsent.finish_reason = Some(finish_reason(finish.reason));
            }
        }
    }

    fn take_chunks(&mut self, index: usize) -> Vec<Part> {
        let part = Part { index, ..take(&mut self.unsent) };
        let has_news = !part.text.is_empty() || part.logprobs.is_some() || part.finish_reason.is_some();
        if has_news { vec![part] } else { Vec::new() }
    }

    fn into_whole(self, index: usize) -> Part {
        Part { index, ..self.unsent }
    }
}

/// The characters that start in a token.
fn characters(tokenizer: &Tokenizer, token: u32) -> usize {
    tokenizer.token_bytes(token).iter().filter(|byte| !(0x80..0xC0).contains(*byte)).count()
}
