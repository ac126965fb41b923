//! Requests that want something other than a reply: their prompt's KV, or the attention that it pays to its keys.

use std::ops::Range;

use rekindle_executor::SequenceKv;
use rekindle_kernels::{PAGE_TOKENS, Probe};

use crate::Result;

/// Asks for the weight that a prompt's last tokens give to some of its keys.
///
/// Their softmax takes in the prompt's first page, the pages of `keys`, and their own from `tail` on.
#[derive(Debug, Clone)]
pub struct KeyQuery {
    /// The first token whose attention counts. From it on, the prompt is computed even if it is cached, and is not
    /// cached afterwards.
    pub first_query: usize,
    /// Not empty, and starts at a multiple of [`PAGE_TOKENS`].
    pub keys: Range<usize>,
    pub tail: usize,
}

pub(crate) enum Inspection {
    Export(flume::Sender<Result<SequenceKv>>),
    Weigh(Weighing),
}

pub(crate) struct Weighing {
    pub query: KeyQuery,
    /// Earlier queries are in the totals, and must not count again after a preemption.
    next_query: usize,
    totals: Vec<u64>,
    answer: flume::Sender<Result<Vec<f32>>>,
}

impl Weighing {
    pub fn new(query: KeyQuery, answer: flume::Sender<Result<Vec<f32>>>) -> Self {
        Self { next_query: query.first_query, query, totals: Vec::new(), answer }
    }

    pub fn counts_any_of(&self, slots: &Range<usize>) -> bool {
        self.next_query < slots.end
    }

    /// The probe for a span that holds these `slots` in these `rows`.
    pub fn probe(&self, span: usize, rows: Range<usize>, slots: Range<usize>) -> Probe {
        Probe {
            span,
            rows: rows.start + self.next_query.saturating_sub(slots.start)..rows.end,
            scored: self.pages(),
            tail: self.query.tail / PAGE_TOKENS,
        }
    }

    /// Takes the weights of the queries before `end`, and answers if those were the `last`.
    pub fn take(&mut self, weights: Vec<u64>, end: usize, last: bool) {
        self.totals.resize(weights.len(), 0);
        self.totals.iter_mut().zip(weights).for_each(|(total, weight)| *total += weight);
        self.next_query = end;
        if last {
            let heads = self.totals.chunks_exact(self.pages().len() * PAGE_TOKENS);
            let totals = heads.flat_map(|head| &head[..self.query.keys.len()]);
            let _ = self.answer.send(Ok(totals.map(|&total| total as f32 / Probe::UNITS).collect()));
        }
    }

    fn pages(&self) -> Range<usize> {
        self.query.keys.start / PAGE_TOKENS..self.query.keys.end.div_ceil(PAGE_TOKENS)
    }
}
