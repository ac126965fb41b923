//! Several steps of decoding replies, drafts included, which the device runs without the host.

use rekindle_kernels::multi_step::{DecodeSequence, OPEN, SequenceChain};
use rekindle_kernels::sampling::SampleBatch;
use rekindle_kernels::selection::{Chain, MAX_DEPTH};
use rekindle_kernels::state::StateSpan;
use rekindle_kernels::{Batch, PackedPrefix, PageId, Slots};
use rekindle_models::DraftVocabulary;

/// See [`rekindle_kernels::multi_step`].
#[derive(Debug, Default)]
pub struct MultiStepDecode {
    pub steps: usize,
    pub sequences: Vec<ScheduledSequence>,
    /// Each sequence's first row.
    pub sampling: SampleBatch,
    pub draft_vocabulary: DraftVocabulary,
}

/// A sequence and its pages, which hold its rows of all steps, and in the drafter's group also the last block.
#[derive(Debug)]
pub struct ScheduledSequence {
    pub sequence: DecodeSequence,
    /// One for each of the model's groups.
    pub slots: Vec<SequenceSlots>,
    /// Where the drafter stores its features.
    pub drafter_slots: Option<SequenceSlots>,
    /// Its recurrent state in the first step. Later steps confirm no more, and take no snapshots.
    pub state: Option<StateSpan>,
    /// How the drafter draws, if the sequence has more than one row.
    pub chain: Option<Chain>,
}

/// The [`Slots`] of a sequence's first step.
#[derive(Debug)]
pub struct SequenceSlots {
    pub anchor_slot: usize,
    pub table: Vec<PageId>,
    pub packed: Option<PackedPrefix>,
}

impl From<Slots<'_>> for SequenceSlots {
    fn from(Slots { first_slot, table, packed }: Slots) -> Self {
        Self { anchor_slot: first_slot, table: table.to_vec(), packed }
    }
}

impl SequenceSlots {
    fn after(&self, rows: usize) -> Slots<'_> {
        Slots { first_slot: self.anchor_slot + rows, table: &self.table, packed: self.packed }
    }
}

impl ScheduledSequence {
    /// From the slot of that step's anchor on, as it is planned.
    pub(crate) fn drafter_slots_in(&self, step: usize) -> Slots<'_> {
        self.drafter_slots
            .as_ref()
            .expect("a sequence that drafts has the drafter's pages")
            .after(step * self.sequence.rows)
    }

    fn state_in(&self, step: usize) -> Option<StateSpan> {
        let mut state = self.state.clone()?;
        state.snapshots.retain(|_| step == 0);
        Some(state)
    }
}

/// The batches that follow a step's drafts, in the order in which they run.
#[derive(Default)]
pub(crate) struct Batches {
    pub target: Batch,
    pub features: Batch,
}

impl MultiStepDecode {
    pub fn rows(&self) -> usize {
        self.sequences.iter().map(|scheduled| scheduled.sequence.rows).sum()
    }

    pub fn chains(&self) -> Vec<SequenceChain> {
        let chain = |(sequence_id, scheduled): (usize, &ScheduledSequence)| {
            Some(SequenceChain { sequence_id, chain: scheduled.chain? })
        };
        self.sequences.iter().enumerate().filter_map(chain).collect()
    }

    pub(crate) fn batches(&self, step: usize) -> Batches {
        let Batches { mut target, mut features } = Batches::default();
        for (sequence_id, scheduled) in self.sequences.iter().enumerate() {
            let push = |batch: &mut Batch, tokens: &[u32], groups: &[SequenceSlots]| {
                batch.sequence_ids.push(sequence_id);
                batch.push(tokens, groups.iter().map(|slots| slots.after(step * scheduled.sequence.rows)))
            };
            let tokens = &[OPEN; 1 + MAX_DEPTH][..scheduled.sequence.rows];
            let rows = push(&mut target, tokens, &scheduled.slots);
            target.outputs.extend(rows.clone());
            target.states.extend(scheduled.state_in(step));
            let drafter @ [_] = scheduled.drafter_slots.as_slice() else { continue };
            push(&mut features, tokens, drafter);
            features.outputs.extend(rows);
        }
        Batches { target, features }
    }
}
