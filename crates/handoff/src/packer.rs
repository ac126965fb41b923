//! The sender's side: one source, and the work on it that several recipes can share.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use rekindle_documents::Collection;
use rekindle_engine::{Event, Pending, Request, SequenceKv};

use crate::{Agent, Error, Result, Source};

/// What the sender's model is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Computing the source's KV.
    Prefill,
    /// Finding out which tokens matter.
    Scoring,
    /// Writing a summary or notes.
    Writing,
}

/// Hears of a stage, its tokens so far and its most tokens. It cancels the work by breaking off.
pub type Progress<'a> = &'a mut dyn FnMut(Stage, usize, usize) -> ControlFlow<()>;

/// A source in the hands of its sender.
pub struct Packer<'a> {
    pub(crate) agent: &'a Agent,
    pub(crate) source: &'a Source,
    /// Those that the source was made of. A file that keeps all of the text records them, for citations.
    pub(crate) files: Option<&'a Collection>,
    progress: Progress<'a>,
    tokens: Option<Vec<u32>>,
    /// How long the engine took to read the source, once it has.
    prefill_time: Option<Duration>,
    kv: Option<(SequenceKv, Duration)>,
    replay_scores: Option<(Vec<f32>, Duration)>,
    saved: Saved,
}

/// What the last recipe did not have to spend, since an earlier one had.
#[derive(Default)]
struct Saved {
    /// Settled when the recipe first asks for the KV, which it may then ask for again.
    kv: Option<Duration>,
    replay: Duration,
}

impl<'a> Packer<'a> {
    pub fn new(agent: &'a Agent, source: &'a Source, progress: Progress<'a>) -> Self {
        Self {
            agent,
            source,
            files: None,
            progress,
            tokens: None,
            prefill_time: None,
            kv: None,
            replay_scores: None,
            saved: Saved::default(),
        }
    }

    pub fn made_of(self, files: Option<&'a Collection>) -> Self {
        Self { files, ..self }
    }

    /// Takes `tokens` for the source's.
    pub(crate) fn tokenized_as(self, tokens: Vec<u32>) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    pub(crate) fn start_recipe(&mut self) {
        self.saved = Saved::default();
    }

    /// How much longer the last [`pack`](Self::pack) would have taken without the work that earlier ones had done.
    pub fn time_saved(&self) -> Duration {
        self.saved.kv.unwrap_or_default() + self.saved.replay
    }

    pub(crate) fn tokens(&mut self) -> Result<Vec<u32>> {
        match &self.tokens {
            Some(tokens) => Ok(tokens.clone()),
            None => Ok(self.tokens.insert(self.agent.opening(self.source)?).clone()),
        }
    }

    /// The KV of the source's first `count` tokens, which is also left in the engine's cache.
    pub(crate) fn kv(&mut self, count: usize) -> Result<SequenceKv> {
        if let Some((kv, time)) = self.kv.as_ref().filter(|(kv, _)| kv.tokens == count) {
            self.saved.kv.get_or_insert(*time);
            return Ok(kv.clone());
        }
        let (start, tokens) = (Instant::now(), self.tokens()?[..count].to_vec());
        let pending = self.agent.engine.export_kv(tokens, self.agent.cache_salt.clone())?;
        let kv = self.wait(pending, Stage::Prefill, count, |read| read)?;
        let earlier = self.prefill_time.unwrap_or_default();
        let time = earlier + start.elapsed();
        self.saved.kv.get_or_insert(earlier);
        self.prefill_time.get_or_insert(time);
        self.kv = Some((kv.clone(), time));
        Ok(kv)
    }

    /// The source's tokens, once they are in the engine's cache.
    pub(crate) fn cached_tokens(&mut self) -> Result<Vec<u32>> {
        let (start, tokens) = (Instant::now(), self.tokens()?);
        self.saved.kv.get_or_insert(self.prefill_time.unwrap_or_default());
        if self.prefill_time.is_none() {
            self.complete(Request { max_tokens: Some(0), ..self.agent.request(tokens.clone()) })?;
            self.prefill_time = Some(start.elapsed());
        }
        Ok(tokens)
    }

    /// The scores that `replay` gives, which it is asked for only once.
    pub(crate) fn replay_scores(&mut self, replay: impl FnOnce(&mut Self) -> Result<Vec<f32>>) -> Result<Vec<f32>> {
        if let Some((scores, time)) = &self.replay_scores {
            self.saved.replay = *time;
            return Ok(scores.clone());
        }
        let start = Instant::now();
        let scores = replay(self)?;
        self.replay_scores = Some((scores.clone(), start.elapsed()));
        Ok(scores)
    }

    /// `done` turns the tokens that the engine has read into this stage's progress towards `total`.
    pub(crate) fn wait<T>(
        &mut self,
        pending: Pending<T>,
        stage: Stage,
        total: usize,
        done: impl Fn(usize) -> usize,
    ) -> Result<T> {
        pending.wait(|read| (self.progress)(stage, done(read).min(total), total))?.ok_or(Error::Cancelled)
    }

    /// Runs `request`, and returns its text and the log-probabilities of its prompt.
    pub(crate) fn complete(&mut self, request: Request) -> Result<(String, Vec<f32>)> {
        let (prompt, most) = (request.prompt.len(), request.max_tokens.unwrap_or_default());
        let (mut text, mut logprobs, mut written) = (String::new(), Vec::new(), 0);
        for event in self.agent.engine.submit(request)? {
            let flow = match event? {
                Event::Prefill(read) => (self.progress)(Stage::Prefill, read, prompt),
                Event::PromptLogprobs(scores) => {
                    logprobs.extend(scores.iter().map(|score| score.chosen));
                    continue;
                }
                Event::Token(token) => {
                    (text, written) = (text + &token.text, written + 1);
                    (self.progress)(Stage::Writing, written, most)
                }
                Event::Finished(_) => break,
            };
            if flow.is_break() {
                return Err(Error::Cancelled);
            }
        }
        Ok((text, logprobs))
    }
}
