//! A request as the scheduler sees it: tokens, and the rows whose logits it still needs.

use std::ops::Range;
use std::sync::Arc;

use rekindle_cache::{Key, PageTable};
use rekindle_executor::Step;
use rekindle_kernels::sampling::Pick;

use crate::reply::{Progress, Reply};
use crate::{Event, Model, Request, Result};

pub(crate) struct Sequence {
    /// The prompt, then the reply so far.
    pub tokens: Vec<u32>,
    pub root: Key,
    /// The first token whose logits are still needed: the last one, unless the prompt is being scored.
    pub first_output: usize,
    /// How much of its start it is waiting for another sequence to compute.
    pub awaited: usize,
    pub reply: Reply,
}

impl Sequence {
    pub fn new(model: Arc<Model>, root: Key, mut request: Request, events: flume::Sender<Result<Event>>) -> Self {
        let tokens = std::mem::take(&mut request.prompt);
        Self {
            root: request.cache_salt.as_ref().map_or(root, |salt| root.with("salt", salt.as_bytes())),
            first_output: if request.prompt_logprobs.is_some() { 0 } else { tokens.len() - 1 },
            awaited: 0,
            reply: Reply::new(model, request, &tokens, events),
            tokens,
        }
    }

    /// The tokens whose KV is all that it needs of them.
    pub fn reusable(&self) -> &[u32] {
        &self.tokens[..self.first_output]
    }

    /// How many of its reusable tokens `other` starts with too.
    pub fn shared_with(&self, other: &Self) -> usize {
        if self.root != other.root {
            return 0;
        }
        self.reusable().iter().zip(&other.tokens).take_while(|(a, b)| a == b).count()
    }

    /// Those of `slots` whose logits it needs.
    pub fn outputs(&self, slots: Range<usize>) -> Range<usize> {
        self.first_output.clamp(slots.start, slots.end)..slots.end
    }

    /// Adds its next `count` tokens to `step`.
    pub fn push_rows(&mut self, table: &PageTable, count: usize, step: &mut Step) {
        let slots = table.computed()..table.computed() + count;
        let rows = step.batch.push(&self.tokens[slots.clone()], slots.start, table.pages(), None);
        for slot in self.outputs(slots.clone()) {
            step.batch.outputs.push(rows.start + slot - slots.start);
            match self.tokens.get(slot + 1) {
                Some(&next) => self.reply.push_scoring_row(next, &mut step.sampling),
                None => self.reply.push_sampling_row(&mut step.sampling),
            }
        }
    }

    /// Takes the pick for its first output.
    pub fn take(&mut self, pick: Pick) -> Progress {
        self.first_output += 1;
        match pick {
            Err(fault) => self.reply.take_fault(fault),
            Ok(picked) if self.first_output < self.tokens.len() => {
                self.reply.take_score(picked);
                Progress::Continues
            }
            Ok(picked) => {
                self.tokens.push(picked.token);
                self.reply.take_token(picked)
            }
        }
    }
}
