//! One request's side of generation: how its rows are sampled, and what its sampled tokens mean.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rekindle_cache::Hits;
use rekindle_kernels::sampling::{Fault, NoiseKey, SampleBatch, SampleRow, SampledToken};
use rekindle_kernels::selection::{Chain, Draw};

use crate::drafting::Guess;
use crate::masks::GrammarMasks;
use crate::penalties::Penalties;
use crate::text::{Stop, TextStream};
use crate::token_filter::TokenFilter;
use crate::{
    Drafting, Error, Event, Finish, FinishReason, Logprobs, Model, Request, Result, StopReason, Token, Verify,
};

/// Whether a reply goes on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    Continues,
    Ended,
}

pub(crate) struct Reply {
    model: Arc<Model>,
    events: flume::Sender<Result<Event>>,
    max_unread: usize,
    permit: Option<Arc<dyn Any + Send + Sync>>,
    /// The filters and the seed, which are the same in every row.
    row: SampleRow,
    penalties: Penalties,
    pub grammar: Option<GrammarMasks>,
    filter: TokenFilter,
    text: TextStream,
    min_tokens: usize,
    max_tokens: usize,
    stop_token_ids: Vec<u32>,
    include_stop: bool,
    spell_eos: bool,
    ignore_eos: bool,
    keep_special_tokens: bool,
    prompt_logprobs: Option<usize>,
    scores: Vec<Logprobs>,
    submitted: Instant,
    /// The time in the queue and the tokens reused, from its first admission.
    admission: Option<(Duration, usize, Hits)>,
    first_token: Option<Duration>,
    prompt_tokens: usize,
    generated: usize,
    /// See [`unsettled_tokens`](Self::unsettled_tokens).
    unsettled: usize,
    /// For [`Finish::steps`].
    pub steps: u64,
}

impl Reply {
    pub fn new(model: Arc<Model>, mut request: Request, events: flume::Sender<Result<Event>>) -> Self {
        let (sampling, prompt_tokens) = (&request.sampling, request.positions());
        let seed = sampling.seed.unwrap_or_else(|| fastrand::u64(..));
        let strip_space = model.tokenizer.strips_leading_space() && !request.continues_text;
        let has_drafts = request.drafting != Drafting::Off;
        let format = request.format.take().map(|it| if request.ignore_eos { it.without_end_of_turn() } else { it });
        Self {
            row: SampleRow {
                temperature: sampling.temperature,
                top_k: sampling.top_k,
                top_p: sampling.top_p,
                min_p: sampling.min_p,
                noise: NoiseKey { seed, choice: request.choice, position: 0 },
                logprobs: request.logprobs,
                ..SampleRow::default()
            },
            penalties: Penalties::new(sampling, request.text()).suppressing(model.suppressed_tokens()),
            filter: TokenFilter::new(&request, &model.stop_tokens, model.spec.vocab_size),
            grammar: request.grammar.map(|grammar| GrammarMasks::new(grammar, model.spec.vocab_size, has_drafts)),
            text: TextStream::new(request.stop, request.include_stop, strip_space).in_format(format),
            min_tokens: request.min_tokens,
            stop_token_ids: request.stop_token_ids,
            include_stop: request.include_stop,
            spell_eos: request.spell_eos,
            max_tokens: request.max_tokens.unwrap_or(usize::MAX).min(model.context_length() - prompt_tokens),
            ignore_eos: request.ignore_eos,
            keep_special_tokens: request.keep_special_tokens,
            prompt_logprobs: request.prompt_logprobs,
            scores: Vec::new(),
            submitted: Instant::now(),
            admission: None,
            first_token: None,
            prompt_tokens,
            generated: 0,
            unsettled: 0,
            steps: 0,
            max_unread: request.max_unread.unwrap_or(usize::MAX),
            permit: request.permit,
            model,
            events,
        }
    }

    /// Nobody listens any more.
    pub fn is_cancelled(&self) -> bool {
        self.events.is_disconnected()
    }

    pub fn must_pause(&self) -> bool {
        self.events.len() >= self.max_unread
    }

    /// Only after the reader has caught up by half, so that a slow reader does not cause a pause at every step.
    pub fn may_resume(&self) -> bool {
        self.events.len() <= self.max_unread / 2
    }

    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    pub fn generated(&self) -> usize {
        self.generated
    }

    pub fn tokens_left(&self) -> usize {
        self.max_tokens - self.generated
    }

    /// Whether the host must write a mask for its next token.
    pub fn is_masked(&self) -> bool {
        self.grammar.is_some() || self.filter.is_active()
    }

    /// Whether its grammar's mask came too late for the last step, and still has not come.
    pub fn awaits_mask(&self) -> bool {
        self.grammar.as_ref().is_some_and(GrammarMasks::is_pending)
    }

    /// Records an admission, and returns whether it is the first.
    pub fn admit(&mut self, cached_tokens: usize, hits: Hits) -> bool {
        let first = self.admission.is_none();
        self.admission.get_or_insert((self.submitted.elapsed(), cached_tokens, hits));
        first
    }

    pub fn report_prefill(&self, tokens_read: usize) {
        if self.first_token.is_none() {
            self.send(Ok(Event::Prefill(tokens_read)));
        }
    }

    /// Adds the row that scores the prompt token `token`.
    pub fn push_scoring_row(&self, token: u32, batch: &mut SampleBatch) {
        batch.rows.push(SampleRow { forced: Some(token), logprobs: self.prompt_logprobs, ..SampleRow::default() });
    }

    /// How many tokens of `draft` its grammar allows, and then allows something to follow.
    pub fn allowed(&self, draft: &[Guess]) -> usize {
        self.grammar.as_ref().map_or(draft.len(), |grammar| grammar.allowed(draft.iter().map(|guess| guess.token)))
    }

    /// How a drafter is to draw the tokens after `anchor`, which is its last.
    pub fn chain(&self, anchor: u32, verify: Verify) -> Chain {
        let noise = self.next_noise();
        // Each round starts at another position, and parallel replies share their seed.
        let round = u64::from(noise.choice) << 32 | u64::from(noise.position);
        let draw = if verify == Verify::Rejection { Draw::Ticket { round } } else { Draw::SharedNoise };
        Chain { anchor, temperature: self.row.temperature, noise, draw }
    }

    /// Adds the row that samples the next token, and one after each of the first `verified` tokens of `draft`.
    /// Their masks are yet to be narrowed by any grammar.
    pub fn push_sampling_rows(&mut self, draft: &[Guess], verified: usize, batch: &mut SampleBatch) {
        let (first, first_word) = (batch.rows.len(), batch.masks.len());
        self.push_next_row(batch);
        let mut drafted = Vec::new();
        for (guess, before) in draft[..verified].iter().zip(first..) {
            let mut row = batch.row_after(&batch.rows[before].clone(), guess.token);
            drafted.push(guess.token);
            row.mask = self.push_mask(&drafted, &mut batch.masks);
            batch.rows.push(row);
        }
        if let Some(grammar) = &mut self.grammar {
            grammar.plan(first_word, drafted);
        }
        // Also for the token after the verified ones: it may have been cut for being what it is.
        for (row, drawn) in batch.rows[first..].iter_mut().zip(draft.iter().map_while(|guess| guess.drawn)) {
            row.draft = Some(batch.drafts.len());
            batch.drafts.push(drawn);
        }
    }

    fn next_noise(&self) -> NoiseKey {
        NoiseKey { position: (self.prompt_tokens + self.generated) as u32, ..self.row.noise }
    }

    fn push_next_row(&self, batch: &mut SampleBatch) {
        let mut row = SampleRow { noise: self.next_noise(), penalty: self.penalties.penalty, ..self.row.clone() };
        row.adjustments = batch.adjustments.len()..batch.adjustments.len() + self.penalties.adjustments().len();
        batch.adjustments.extend_from_slice(self.penalties.adjustments());
        row.mask = self.push_mask(&[], &mut batch.masks);
        batch.rows.push(row);
    }

    /// Adds the mask of the row that follows the reply and then `drafted`, if it needs one, and returns its start.
    fn push_mask(&self, drafted: &[u32], masks: &mut Vec<u32>) -> Option<usize> {
        let start = self.is_masked().then_some(masks.len())?;
        masks.resize(start + self.model.spec.vocab_size.div_ceil(32), u32::MAX);
        if self.filter.is_active() {
            self.filter.restrict(drafted, &mut masks[start..]);
        }
        Some(start)
    }

    pub fn take_score(&mut self, sampled: SampledToken) {
        self.scores.extend(sampled.logprobs);
    }

    pub fn take_token(&mut self, SampledToken { token, logprobs }: SampledToken) -> Progress {
        if self.first_token.is_none() {
            self.first_token = Some(self.submitted.elapsed());
            if self.prompt_logprobs.is_some() {
                let scores = std::mem::take(&mut self.scores);
                self.send(Ok(Event::PromptLogprobs(scores)));
            }
        }
        if self.max_tokens == 0 {
            return self.finish(FinishReason::Length, None);
        }
        self.generated += 1;
        self.penalties.record(token);
        self.filter.record(token);
        let grammar_ended = match self.grammar.as_mut().map(|grammar| grammar.accept(token)).transpose() {
            Ok(ended) => ended == Some(true),
            Err(error) => return self.fail(error),
        };

        let tokenizer = &self.model.tokenizer;
        let eos = !self.ignore_eos && self.model.stop_tokens.contains(&token) || self.text.ends_turn(token);
        let own_stop_token = !eos && self.stop_token_ids.contains(&token);
        let skipped_special = tokenizer.is_special(token) && !self.keep_special_tokens;
        let hidden = skipped_special || (eos && !self.spell_eos) || (own_stop_token && !self.include_stop);
        let stops = eos || own_stop_token || grammar_ended;
        let last = stops || self.generated == self.max_tokens;
        let bytes = if hidden { &[] } else { tokenizer.token_bytes(token) };
        let (text, stop) = self.text.push(token, bytes, last, self.generated > self.min_tokens);
        let is_withheld = self.text.holds_text() || self.text.is_past_calls();
        let is_settled = !is_withheld && text.ends_with(|last: char| !last.is_whitespace());
        self.unsettled = if is_settled { 0 } else { self.unsettled + 1 };
        self.send(Ok(Event::Token(Token { id: token, text, logprobs })));

        let stop_reason = match stop {
            Some(Stop::String(index)) => Some(StopReason::String(index)),
            _ => own_stop_token.then_some(StopReason::Token(token)),
        };
        if stops || stop.is_some() {
            self.finish(FinishReason::Stop, stop_reason)
        } else if last {
            self.finish(FinishReason::Length, None)
        } else {
            Progress::Continues
        }
    }

    /// Its last tokens that would not come back in the next prompt if it ended now: those that the client never
    /// sees, such as a stop string or its possible start, and blank space, which chat templates trim.
    pub fn unsettled_tokens(&self) -> usize {
        self.unsettled
    }

    pub fn take_fault(&mut self, fault: Fault) -> Progress {
        let dead_end = self.filter.dead_end().filter(|_| fault == Fault::NothingAllowed);
        self.fail(self.grammar.as_ref().and_then(GrammarMasks::failure).or(dead_end).unwrap_or(fault.into()))
    }

    pub fn fail(&mut self, error: Error) -> Progress {
        self.permit = None;
        self.send(Err(error));
        Progress::Ended
    }

    fn finish(&mut self, reason: FinishReason, stop_reason: Option<StopReason>) -> Progress {
        // Before the event, so that a caller who answers it with a new request finds the permit free.
        self.permit = None;
        let (queued, cached_tokens, hits) = self.admission.unwrap_or_default();
        self.send(Ok(Event::Finished(Finish {
            reason,
            stop_reason,
            prompt_tokens: self.prompt_tokens,
            cached_tokens,
            hits,
            completion_tokens: self.generated,
            queued,
            first_token: self.first_token.unwrap_or_default(),
            total: self.submitted.elapsed(),
            steps: self.steps,
        })));
        Progress::Ended
    }

    fn send(&self, event: Result<Event>) {
        // A stream that was dropped is noticed as a cancellation before the next step.
        let _ = self.events.send(event);
    }
}
