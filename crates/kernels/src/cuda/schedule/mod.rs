//! Divides a batch's attention among blocks. The division decides the speed and never the bits: see attention_tiles.cu.

mod reach;
mod sharing;
#[cfg(test)]
mod tests;
mod work;

use std::cmp::Reverse;
use std::mem;

pub use reach::Reach;
use work::Split;
pub use work::{DeviceSpan, Merge, Prefix, SharedRow, WARP_LINES, Work};

use super::defines::{EARLY_SEGMENT, MAX_PARTITIONED_HEAD_DIM, NONE};
use crate::shared_prefix::SharedPrefixes;
use crate::{AttentionShape, GroupTables};

/// Brief blocks do not overlap on a multiprocessor, so they serve only while each gets at most this many.
const BRIEF_WAVES: usize = 2;
/// From this many tiles for each block that runs at once, whole partitions keep the card busy.
const MIN_SHARE_FOR_PARTITIONS: usize = 7;
/// The indices of the two lists of works.
const WIDE: usize = 0;
const NARROW: usize = 1;

/// The kinds of block. A step launches wide blocks, and then narrow or brief ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blocks {
    /// For prefill and for the rows that share a prefix: they take more lines, so that fewer blocks read each key.
    Wide,
    /// For decoding.
    Narrow,
    /// Few and short, so their latency is all that counts.
    Brief,
}

/// What the blocks of each kind take.
#[derive(Debug, Clone, Copy)]
pub struct BlockSizes {
    /// In lines.
    pub narrow: usize,
    /// In lines, or `None` if there is no such kernel.
    pub wide: Option<usize>,
    /// How many brief blocks share a head.
    pub brief_shares: usize,
}

pub struct Schedule {
    group: u32,
    pub reach: Reach,
    /// Whether early segments form partitions.
    joins_segments: bool,
    block_sizes: BlockSizes,
    /// How many blocks run at once for each KV head.
    parallel: usize,
    /// How many partial results fit, and how many of them the plan has taken.
    pub partials: usize,
    taken_partials: u32,
    prefixes: SharedPrefixes,
    /// For each span, whether its rows are among the `shared_rows`.
    is_shared: Vec<bool>,
    /// The works of the wide blocks, and those of the others.
    pub works: [Vec<Work>; 2],
    /// Whether brief blocks take those others.
    pub is_brief: bool,
    pub shared_rows: Vec<SharedRow>,
    pub merges: Vec<Merge>,
}

impl Schedule {
    pub fn new(
        shape: AttentionShape,
        reach: Reach,
        block_sizes: BlockSizes,
        processors: usize,
        partials: usize,
    ) -> Self {
        Self {
            group: (shape.query_heads / shape.kv_heads) as u32,
            reach,
            joins_segments: shape.head_dim <= MAX_PARTITIONED_HEAD_DIM,
            block_sizes,
            parallel: processors.div_ceil(shape.kv_heads),
            partials,
            taken_partials: 0,
            prefixes: SharedPrefixes::default(),
            is_shared: Vec::new(),
            works: Default::default(),
            is_brief: false,
            shared_rows: Vec::new(),
            merges: Vec::new(),
        }
    }

    /// `spans` are those of `tables`.
    pub fn plan(&mut self, spans: &[DeviceSpan], tables: &GroupTables) {
        let (group, reach) = (self.group, self.reach);
        self.works.iter_mut().for_each(Vec::clear);
        self.shared_rows.clear();
        self.merges.clear();
        self.taken_partials = 0;
        self.is_shared.clear();
        self.is_shared.resize(spans.len(), false);

        self.plan_shared_prefixes(spans, tables);
        for (span, _) in spans.iter().zip(&self.is_shared).filter(|&(_, is_shared)| !is_shared) {
            let whole = Work::of(span, group);
            let (list, block_lines) = self.blocks_for(whole.lines);
            self.works[list].extend(whole.by_block(block_lines).map(|mut work| {
                work.paged_tiles[0] = reach.first_tile(span.first_slot - span.max_lag + work.first_line / group);
                work
            }));
        }
        for list in 0..self.works.len() {
            let mut works = mem::take(&mut self.works[list]);
            // Blocks start in this order. The short ones fill the gaps at the end, and neighbours share their keys in L2.
            let order =
                |work: &Work| (Reverse(work.tiles(group, reach)), work.first_row, work.paged_tiles, work.first_line);
            works.sort_unstable_by_key(order);
            self.split_long_works(list, &mut works);
            works.sort_unstable_by_key(order);
            self.works[list] = works;
        }
        let narrow = &self.works[NARROW];
        let is_few = narrow.len() * self.block_sizes.brief_shares <= BRIEF_WAVES * self.parallel;
        self.is_brief = is_few && narrow.iter().all(|work| work.is_brief(reach));
    }

    /// Which list of works suits this many lines on the same keys, and the lines that its blocks take.
    fn blocks_for(&self, lines: u32) -> (usize, usize) {
        let BlockSizes { narrow, wide, .. } = self.block_sizes;
        // The lines may take two of the smallest blocks, since a wide one would be mostly idle.
        let wide = wide.filter(|_| lines as usize > narrow.max(2 * WARP_LINES));
        wide.map_or((NARROW, narrow), |wide| (WIDE, wide))
    }

    fn has_partials_for(&self, count: u32) -> bool {
        (self.taken_partials + count) as usize <= self.partials
    }

    /// Gives each line of `work` room for this many partial results, and a merge.
    fn take_partials(&mut self, mut work: Work, pieces: u32) -> Work {
        (work.partial, work.partial_step) = (self.taken_partials, pieces);
        self.taken_partials += pieces * work.lines;
        self.merges.extend(work.merges(self.group));
        work
    }

    /// How to split the first `pages` of works that have `fair_share` tiles for each block that runs at once.
    /// Narrow blocks leave small partial results, and need the short segments to fill the gaps between the long ones.
    fn split_for(&self, list: usize, fair_share: usize, pages: u32) -> Split {
        match self.joins_segments && list == WIDE && fair_share >= MIN_SHARE_FOR_PARTITIONS {
            true => Split::ByPartition { pages },
            false => Split::BySegment,
        }
    }

    /// Replaces each work that would hold the launch up by one for each of its pieces.
    fn split_long_works(&mut self, list: usize, works: &mut Vec<Work>) {
        let (group, reach) = (self.group, self.reach);
        let fair_share = works.iter().map(|work| work.tiles(group, reach) as usize).sum::<usize>() / self.parallel;
        let split = self.split_for(list, fair_share, u32::MAX);
        for index in 0..works.len() {
            let work = works[index];
            // The more lines there are, the more it costs to write and merge their partial results.
            let worthwhile = (EARLY_SEGMENT + work.lines / 8) as usize;
            let is_long = work.partial == NONE && work.tiles(group, reach) as usize > worthwhile.max(fair_share / 2);
            let pieces = if is_long { work.pieces(reach, split).count() as u32 } else { 1 };
            if pieces > 1 && self.has_partials_for(pieces * work.lines) {
                works.extend(self.take_partials(work, pieces).pieces(reach, split).zip(0..).map(Work::moved_on));
                works.swap_remove(index);
            }
        }
    }
}
