//! A request as the scheduler sees it: tokens, and the rows whose logits it still needs.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use rekindle_cache::{GroupKind, Key, Lookup, Owner, PageTable, Retry, SequencePages};
use rekindle_executor::{SequenceKv, Step};
use rekindle_kernels::sampling::SampleResult;
use rekindle_kernels::state::MAX_UNCONFIRMED;
use rekindle_kernels::{PAGE_TOKENS, Slots};

use crate::drafting::Speculation;
use crate::inspection::Inspection;
use crate::prefix::root_after_prefix;
use crate::reply::{Progress, Reply};
use crate::resume_points::ResumePoints;
use crate::{Drafting, Event, Model, Prefix, Request, Result};

/// Unsettled tokens and drafts share the room that a recurrent state has for unconfirmed tokens.
const MAX_UNSETTLED: usize = MAX_UNCONFIRMED / 2;

#[cfg(test)]
thread_local! {
    /// The tokens that were handed out to be hashed or compared, which is the scheduler's cost for long prompts.
    pub(crate) static TOKENS_LOOKED_UP: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// The first `tokens` of a waiting sequence, which the running sequence `computed_by` shares.
#[derive(Clone, Copy)]
pub(crate) struct AwaitedPrefix {
    pub computed_by: u64,
    pub tokens: usize,
}

pub(crate) struct Sequence {
    /// Given by the scheduler, in order of arrival. Sequences that were submitted together share a `request_id`.
    pub id: u64,
    pub request_id: u64,
    model: Arc<Model>,
    /// Those of a dense prefix, the prompt, and then the reply so far.
    pub tokens: Vec<u32>,
    prefix: Option<Prefix>,
    pub inspection: Option<Inspection>,
    pub root: Key,
    /// Whose erasure takes the pages that it adds to the cache.
    pub owner: Option<Owner>,
    /// It keeps the drafter's KV. One that only reads a prompt does so too, for those that will find it cached.
    feeds_drafter: bool,
    /// The first token whose logits are still needed: the last one, unless the prompt is being scored.
    pub first_output: usize,
    pub awaited: Option<AwaitedPrefix>,
    candidates: Vec<u32>,
    prompt_ranks: bool,
    pub resume_points: ResumePoints,
    pub retry: Retry,
    pub speculation: Speculation,
    pub reply: Reply,
}

impl Sequence {
    pub fn new(
        model: Arc<Model>,
        root: Key,
        owner: Option<Owner>,
        mut request: Request,
        events: flume::Sender<Result<Event>>,
    ) -> Self {
        let feeds_drafter = request.drafting.uses_model() && request.prefix.is_none();
        if request.max_tokens.is_some_and(|tokens| tokens <= 1) {
            request.drafting = Drafting::Off;
        }
        let salted = |root: Key| request.cache_salt.as_ref().map_or(root, |salt| root.with("salt", salt.as_bytes()));
        // A reply may quote its owner's text, so it is kept with that owner's other replies, and erased with them.
        let tenant = owner.as_ref().map_or(salted(root), |owner| salted(root).with("owner", &owner.id().to_bytes()));
        let speculation = Speculation::new(request.drafting, tenant, request.text());
        let mut tokens = Vec::new();
        if let Some(prefix) = &request.prefix {
            // The root tells these pages from all others, so any tokens can stand in for unknown ones.
            let known = prefix.0.tokens.iter().copied().chain(iter::repeat(0));
            tokens.extend(known.take(prefix.dense().map_or(0, |kv| kv.tokens)));
        }
        let first_prompt_token = tokens.len();
        tokens.extend(&request.prompt);
        Self {
            id: 0,
            request_id: 0,
            root: salted(request.prefix.as_ref().map_or(root, |prefix| root_after_prefix(root, &prefix.0.name))),
            owner,
            feeds_drafter,
            first_output: if request.prompt_logprobs.is_some() { first_prompt_token } else { tokens.len() - 1 },
            awaited: None,
            resume_points: ResumePoints::new(&model, &request, first_prompt_token),
            retry: Retry::default(),
            speculation,
            prefix: request.prefix.clone(),
            inspection: None,
            candidates: request.candidates.clone(),
            prompt_ranks: request.prompt_ranks,
            reply: Reply::new(model.clone(), request, events),
            model,
            tokens,
        }
    }

    /// The tokens whose KV is all that it needs of them.
    fn reusable(&self) -> &[u32] {
        #[cfg(test)]
        TOKENS_LOOKED_UP.set(TOKENS_LOOKED_UP.get() + self.tokens.len());
        &self.tokens[..self.first_output.min(self.public())]
    }

    pub fn lookup(&self) -> Lookup<'_> {
        Lookup {
            root: self.root,
            tokens: &self.tokens,
            reusable: self.reusable().len(),
            owner: self.owner.as_ref(),
            with_optional: self.may_use_drafter(),
            imported: self.imported(),
            packed: self.packed_tokens(),
            resume_points: &self.resume_points.likely,
            forks: &self.resume_points.forks,
            common: self.resume_points.common,
            is_continued: self.resume_points.is_continued,
            retry: self.retry,
        }
    }

    /// Whether the prompt's own tokens still need logits.
    pub fn is_scoring(&self) -> bool {
        self.first_output + 1 < self.tokens.len()
    }

    /// A prefix comes without the drafter's KV, and the tokens of a probe are not cached.
    fn may_use_drafter(&self) -> bool {
        self.feeds_drafter && self.public() == self.tokens.len()
    }

    /// The rows beyond its last token that could still give a token. Candidates are reported for one row only.
    pub fn most_ahead(&self) -> usize {
        let most = if self.model.has_state() {
            MAX_UNCONFIRMED - (self.tokens.len() - self.settled_end())
        } else {
            usize::MAX
        };
        if self.candidates.is_empty() { most.min(self.reply.tokens_left() - 1) } else { 0 }
    }

    /// Where its tokens are expected to end when they come back as a prompt. Its recurrent state is confirmed only so far,
    /// so that its last snapshot can lie there. A row whose grammar mask comes late is rolled back, so it is not confirmed
    /// either.
    pub fn settled_end(&self) -> usize {
        let least = usize::from(self.reply.grammar.is_some());
        self.tokens.len() - self.reply.unsettled_tokens().clamp(least, MAX_UNSETTLED)
    }

    /// The positions of the tags among its tokens from `first` on, such as `</think>` or `<tool_call>`. A reply that
    /// comes back as history may be spelled otherwise from there on.
    pub fn tags_from(&self, first: usize) -> impl Iterator<Item = usize> {
        (first..self.tokens.len()).filter(|&position| self.model.tokenizer.is_added(self.tokens[position]))
    }

    /// Where its tokens from `first` on go in one group. Only full groups see a packed prefix, and their slots start
    /// after it.
    pub fn slots<'a>(&self, table: &'a PageTable, first: usize) -> Slots<'a> {
        let packed = self.prefix.as_ref().and_then(Prefix::packed).filter(|_| table.kind() == GroupKind::Full);
        let skipped = packed.map_or(0, |_| self.packed_tokens());
        Slots { first_slot: first - skipped, table: &table.pages()[skipped / PAGE_TOKENS..], packed }
    }

    /// How many of its `tokens` a packed prefix stands for. They are listed only if dense KV follows.
    fn packed_tokens(&self) -> usize {
        self.prefix.as_ref().and_then(Prefix::packed).map_or(0, |packed| packed.positions).min(self.imported())
    }

    /// How many of its tokens the cache is to know of.
    pub fn public(&self) -> usize {
        match &self.inspection {
            Some(Inspection::Weigh(weighing)) => weighing.query.first_query,
            _ => self.tokens.len(),
        }
    }

    pub fn dense_prefix(&self) -> Option<&SequenceKv> {
        self.prefix.as_ref().and_then(Prefix::dense)
    }

    /// How many of its tokens are copied from its prefix instead of being computed.
    pub fn imported(&self) -> usize {
        self.dense_prefix().map_or(0, |kv| kv.tokens)
    }

    /// The positions that it does not compute, if its pages start with `cached` tokens.
    pub fn reused(&self, cached: usize) -> usize {
        self.prefix.as_ref().map_or(0, Prefix::positions) + cached.saturating_sub(self.imported())
    }

    /// How many of its reusable tokens `other` starts with too.
    pub fn shared_with(&self, other: &Self) -> usize {
        if self.root != other.root {
            return 0;
        }
        // Hundreds of questions may share a long state, and whole pages compare many times faster than tokens.
        let (own, other) = (self.reusable(), &other.tokens);
        let pages = own.chunks_exact(PAGE_TOKENS).zip(other.chunks_exact(PAGE_TOKENS));
        let whole = pages.take_while(|(a, b)| a == b).count() * PAGE_TOKENS;
        whole + own[whole..].iter().zip(&other[whole..]).take_while(|(a, b)| a == b).count()
    }

    /// Those of `slots` whose logits it needs.
    pub fn outputs(&self, slots: Range<usize>) -> Range<usize> {
        self.first_output.clamp(slots.start, slots.end)..slots.end
    }

    /// Adds its next `count` tokens to `step`, and `verified` of its draft.
    pub fn push_rows(&mut self, pages: &SequencePages, count: usize, verified: usize, step: &mut Step) {
        let slots = pages.computed()..pages.computed() + count;
        let draft = &self.speculation.draft;
        let tokens = self.tokens[slots.clone()].iter().chain(draft[..verified].iter().map(|guess| &guess.token));
        let rows = step.batch.push(tokens, pages.tables().iter().map(|table| self.slots(table, slots.start)));
        // The drafter's KV is made from the hidden states of these rows, as far as it is not cached.
        if let Some(table) = pages.optional()
            && let lacking @ 1.. = (slots.end + verified).saturating_sub(table.computed())
        {
            step.features.push(iter::repeat_n(&0, lacking), [self.slots(table, table.computed())]);
            step.features.outputs.extend(rows.end - lacking..rows.end);
        }
        if let Some(Inspection::Weigh(weighing)) = &self.inspection
            && weighing.counts_any_of(&slots)
        {
            step.batch.probes.push(weighing.probe(step.batch.spans().len() - 1, rows.clone(), slots.clone()));
        }
        for slot in self.outputs(slots.clone()) {
            step.batch.outputs.push(rows.start + slot - slots.start);
            match self.tokens.get(slot + 1) {
                Some(&next) => {
                    step.ranked.extend(self.prompt_ranks.then_some(step.sampling.rows.len()));
                    self.reply.push_scoring_row(next, &mut step.sampling);
                }
                None => {
                    step.candidates
                        .extend(self.candidates.iter().map(|&token| [step.sampling.rows.len() as u32, token]));
                    self.reply.push_sampling_rows(draft, verified, &mut step.sampling);
                }
            }
        }
        step.batch.outputs.extend(rows.end - verified..rows.end);
    }

    /// Takes the next of `weights`, if it had a probe on these `slots`.
    pub fn take_weights(&mut self, slots: &Range<usize>, weights: &mut impl Iterator<Item = Vec<u64>>) {
        if let Some(Inspection::Weigh(weighing)) = &mut self.inspection
            && weighing.counts_any_of(slots)
        {
            weighing.take(weights.next().expect("each probe has weights"), slots.end, slots.end == self.tokens.len());
        }
    }

    /// Ends its export.
    pub fn answer_export(&mut self, kv: Result<SequenceKv>) {
        if let Some(Inspection::Export(to)) = self.inspection.take() {
            // KV that cannot be sent is no longer wanted.
            let _ = to.send(kv);
        }
    }

    /// Takes what was sampled for its first output.
    pub fn take(&mut self, sample: SampleResult) -> Progress {
        self.first_output += 1;
        match sample {
            Err(fault) => self.reply.take_fault(fault),
            Ok(sampled) if self.first_output < self.tokens.len() => {
                self.reply.take_score(sampled);
                Progress::Continues
            }
            Ok(sampled) => {
                self.tokens.push(sampled.token);
                self.speculation.observe(sampled.token);
                self.reply.take_token(sampled)
            }
        }
    }
}
