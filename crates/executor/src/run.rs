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

/// A reply in a run. Its pages have room for all its rows of all steps, and the drafter's also for the last block.
#[derive(Debug)]
pub struct Member {
    pub lane: Lane,
    pub anchor_slot: usize,
    pub pages: Vec<PageId>,
    pub packed: Option<PackedPrefix>,
    /// Where the drafter stores its features.
    pub drafter_pages: Option<Vec<PageId>>,
    /// How the drafter draws, if the lane has more than one row.
    pub chain: Option<Chain>,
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
            let push = |batch: &mut Batch, tokens: &[u32], pages: &[PageId]| {
                batch.lanes.push(lane);
                batch.push(
                    tokens,
                    [Slots {
                        first_slot: member.anchor_slot + step * member.lane.rows,
                        table: pages,
                        packed: member.packed,
                    }],
                )
            };
            let tokens = &[OPEN; 1 + MAX_DEPTH][..member.lane.rows];
            let rows = push(&mut target, tokens, &member.pages);
            target.outputs.extend(rows.clone());
            let Some(pages) = &member.drafter_pages else { continue };
            push(&mut features, tokens, pages);
            features.outputs.extend(rows);
            if member.chain.is_some() {
                let rows = push(&mut blocks, block, pages);
                blocks.outputs.extend(rows);
            }
        }
        Batches { blocks, target, features }
    }
}
