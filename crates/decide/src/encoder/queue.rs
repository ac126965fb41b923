//! Packs the waiting rows into passes. It deals only in tokens and page ids.

use std::sync::Arc;

use rekindle_executor::EncoderPlacement;
use rekindle_kernels::{Batch, PAGE_TOKENS, PageId, Slots};

use super::heads::Head;
use crate::QuestionType;

/// The logits of each row of a task.
pub type Outcome = rekindle_engine::Result<Vec<Vec<f32>>>;

pub struct Task {
    heads: Arc<[Head]>,
    tail: Vec<u32>,
    /// Empty for a row that has not run.
    logits: Vec<Vec<f32>>,
    outcome: flume::Sender<Outcome>,
}

impl Task {
    pub fn new(heads: Arc<[Head]>, tail: Vec<u32>, outcome: flume::Sender<Outcome>) -> Self {
        Self { logits: vec![Vec::new(); heads.len()], heads, tail, outcome }
    }

    fn waiting(&self) -> impl Iterator<Item = (usize, &Head)> {
        self.heads.iter().enumerate().filter(|&(row, _)| self.logits[row].is_empty())
    }
}

#[derive(Default)]
pub struct Queue {
    /// In order of arrival.
    pub tasks: Vec<Task>,
    /// The task and the row of each span of the pass under way.
    packed: Vec<(usize, usize)>,
}

impl Queue {
    /// Fills `batch` with the oldest row and as many of its type as fit, from any task. `None` if no row is waiting.
    pub fn pack(&mut self, capacity: &EncoderPlacement, batch: &mut Batch) -> Option<QuestionType> {
        self.tasks.retain(|task| !task.outcome.is_disconnected());
        self.packed.clear();
        batch.clear();
        batch.recurs = true;
        batch.groups.resize_with(1, Default::default);
        let kind = self.tasks.first()?.waiting().next()?.1.kind;
        for (index, task) in self.tasks.iter().enumerate() {
            for (row, head) in task.waiting().filter(|(_, head)| head.kind == kind) {
                let tokens = [&head.tokens[..], &task.tail].concat();
                let pages =
                    batch.groups[0].pages.len()..batch.groups[0].pages.len() + tokens.len().div_ceil(PAGE_TOKENS);
                if batch.tokens.len() + tokens.len() > capacity.tokens
                    || batch.outputs.len() + head.markers.len() > capacity.markers
                    || pages.end > capacity.pages
                {
                    return Some(kind);
                }
                let rows = batch.push(&tokens, [Slots::new(0, &Vec::from_iter(pages.map(|page| page as PageId)))]);
                batch.outputs.extend(head.markers.iter().map(|marker| rows.start + marker));
                self.packed.push((index, row));
            }
        }
        Some(kind)
    }

    /// Takes the logits of the pass that was last packed, and answers the tasks that it finished.
    pub fn complete(&mut self, logits: Vec<f32>) {
        let mut logits = logits.into_iter();
        for (task, row) in self.packed.drain(..) {
            let task = &mut self.tasks[task];
            task.logits[row].extend(logits.by_ref().take(task.heads[row].markers.len()));
        }
        for task in self.tasks.extract_if(.., |task| task.waiting().next().is_none()) {
            // An outcome that cannot be sent is no longer wanted.
            let _ = task.outcome.send(Ok(task.logits));
        }
    }

    pub fn fail_all(self, error: &rekindle_kernels::Error) {
        for task in self.tasks {
            let _ = task.outcome.send(Err(error.clone().into()));
        }
    }
}
