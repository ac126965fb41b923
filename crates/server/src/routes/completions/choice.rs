//! One choice of a text completion.

use std::mem::take;
use std::sync::Arc;

use rekindle_engine::{Event, Logprobs, Request};
use rekindle_models::Tokenizer;
use serde::Serialize;

use crate::generation::{Choice, Prompt, Speller, TextLogprobs};
use crate::wire::finish_reason;

/// A prompt that is repeated before its reply.
pub struct Echo {
    pub text: String,
    pub prompt: Arc<Prompt>,
}

/// It holds what the engine gave, which is many times smaller than what is sent.
pub struct TextChoice {
    /// Taken when it is sent.
    echo: Option<Arc<Echo>>,
    keep_special_tokens: bool,
    top_logprobs: Option<usize>,
    /// Where the next token's text starts, in characters.
    offset: usize,
    /// These three hold what has not been given out yet. Each token has its offset.
    text: String,
    tokens: Vec<(u32, Logprobs, usize)>,
    finish_reason: Option<&'static str>,
    /// The prompt has been read, and scored if that was asked for.
    started: bool,
}

#[derive(Serialize)]
pub struct Part {
    index: usize,
    text: String,
    logprobs: Option<TextLogprobs>,
    finish_reason: Option<&'static str>,
}

impl TextChoice {
    pub fn new(echo: Option<Arc<Echo>>, request: &Request) -> Self {
        Self {
            offset: echo.as_ref().map_or(0, |echo| echo.text.chars().count()),
            echo,
            keep_special_tokens: request.keep_special_tokens,
            top_logprobs: request.logprobs,
            text: String::new(),
            tokens: Vec::new(),
            finish_reason: None,
            started: false,
        }
    }

    fn take_part(&mut self, index: usize, speller: &Speller) -> Part {
        let echo = self.echo.take_if(|_| self.started);
        let mut logprobs = None;
        if let Some(top) = self.top_logprobs {
            logprobs = echo.as_ref().map(|echo| echo.logprobs(top, speller));
            for (token, scores, offset) in take(&mut self.tokens) {
                logprobs.get_or_insert_default().push(speller, token, Some(&scores), top, offset);
            }
        }
        let text = echo.map(|echo| echo.text.clone()).unwrap_or_default() + &take(&mut self.text);
        Part { index, text, logprobs, finish_reason: self.finish_reason.take() }
    }
}

impl Echo {
    fn logprobs(&self, top: usize, speller: &Speller) -> TextLogprobs {
        let Prompt { tokens, scores } = &*self.prompt;
        let scores = [None].into_iter().chain(scores.get().into_iter().flatten().map(Some));
        // Counted from the end, because a tokenizer may put a token or a space before the text.
        let mut remaining: usize = tokens.iter().map(|&token| characters(&speller.tokenizer, token)).sum();
        let (end, mut logprobs) = (self.text.chars().count(), TextLogprobs::default());
        for (&token, score) in tokens.iter().zip(scores) {
            logprobs.push(speller, token, score, top, end.saturating_sub(remaining));
            remaining -= characters(&speller.tokenizer, token);
        }
        logprobs
    }
}

impl Choice for TextChoice {
    const ID_PREFIX: &'static str = "cmpl-";
    const WHOLE_OBJECT: &'static str = "text_completion";
    const CHUNK_OBJECT: &'static str = "text_completion";
    const TELLS_PROMPT: bool = true;
    type Whole = Part;
    type Chunk = Part;

    fn push(&mut self, event: Event, Speller { tokenizer, .. }: &Speller) {
        self.started |= !matches!(event, Event::Prefill(_));
        match event {
            Event::Prefill(_) | Event::PromptLogprobs(_) => {}
            Event::Token(token) => {
                self.text += &token.text;
                self.tokens.extend(token.logprobs.map(|logprobs| (token.id, logprobs, self.offset)));
                if self.keep_special_tokens || !tokenizer.is_special(token.id) {
                    self.offset += characters(tokenizer, token.id);
                }
            }
            Event::Finished(finish) => self.finish_reason = Some(finish_reason(finish.reason)),
        }
    }

    fn take_chunks(&mut self, index: usize, speller: &Speller) -> Vec<Part> {
        let part = self.take_part(index, speller);
        let has_news = !part.text.is_empty() || part.logprobs.is_some() || part.finish_reason.is_some();
        if has_news { vec![part] } else { Vec::new() }
    }

    fn into_whole(mut self, index: usize, speller: &Speller) -> Part {
        self.take_part(index, speller)
    }
}

/// The characters that start in a token.
fn characters(tokenizer: &Tokenizer, token: u32) -> usize {
    tokenizer.token_bytes(token).iter().filter(|byte| !(0x80..0xC0).contains(*byte)).count()
}
