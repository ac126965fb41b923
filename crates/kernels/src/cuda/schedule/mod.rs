//! Divides a batch's attention among blocks. The division decides the speed and never the bits: see attention.cu.

use std::cmp::Reverse;
use std::iter;

use bytemuck::{Pod, Zeroable};

use super::defines::{BRIEF_TILES, EARLY_SEGMENT, LATE_SEGMENT, NONE};
use crate::{AttentionShape, Mask, PAGE_TOKENS};

const TILE_SLOTS: u32 = PAGE_TOKENS as u32;
/// Segments are short at first, so that a short context fills the card, and then long, so that they are few.
const EARLY_TILES: u32 = 128;
/// The lines that one warp takes.
pub const WARP_LINES: usize = 16;
/// Brief blocks do not overlap on a multiprocessor, so they serve only while each gets at most this many.
const BRIEF_WAVES: usize = 2;

/// How far back the rows of a group see, and how its tiles form segments. Both are fixed for a model.
#[derive(Debug, Clone, Copy)]
pub struct Reach {
    /// As in a [`Mask`].
    pub behind: u32,
    /// Segments are short before this tile.
    pub early_tiles: u32,
}

impl Reach {
    pub fn new(window: Option<usize>) -> Self {
        let behind = Mask::causal_within(window).behind;
        // A short window is a short context, wherever it lies.
        let early_tiles = if behind < EARLY_TILES * TILE_SLOTS { u32::MAX } else { EARLY_TILES };
        Self { behind, early_tiles }
    }

    /// The first tile that the row at `slot` sees.
    pub fn first_tile(self, slot: u32) -> u32 {
        slot.saturating_sub(self.behind) / TILE_SLOTS
    }

    /// The most tiles that `rows` rows see together, wherever they lie.
    fn most_tiles(self, rows: u32) -> u32 {
        self.behind.saturating_add(rows - 1).div_ceil(TILE_SLOTS) + 1
    }

    /// Cuts `tiles` where segments end.
    fn segments(self, [start, end]: [u32; 2]) -> impl Iterator<Item = [u32; 2]> + Clone {
        let size = move |tile: u32| if tile < self.early_tiles { EARLY_SEGMENT } else { LATE_SEGMENT };
        let next = move |tile: u32| (tile + 1).next_multiple_of(size(tile));
        let starts = iter::successors(Some(start), move |&tile| Some(next(tile))).take_while(move |&tile| tile < end);
        starts.map(move |start| [start, next(start).min(end)])
    }
}

/// A span in one group, as the device finds it.
#[derive(Clone, Copy)]
pub struct DeviceSpan {
    pub first_row: u32,
    pub rows: u32,
    pub first_slot: u32,
    /// In a multi-step decode, the device may move the span back by up to this many slots.
    pub max_lag: u32,
    /// Where the id of its page 0 would lie among the batch's tables. Pages behind its window are left out, so this may
    /// have wrapped around.
    pub table: u32,
    pub prefix: Prefix,
}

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
    fn tiles(&self, group: u32, reach: Reach) -> u32 {
        let last_slot = self.first_slot + (self.first_line + self.lines - 1) / group;
        let paged = self.paged_tiles[1].min(last_slot / TILE_SLOTS + 1).saturating_sub(self.paged_tiles[0]);
        self.packed_tiles[1] - self.packed_tiles[0] + paged.min(reach.most_tiles(self.length - self.first_slot))
    }

    /// Whether one warp can take its lines, and each of its tiles can have a warp, whatever the mask.
    fn is_brief(&self, reach: Reach) -> bool {
        let [packed, paged] = [self.packed_tiles, self.paged_tiles].map(|[start, end]| end - start);
        let paged = paged.min(reach.most_tiles(self.length - self.first_slot));
        self.lines as usize <= WARP_LINES && packed.min(paged) == 0 && packed.max(paged) as usize <= BRIEF_TILES
    }

    fn by_segment(self, reach: Reach) -> impl Iterator<Item = Self> + Clone {
        let none = Self { packed_tiles: [0; 2], paged_tiles: [0; 2], ..self };
        let packed = reach.segments(self.packed_tiles).map(move |packed_tiles| Self { packed_tiles, ..none });
        packed.chain(reach.segments(self.paged_tiles).map(move |paged_tiles| Self { paged_tiles, ..none }))
    }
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
    /// For decoding.
    #[default]
    Narrow,
    /// For prefill: they take more lines, so that fewer blocks read each key.
    Wide,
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
    block_sizes: BlockSizes,
    /// How many blocks run at once for each KV head.
    parallel: usize,
    /// How many partial results fit.
    pub partials: usize,
    whole: Vec<Work>,
    pub blocks: Blocks,
    pub works: Vec<Work>,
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
            block_sizes,
            parallel: processors.div_ceil(shape.kv_heads),
            partials,
            whole: Vec::new(),
            blocks: Blocks::default(),
            works: Vec::new(),
            merges: Vec::new(),
        }
    }

    pub fn plan(&mut self, spans: &[DeviceSpan]) {
        let (group, reach, BlockSizes { narrow, wide, .. }) = (self.group, self.reach, self.block_sizes);
        // A span may take two of the smallest blocks, since a wide one would be mostly idle.
        let wide = wide.filter(|_| spans.iter().any(|span| (span.rows * group) as usize > narrow.max(2 * WARP_LINES)));
        let most_lines = wide.unwrap_or(narrow);
        self.whole.clear();
        for span in spans {
            let (lines, length) = (span.rows * group, span.first_slot + span.rows);
            self.whole.extend((0..lines).step_by(most_lines).map(|first_line| Work {
                packed: span.prefix.address,
                first_row: span.first_row,
                first_slot: span.first_slot,
                length,
                table: span.table,
                first_line,
                lines: (lines - first_line).min(most_lines as u32),
                packed_tiles: [0, span.prefix.tiles],
                paged_tiles: [
                    reach.first_tile(span.first_slot - span.max_lag + first_line / group),
                    length.div_ceil(TILE_SLOTS),
                ],
                partial: NONE,
                partial_step: 0,
            }));
        }
        // Blocks start in this order. The short ones fill the gaps at the end, and neighbours share their keys in L2.
        let order =
            |work: &Work| (Reverse(work.tiles(group, reach)), work.first_row, work.paged_tiles, work.first_line);
        self.whole.sort_unstable_by_key(order);
        self.split_long_works();
        self.works.sort_unstable_by_key(order);
        let is_few = self.works.len() * self.block_sizes.brief_shares <= BRIEF_WAVES * self.parallel;
        self.blocks = match wide {
            Some(_) => Blocks::Wide,
            None if is_few && self.works.iter().all(|work| work.is_brief(reach)) => Blocks::Brief,
            None => Blocks::Narrow,
        };
    }

    fn split_long_works(&mut self) {
        let (group, reach) = (self.group, self.reach);
        let fair_share = self.whole.iter().map(|work| work.tiles(group, reach) as usize).sum::<usize>() / self.parallel;
        let mut partial = 0;
        self.works.clear();
        self.merges.clear();
        for &work in &self.whole {
            // The more lines there are, the more it costs to write and merge their partial results.
            let worthwhile = (EARLY_SEGMENT + work.lines / 8) as usize;
            let is_long = work.tiles(group, reach) as usize > worthwhile.max(fair_share / 2);
            let segments = if is_long { work.by_segment(reach).count() as u32 } else { 1 };
            let needed = segments * work.lines;
            if segments == 1 || (partial + needed) as usize > self.partials {
                self.works.push(work);
                continue;
            }
            let parts = work.by_segment(reach).zip(partial..);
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
mod tests;
