//! Several steps of decoding replies, drafts included, which the device runs without the host.

use rekindle_kernels::run::{Lane, LaneChain, OPEN};
use rekindle_kernels::sampling::SampleBatch;
use rekindle_kernels::selection::{Chain, MAX_DEPTH};
use rekindle_kernels::{Batch, PackedPrefix, PageId, Slots};

/// See [`rekindle_kernels::run`].
#[derive(Debug, Default)]
pub struct Run {
    pub steps: usize,
    pub members: Vec<Member>,
    /// Each member's first row.
    pub sampling: SampleBatch,
}

/// A reply in a run. It has pages for all its rows of all steps, and in the drafter's group also for the last block.
#[derive(Debug)]
pub struct Member {
    pub lane: Lane,
    /// One for each of the model's groups.
    pub slots: Vec<MemberSlots>,
    /// Where the drafter stores its features.
    pub drafter_slots: Option<MemberSlots>,
    /// How the drafter draws, if the lane has more than one row.
    pub chain: Option<Chain>,
}

/// The [`Slots`] of a member's first step.
#[derive(Debug)]
pub struct MemberSlots {
    pub anchor_slot: usize,
    pub table: Vec<PageId>,
    pub packed: Option<PackedPrefix>,
}

impl From<Slots<'_>> for MemberSlots {
    fn from(Slots { first_slot, table, packed }: Slots) -> Self {
        Self { anchor_slot: first_slot, table: table.to_vec(), packed }
    }
}

impl MemberSlots {
    fn after(&self, rows: usize) -> Slots<'_> {
        Slots { first_slot: self.anchor_slot + rows, table: &self.table, packed: self.packed }
    }
}

/// The batches of one step, in the order in which they run.
#[derive(Default)]
pub(crate) struct Batches {
    pub blocks: Batch,
    pub target: Batch,
    pub features: Batch,
}

impl Run {
    pub fn rows(&self) -> usize {
        self.members.iter().map(|member| member.lane.rows).sum()
    }

    pub fn chains(&self) -> Vec<LaneChain> {
        let chain = |(lane, member): (usize, &Member)| Some(LaneChain { lane, chain: member.chain? });
        self.members.iter().enumerate().filter_map(chain).collect()
    }

    /// `block` has the tokens of a drafter's block.
    pub(crate) fn batches(&self, step: usize, block: &[u32]) -> Batches {
        let Batches { mut blocks, mut target, mut features } = Batches::default();
        for (lane, member) in self.members.iter().enumerate() {
            let push = |batch: &mut Batch, tokens: &[u32], groups: &[MemberSlots]| {
                batch.lanes.push(lane);
                batch.push(tokens, groups.iter().map(|slots| slots.after(step * member.lane.rows)))
            };
            let tokens = &[OPEN; 1 + MAX_DEPTH][..member.lane.rows];
            let rows = push(&mut target, tokens, &member.slots);
            target.outputs.extend(rows.clone());
            let drafter @ [_] = member.drafter_slots.as_slice() else { continue };
            push(&mut features, tokens, drafter);
            features.outputs.extend(rows);
            if member.chain.is_some() {
                let rows = push(&mut blocks, block, drafter);
                blocks.outputs.extend(rows);
            }
        }
        Batches { blocks, target, features }
    }
}
