//! Divides a batch's attention among blocks. The division decides the speed and never the bits: see attention.cu.

use std::cmp::Reverse;
use std::iter;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::{AttentionShape, Batch, PAGE_TOKENS, Span};

/// Segments are short at first, so that a short context fills the card, and then long, so that they are few.
pub const EARLY_TILES: u32 = 128;
pub const EARLY_SEGMENT: u32 = 4;
pub const LATE_SEGMENT: u32 = 16;
/// The lines that four warps take.
pub const NARROW_LINES: usize = 64;
/// The lines that one warp takes.
const WARP_LINES: u32 = 16;
/// Brief blocks do not overlap on a multiprocessor, so they serve only while each gets at most this many.
const BRIEF_WAVES: usize = 2;
pub const NONE: u32 = u32::MAX;

/// One block's share. See kv.cu.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Work {
    packed: u64,
    first_row: u32,
    first_slot: u32,
    length: u32,
    table: u32,
    first_line: u32,
    lines: u32,
    packed_tiles: [u32; 2],
    paged_tiles: [u32; 2],
    partial: u32,
    partial_step: u32,
}

impl Work {
    /// The tiles that it reads under a causal mask, which is the usual one.
    fn tiles(&self, group: u32) -> u32 {
        let last_slot = self.first_slot + (self.first_line + self.lines - 1) / group;
        let paged_end = self.paged_tiles[1].min(last_slot / PAGE_TOKENS as u32 + 1);
        self.packed_tiles[1] - self.packed_tiles[0] + paged_end.saturating_sub(self.paged_tiles[0])
    }

    /// Whether one warp can take its lines, and it lies within a segment of the early size.
    fn is_brief(&self) -> bool {
        let [packed, paged] = [self.packed_tiles, self.paged_tiles].map(|[start, end]| end - start);
        self.lines <= WARP_LINES && packed.min(paged) == 0 && packed.max(paged) <= EARLY_SEGMENT
    }

    fn by_segment(self) -> impl Iterator<Item = Self> + Clone {
        let packed = segments(self.packed_tiles[1]).map(move |s| Self {
            packed_tiles: [s.start, s.end],
            paged_tiles: [0; 2],
            ..self
        });
        let paged = segments(self.paged_tiles[1]).map(move |s| Self {
            packed_tiles: [0; 2],
            paged_tiles: [s.start, s.end],
            ..self
        });
        packed.chain(paged)
    }
}

fn segments(tiles: u32) -> impl Iterator<Item = Range<u32>> + Clone {
    let end = |start: u32| start + if start < EARLY_TILES { EARLY_SEGMENT } else { LATE_SEGMENT };
    let starts = iter::successors(Some(0), move |&start| Some(end(start))).take_while(move |&start| start < tiles);
    starts.map(move |start| start..end(start).min(tiles))
}

/// A line whose segments are computed apart. See attention.cu.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Merge {
    row: u32,
    head: u32,
    partial: u32,
    segments: u32,
}

/// A span's packed prefix on the card.
#[derive(Clone, Copy, Default)]
pub struct Prefix {
    pub address: u64,
    /// Of its longest head.
    pub tiles: u32,
}

/// The kind of block that suits a batch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Blocks {
    /// Few and short, so their latency is all that counts.
    Brief,
    /// Of up to [`NARROW_LINES`].
    #[default]
    Narrow,
    /// Of twice as many.
    Wide,
}

pub struct Schedule {
    group: u32,
    /// How many blocks run at once for each KV head.
    parallel: usize,
    /// How many partial results there is room for.
    partials: usize,
    /// Whether blocks may take twice [`NARROW_LINES`], which halves the keys that prefill reads.
    may_widen: bool,
    whole: Vec<Work>,
    pub blocks: Blocks,
    pub works: Vec<Work>,
    pub merges: Vec<Merge>,
}

impl Schedule {
    pub fn new(shape: AttentionShape, processors: usize, partials: usize, may_widen: bool) -> Self {
        Self {
            group: (shape.query_heads / shape.kv_heads) as u32,
            parallel: processors.div_ceil(shape.kv_heads),
            partials,
            may_widen,
            whole: Vec::new(),
            blocks: Blocks::default(),
            works: Vec::new(),
            merges: Vec::new(),
        }
    }

    pub fn plan(&mut self, batch: &Batch, mut prefix_of: impl FnMut(&Span) -> Prefix) {
        let group = self.group;
        let lines_of = |span: &Span| span.rows.len() * group as usize;
        let wide = self.may_widen && batch.spans().iter().any(|span| lines_of(span) > NARROW_LINES);
        let block_lines = NARROW_LINES << u8::from(wide);
        self.whole.clear();
        for span in batch.spans() {
            let prefix = prefix_of(span);
            self.whole.extend((0..lines_of(span)).step_by(block_lines).map(|first_line| Work {
                packed: prefix.address,
                first_row: span.rows.start as u32,
                first_slot: span.first_slot as u32,
                length: span.slots().end as u32,
                table: span.pages.start as u32,
                first_line: first_line as u32,
                lines: block_lines.min(lines_of(span) - first_line) as u32,
                packed_tiles: [0, prefix.tiles],
                paged_tiles: [0, span.pages.len() as u32],
                partial: NONE,
                partial_step: 0,
            }));
        }
        self.whole.sort_unstable_by_key(|work| Reverse(work.tiles(group)));
        self.split_long_works();
        // Blocks start in this order, and the short ones fill the gaps at the end.
        self.works.sort_unstable_by_key(|work| Reverse(work.tiles(group)));
        let brief = self.works.len() <= BRIEF_WAVES * self.parallel && self.works.iter().all(Work::is_brief);
        self.blocks = match (wide, brief) {
            (true, _) => Blocks::Wide,
            (false, true) => Blocks::Brief,
            (false, false) => Blocks::Narrow,
        };
    }

    fn split_long_works(&mut self) {
        let group = self.group;
        let fair_share = self.whole.iter().map(|work| work.tiles(group) as usize).sum::<usize>() / self.parallel;
        let mut partial = 0;
        self.works.clear();
        self.merges.clear();
        for &work in &self.whole {
            // The more lines there are, the more it costs to write and merge their partial results.
            let worthwhile = (EARLY_SEGMENT + work.lines / 8) as usize;
            let segments = work.by_segment().count() as u32;
            let needed = segments * work.lines;
            if work.tiles(group) as usize <= worthwhile.max(fair_share / 2)
                || (partial + needed) as usize > self.partials
            {
                self.works.push(work);
                continue;
            }
            let parts = work.by_segment().zip(partial..);
            self.works.extend(parts.map(|(part, partial)| Work { partial, partial_step: segments, ..part }));
            self.merges.extend((0..work.lines).map(|own| {
                let line = work.first_line + own;
                Merge {
                    row: work.first_row + line / group,
                    head: line % group,
                    partial: partial + own * segments,
                    segments,
                }
            }));
            partial += needed;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    /// The packed and the paged tiles that reach each row and head, in the order in which they are folded.
    fn tiles_by_line(schedule: &Schedule) -> HashMap<(u32, u32), [Vec<u32>; 2]> {
        let (mut lines, mut partials) = (HashMap::new(), HashMap::new());
        for (work, own) in schedule.works.iter().flat_map(|work| (0..work.lines).map(move |own| (work, own))) {
            let line = work.first_line + own;
            let line = (work.first_row + line / schedule.group, line % schedule.group);
            let tiles = [work.packed_tiles, work.paged_tiles].map(|[start, end]| Vec::from_iter(start..end));
            if work.partial == NONE {
                assert!(lines.insert(line, tiles).is_none());
            } else {
                let partial = work.partial + own * work.partial_step;
                assert!((partial as usize) < schedule.partials && partials.insert(partial, (line, tiles)).is_none());
            }
        }
        for merge in &schedule.merges {
            let mut merged = [Vec::new(), Vec::new()];
            for partial in merge.partial..merge.partial + merge.segments {
                let (line, tiles) = partials.remove(&partial).unwrap();
                assert_eq!(line, (merge.row, merge.head));
                merged.iter_mut().zip(tiles).for_each(|(merged, tiles)| merged.extend(tiles));
            }
            assert!(lines.insert((merge.row, merge.head), merged).is_none());
        }
        lines
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn every_line_meets_each_of_its_tiles_once_and_in_order(
            spans in prop::collection::vec((prop_oneof![Just(1), 1..90usize], 0..12_000usize), 1..5),
            group in 1..8usize,
            packed_tiles in prop_oneof![Just(0), 0..140u32],
            partials in prop_oneof![0..300usize, Just(30_000)],
        ) {
            let mut batch = Batch::default();
            for (rows, first_slot) in spans {
                batch.push(&vec![0; rows], [crate::Slots::new(first_slot, &[0; 200])]);
            }
            let shape = AttentionShape { layers: 1, query_heads: 2 * group, kv_heads: 2, head_dim: 64 };
            let mut schedule = Schedule::new(shape, 132, partials, true);
            schedule.plan(&batch, |_| Prefix { address: 0, tiles: packed_tiles });

            let lines = tiles_by_line(&schedule);
            prop_assert_eq!(lines.len(), batch.tokens.len() * group);
            for ((row, _), tiles) in lines {
                let span = batch.spans().iter().find(|span| span.rows.contains(&(row as usize))).unwrap();
                prop_assert_eq!(tiles, [packed_tiles, span.pages.len() as u32].map(|end| Vec::from_iter(0..end)));
            }
        }
    }
}
