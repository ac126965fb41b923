//! An executor whose picks are a hash of everything that it reads through the page table. A token is its own KV, for
//! the drafter too.

use std::hash::{DefaultHasher, Hash, Hasher};

use rekindle_executor::{Block, Capacity, Copies, DraftCapacity, Drafted, Member, Run, Step};
use rekindle_kernels::run::Gained;
use rekindle_kernels::sampling::{Fault, Logprobs, Pick, Picked, SampleRow};
use rekindle_kernels::selection::{CANDIDATES, Drawn};
use rekindle_kernels::{Batch, PAGE_TOKENS, PageCopy, PageId};

/// Makes the logits NaN from its position on.
pub const POISON: u32 = 255;
pub const DRAFTER: DraftCapacity = DraftCapacity { blocks: 3, slots: 6, depth: 5 };

/// Mostly the model goes round in this loop, so that drafts are often right.
fn looped(token: u32) -> u32 {
    (token + 1) % 7
}

pub fn digest(tokens: &[u32]) -> u32 {
    let mut hasher = DefaultHasher::new();
    tokens.hash(&mut hasher);
    if hasher.finish() % 1000 < 700 {
        tokens.last().map_or(0, |&last| looped(last))
    } else {
        (hasher.finish() % 200) as u32
    }
}

struct Pool(Vec<u32>);

impl Pool {
    fn write(&mut self, table: &[PageId], first_slot: usize, tokens: &[u32]) {
        (first_slot..).zip(tokens).for_each(|(slot, &token)| self.0[address(table, slot)] = token);
    }

    fn read(&self, table: &[PageId], slots: usize) -> Vec<u32> {
        (0..slots).map(|slot| self.0[address(table, slot)]).collect()
    }

    fn copy(&mut self, copies: &[PageCopy]) {
        for copy in copies {
            let from = copy.from as usize * PAGE_TOKENS;
            self.0.copy_within(from..from + copy.tokens, copy.to as usize * PAGE_TOKENS);
        }
    }

    fn store(&mut self, batch: &Batch, tokens: &[u32]) {
        batch
            .spans()
            .iter()
            .for_each(|span| self.write(batch.groups[0].table(span), span.first_slot, &tokens[span.rows.clone()]));
    }
}

fn address(table: &[PageId], slot: usize) -> usize {
    table[slot / PAGE_TOKENS] as usize * PAGE_TOKENS + slot % PAGE_TOKENS
}

pub struct Fake {
    capacity: Capacity,
    target: Pool,
    drafter: Pool,
}

impl Fake {
    pub fn new(capacity: Capacity) -> Self {
        let [target, drafter] = [(); 2].map(|()| Pool(vec![POISON; capacity.pages * PAGE_TOKENS]));
        Self { capacity, target, drafter }
    }

    pub fn copy_pages(&mut self, copies: &Copies) {
        self.target.copy(&copies.target);
        self.drafter.copy(&copies.drafter);
    }

    pub fn draft(&mut self, Block { chain, anchor_slot, pages }: &Block) -> Vec<Drafted> {
        let drafted = |token| Drafted {
            drawn: Drawn { token, candidates: [0; CANDIDATES], tickets: [0; CANDIDATES] },
            confidence: None,
        };
        self.draft_after(chain.anchor, *anchor_slot, pages).into_iter().skip(1).map(drafted).collect()
    }

    pub fn step(&mut self, Step { batch, sampling, features, .. }: &Step) -> Vec<Pick> {
        assert!(batch.spans().len().max(batch.outputs.len()) <= self.capacity.sequences);
        assert!(batch.tokens.len() <= self.capacity.chunk + self.capacity.sequences);
        assert_eq!(batch.outputs.len(), sampling.rows.len());
        self.target.store(batch, &batch.tokens);
        self.drafter.store(features, &Vec::from_iter(features.outputs.iter().map(|&row| batch.tokens[row])));
        let rows: Vec<_> = batch
            .spans()
            .iter()
            .flat_map(|span| span.slots().map(|slot| (batch.groups[0].table(span), slot)))
            .collect();
        batch
            .outputs
            .iter()
            .zip(&sampling.rows)
            .map(|(&output, row)| self.pick(rows[output].0, rows[output].1, row))
            .collect()
    }

    pub fn run(&mut self, run: &Run) -> Vec<Vec<Gained>> {
        assert!(run.steps <= self.capacity.steps && run.rows() <= self.capacity.sequences);
        assert!(run.chains().len() <= DRAFTER.blocks && run.members.len() == run.sampling.rows.len());
        run.members.iter().zip(&run.sampling.rows).map(|(member, row)| self.run_lane(member, row, run.steps)).collect()
    }

    fn run_lane(&mut self, member: &Member, request: &SampleRow, steps: usize) -> Vec<Gained> {
        let (Member { lane, anchor_slot, pages, drafter_pages, chain, .. }, mut gained) = (member, Vec::new());
        let (mut last, last_planned) = (lane.anchor, anchor_slot + (steps - 1) * lane.rows);
        let drafter_end = last_planned + lane.rows.max(chain.map_or(0, |_| DRAFTER.slots));
        assert!(last_planned + lane.rows <= pages.len() * PAGE_TOKENS);
        assert!(drafter_pages.as_ref().is_none_or(|pages| drafter_end <= pages.len() * PAGE_TOKENS));
        for _ in 0..steps {
            let slot = anchor_slot + gained.len();
            let mut tokens =
                chain.map_or(vec![last], |_| self.draft_after(last, slot, drafter_pages.as_ref().unwrap()));
            tokens.truncate(lane.rows);
            self.target.write(pages, slot, &tokens);
            if let Some(own) = drafter_pages {
                assert_eq!(self.drafter.read(own, slot), self.target.read(pages, slot));
                self.drafter.write(own, slot, &tokens);
            }
            for row in 0..lane.rows {
                let pick = self.pick(pages, slot + row, request);
                last = pick.as_ref().map_or(0, |picked| picked.token);
                gained.push(Gained { row, pick });
                if tokens.get(row + 1) != Some(&last) {
                    break;
                }
            }
        }
        gained
    }

    /// The anchor and its draft. The block leaves its slots unfit for later ones.
    fn draft_after(&mut self, anchor: u32, slot: usize, pages: &[PageId]) -> Vec<u32> {
        assert!(!self.drafter.read(pages, slot).contains(&POISON), "the drafter lacks features");
        self.drafter.write(pages, slot, &[POISON; DRAFTER.slots]);
        std::iter::successors(Some(anchor), |&token| Some(looped(token))).take(1 + DRAFTER.depth).collect()
    }

    fn pick(&self, table: &[PageId], slot: usize, row: &SampleRow) -> Pick {
        let seen = self.target.read(table, slot + 1);
        let token = row.forced.unwrap_or(digest(&seen));
        let logprobs =
            row.logprobs.map(|_| Logprobs { chosen: digest(&seen) as f32, top: vec![(token, 0.0)], rank: None });
        if seen.contains(&POISON) { Err(Fault::NotFinite) } else { Ok(Picked { token, logprobs }) }
    }
}
