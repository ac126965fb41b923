//! Imports and exports of KV, which other threads copy while steps run.
//!
//! A sequence is [`Copying`](Phase::Copying) from the moment that it hands out a job until it has the job's result.
//! Meanwhile it is neither computed, preempted nor dropped, so its pages stay its own.

use std::sync::Arc;

use flume::{Receiver, TryRecvError};
use rekindle_cache::{PageTable, SequencePages};
use rekindle_executor::{Export, Import, KvTransfer, SequenceKv};
use rekindle_kernels::{PAGE_TOKENS, Result};

use super::{Phase, Running, Scheduler};
use crate::inspection::Inspection;
use crate::jobs::Job;
use crate::sequence::Sequence;

/// The most tokens that one job imports. Between two, a cancellation takes effect and other imports have their turn.
const IMPORT_CHUNK: usize = 2048;

pub(super) enum Copied {
    /// The position up to which the pages are now filled.
    Imported(usize),
    Exported(SequenceKv),
}

pub(super) type CopyResult = Receiver<Result<Copied>>;

impl Scheduler {
    /// The jobs that copy KV. They may start once the [ops](rekindle_cache::CacheManager::take_ops) are done.
    pub fn take_copy_jobs(&mut self) -> Vec<Job> {
        std::mem::take(&mut self.copy_jobs)
    }

    /// Starts a job for each sequence that lacks some of its prefix's KV.
    pub(super) fn start_imports(&mut self) {
        for running in self.running.iter_mut().filter(|running| running.phase == Phase::Computing) {
            let computed = running.pages.computed();
            let Some(kv) = running.sequence.dense_prefix().filter(|kv| computed < kv.tokens) else { continue };
            let end = kv.tokens.min(computed + IMPORT_CHUNK);
            let import = plan_import(kv, &running.pages, end);
            let copy = move |transfer: &dyn KvTransfer| transfer.import(&import).map(|()| Copied::Imported(end));
            self.copy_jobs.push(running.start_copy(&self.transfer, copy));
        }
    }

    /// Starts a job for each sequence that has read its prompt for the KV.
    pub(super) fn start_exports(&mut self) {
        for running in self.running.iter_mut().filter(|running| running.ended && running.phase == Phase::Computing) {
            if matches!(&running.sequence.inspection, Some(Inspection::Export(to)) if !to.is_disconnected()) {
                let export = plan_export(&running.pages);
                let copy = move |transfer: &dyn KvTransfer| transfer.export(&export).map(Copied::Exported);
                self.copy_jobs.push(running.start_copy(&self.transfer, copy));
            }
        }
    }

    /// Takes in the copies that have ended. One that has failed ends its own request.
    pub fn finish_copies(&mut self) {
        for running in &mut self.running {
            let result = match running.copy.as_ref().map(Receiver::try_recv) {
                None | Some(Err(TryRecvError::Empty)) => continue,
                Some(Ok(result)) => result,
                Some(Err(TryRecvError::Disconnected)) => {
                    Err(rekindle_kernels::Error::Device("a copy of KV has panicked".into()))
                }
            };
            (running.copy, running.phase) = (None, Phase::Computing);
            match result {
                Ok(Copied::Imported(end)) => running.commit(end, &mut self.cache),
                Ok(Copied::Exported(kv)) => running.sequence.answer_export(Ok(kv)),
                Err(error) if running.ended => running.sequence.answer_export(Err(error.into())),
                Err(error) => {
                    running.sequence.reply.fail(error.into());
                    running.ended = true;
                }
            }
        }
        self.retire();
    }

    /// Drops `sequence`, but leaves it to a job to free its prefix's KV, which may be gigabytes.
    pub(super) fn dispose_of(&mut self, sequence: Sequence) {
        let (request_id, kv) = (sequence.request_id, sequence.dense_prefix().cloned());
        drop(sequence);
        self.copy_jobs.extend(kv.map(|kv| Job::new(request_id, move || drop(kv)).0));
    }
}

impl Running {
    fn start_copy(
        &mut self,
        transfer: &Arc<dyn KvTransfer>,
        copy: impl FnOnce(&dyn KvTransfer) -> Result<Copied> + Send + 'static,
    ) -> Job {
        let transfer = transfer.clone();
        let (job, result) = Job::new(self.sequence.request_id, move || copy(&*transfer));
        (self.copy, self.phase) = (Some(result), Phase::Copying);
        job
    }
}

/// Brings each group to the position `end`, if it is not there yet, and the state too once that is the end of `kv`.
fn plan_import(kv: &SequenceKv, pages: &SequencePages, end: usize) -> Import {
    let groups = pages.tables().iter().zip(&kv.groups).map(|(table, own)| {
        let first = (kv.tokens - own.tokens) / PAGE_TOKENS;
        let depths = (table.computed() / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)).filter(|_| table.computed() < end);
        depths.map(|depth| (depth - first, table.pages()[depth])).collect()
    });
    let state = pages.state().filter(|state| end == kv.tokens && state.computed() < end);
    Import { kv: kv.clone(), groups: groups.collect(), state: state.map_or(Vec::new(), |state| state.pages().to_vec()) }
}

fn plan_export(pages: &SequencePages) -> Export {
    let tokens = pages.computed();
    let needed = |table: &PageTable| {
        let depths = table.kind().pages_before(tokens);
        (table.pages()[depths.clone()].to_vec(), tokens - depths.start * PAGE_TOKENS)
    };
    let state = pages.state().map_or(Vec::new(), |state| state.pages().to_vec());
    Export { tokens, groups: pages.tables().iter().map(needed).collect(), state }
}
