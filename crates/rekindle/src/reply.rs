//! A reply as it streams, and once it is whole.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use rekindle_chat::{Chat, ChatEvent, ChatRequest, Prepared, ReplyParser, SearchCost};
use rekindle_engine::{Engine, Event, Finish, Request, Stream};
use rekindle_handoff::ServedFrom;

use crate::{Citation, Error, Result};

/// A reply under way. Iterate over it for its text, piece by piece, or [`wait`](Self::wait) for all of it.
///
/// The pieces are the answer, without any reasoning. A piece is never empty and never splits a character.
/// Dropping a reply cancels it, and what was read stays cached.
#[must_use = "dropping a reply cancels it"]
pub struct Reply {
    stream: Stream,
    prompt_tokens: usize,
    on_reading: Box<dyn FnMut(usize, usize) + Send>,
    on_reasoning: Box<dyn FnMut(&str) + Send>,
    /// `None` for a request that only reads its prompt.
    parser: Option<ReplyParser>,
    reasoning: String,
    text: String,
    tokens: Vec<Token>,
    outcome: Option<Result<Finish>>,
    interrupt: Option<Arc<AtomicBool>>,
    search: SearchCost,
    is_from_sections: bool,
    sources: Vec<Citation>,
}

impl fmt::Debug for Reply {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Reply").field("text", &self.text).finish_non_exhaustive()
    }
}

/// A whole reply.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Answer {
    /// What the model said.
    pub text: String,
    /// What a reasoning model thought before that, without its markers.
    pub reasoning: String,
    /// Every generated token, the stop token included.
    pub tokens: Vec<Token>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The sections of a document's [`Files`](crate::Files) that it rests on. If the files were read whole, these are
    /// the sections that have its words.
    pub sources: Vec<Citation>,
    /// Whether the files were searched, so that the model saw only a few of their sections.
    pub is_from_sections: bool,
    /// The length of the prompt, and of those that chose among sections.
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens were cached, and so were not read again.
    pub cached_tokens: usize,
    /// From the request to its first token.
    pub first_token_time: Duration,
    /// From the request to its last token.
    pub total_time: Duration,
}

/// A generated token.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id in the model's vocabulary.
    pub id: u32,
    /// Its log-probability before any penalty, temperature or filter, if [`Generation::logprobs`] asked for it.
    ///
    /// [`Generation::logprobs`]: crate::Generation::logprobs
    pub logprob: Option<f32>,
    /// The ids and log-probabilities of the likeliest tokens in its place, best first.
    pub top: Vec<(u32, f32)>,
}

/// Why a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model stopped, or wrote a stop string.
    Stop,
    /// It reached the token limit or the end of the context.
    Length,
}

impl Reply {
    pub(crate) fn to(chat: &Chat, request: ChatRequest) -> Result<Self> {
        let interrupt = request.interrupt.clone();
        let Prepared { request, parser, search, served_from, .. } = chat.prepare(request)?;
        let is_from_sections = served_from == Some(ServedFrom::Sections);
        Ok(Self {
            parser: Some(parser),
            interrupt,
            search,
            is_from_sections,
            ..Self::start(chat.agent().engine(), request)?
        })
    }

    pub(crate) fn start(engine: &Engine, request: Request) -> Result<Self> {
        Ok(Self {
            prompt_tokens: request.prompt.len(),
            parser: None,
            stream: engine.submit(request)?,
            on_reading: Box::new(|_, _| ()),
            on_reasoning: Box::new(|_| ()),
            reasoning: String::new(),
            text: String::new(),
            tokens: Vec::new(),
            outcome: None,
            interrupt: None,
            search: SearchCost::default(),
            is_from_sections: false,
            sources: Vec::new(),
        })
    }

    /// Calls `progress` with the tokens read so far and the prompt's length, while a long prompt is read.
    pub fn on_reading(self, progress: impl FnMut(usize, usize) + Send + 'static) -> Self {
        Self { on_reading: Box::new(progress), ..self }
    }

    /// Calls `show` with each piece of the model's reasoning, while the reply is iterated or waited for.
    pub fn on_reasoning(self, show: impl FnMut(&str) + Send + 'static) -> Self {
        Self { on_reasoning: Box::new(show), ..self }
    }

    /// Waits for the end. The answer includes the pieces that were already taken.
    pub fn wait(mut self) -> Result<Answer> {
        self.by_ref().for_each(drop);
        let finish = self.search.added_to(self.outcome.expect("a stream ends with its finish or an error")?);
        Ok(Answer {
            text: self.text,
            reasoning: self.reasoning,
            tokens: self.tokens,
            sources: self.sources,
            is_from_sections: self.is_from_sections,
            finish_reason: match finish.reason {
                rekindle_engine::FinishReason::Stop => FinishReason::Stop,
                rekindle_engine::FinishReason::Length => FinishReason::Length,
            },
            prompt_tokens: finish.prompt_tokens,
            cached_tokens: finish.cached_tokens,
            first_token_time: finish.first_token,
            total_time: finish.total,
        })
    }

    /// Keeps what `event` adds to the reply, and returns its part of the answer.
    fn keep(&mut self, event: Event) -> &str {
        let start = self.text.len();
        for part in self.parser.iter_mut().flat_map(|parser| parser.push(&event)) {
            match part {
                ChatEvent::Text(text) => self.text += &text,
                ChatEvent::Reasoning(text) => {
                    (self.on_reasoning)(&text);
                    self.reasoning += &text;
                }
                ChatEvent::Finished(outcome) => self.sources = outcome.sources.unwrap_or_default(),
                // No tools are offered, and the engine's own events tell more.
                ChatEvent::Call { .. } | ChatEvent::Arguments(_) | ChatEvent::Prefill(_) => {}
            }
        }
        match event {
            Event::Prefill(tokens) => (self.on_reading)(tokens, self.prompt_tokens),
            Event::PromptLogprobs(_) => {}
            Event::Token(rekindle_engine::Token { id, logprobs, .. }) => {
                let (logprob, top) = logprobs.map(|logprobs| (logprobs.chosen, logprobs.top)).unzip();
                self.tokens.push(Token { id, logprob, top: top.unwrap_or_default() });
            }
            Event::Finished(finish) => self.outcome = Some(Ok(finish)),
        }
        &self.text[start..]
    }
}

impl Iterator for Reply {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        loop {
            match self.stream.next_unless(self.interrupt.as_deref())?.map_err(Error::from).map(|event| self.keep(event))
            {
                Ok("") => {}
                Ok(piece) => return Some(Ok(piece.to_owned())),
                Err(error) => {
                    self.outcome = Some(Err(error.clone()));
                    return Some(Err(error));
                }
            }
        }
    }
}
