//! What the attention kernels are told of a batch.

use bytemuck::{Pod, Zeroable};

use super::reach::{Reach, TILE_SLOTS};
use crate::cuda::defines::{BRIEF_TILES, NONE, PARTITION};

/// The lines that one warp takes.
pub const WARP_LINES: usize = 16;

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

/// A span's packed prefix on the card.
#[derive(Clone, Copy, Default)]
pub struct Prefix {
    pub address: u64,
    /// Of its longest head.
    pub tiles: u32,
}

/// How the tiles of a work are cut into pieces, each of which leaves a partial result.
#[derive(Debug, Clone, Copy)]
pub(super) enum Split {
    /// For the most blocks.
    BySegment,
    /// For the fewest partial results: the packed prefix and the whole partitions in this many pages. The rest by segment.
    ByPartition { pages: u32 },
}

/// One block's share. See kv.cu.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Work {
    packed: u64,
    pub(super) first_row: u32,
    first_slot: u32,
    length: u32,
    table: u32,
    pub(super) first_line: u32,
    pub(super) lines: u32,
    pub(super) packed_tiles: [u32; 2],
    pub(super) paged_tiles: [u32; 2],
    pub(super) partial: u32,
    pub(super) partial_step: u32,
    pub(super) first_shared_row: u32,
    is_sole_reader: u32,
}

impl Work {
    /// All lines of a span over all its tiles, which may be more than a block takes.
    pub(super) fn of(span: &DeviceSpan, group: u32) -> Self {
        let length = span.first_slot + span.rows;
        Self {
            packed: span.prefix.address,
            first_row: span.first_row,
            first_slot: span.first_slot,
            length,
            table: span.table,
            first_line: 0,
            lines: span.rows * group,
            packed_tiles: [0, span.prefix.tiles],
            paged_tiles: [0, length.div_ceil(TILE_SLOTS)],
            partial: NONE,
            partial_step: 0,
            first_shared_row: NONE,
            is_sole_reader: 0,
        }
    }

    /// The tiles that it reads under a causal mask, which is the usual one.
    pub(super) fn tiles(&self, group: u32, reach: Reach) -> u32 {
        let last_slot = self.first_slot + (self.first_line + self.lines - 1) / group;
        let paged = self.paged_tiles[1].min(last_slot / TILE_SLOTS + 1).saturating_sub(self.paged_tiles[0]);
        self.packed_tiles[1] - self.packed_tiles[0] + paged.min(reach.most_tiles(self.length - self.first_slot))
    }

    /// Whether one warp can take its lines, and each of its tiles can have a warp, whatever the mask.
    pub(super) fn is_brief(&self, reach: Reach) -> bool {
        let [packed, paged] = [self.packed_tiles, self.paged_tiles].map(|[start, end]| end - start);
        let paged = paged.min(reach.most_tiles(self.length - self.first_slot));
        self.lines as usize <= WARP_LINES && packed.min(paged) == 0 && packed.max(paged) as usize <= BRIEF_TILES
    }

    pub(super) fn pieces(self, reach: Reach, split: Split) -> impl Iterator<Item = Self> + Clone {
        let [packed, paged] = match split {
            Split::BySegment => [0; 2],
            Split::ByPartition { pages } => [u32::MAX, pages],
        };
        let none = Self { packed_tiles: [0; 2], paged_tiles: [0; 2], ..self };
        let packed = reach.pieces(self.packed_tiles, packed).map(move |packed_tiles| Self { packed_tiles, ..none });
        packed.chain(reach.pieces(self.paged_tiles, paged).map(move |paged_tiles| Self { paged_tiles, ..none }))
    }

    /// Whether one block can fold `lead`, which has its first tiles. A partition's later segments cannot join it once
    /// it has been folded into those before.
    pub(super) fn can_lead_with(self, lead: Self) -> bool {
        let ([_, packed], [_, paged]) = (lead.packed_tiles, lead.paged_tiles);
        let is_in_first_partition = packed.min(paged) == 0 && packed.max(paged) <= PARTITION;
        let ends_partition = match paged {
            0 => packed.is_multiple_of(PARTITION) || packed == self.packed_tiles[1],
            _ => paged.is_multiple_of(PARTITION),
        };
        is_in_first_partition || ends_partition
    }

    /// Only its packed prefix and its first `pages`.
    pub(super) fn up_to(self, pages: usize) -> Self {
        Self { paged_tiles: [0, pages as u32], ..self }
    }

    /// What [`up_to`](Self::up_to) leaves out.
    pub(super) fn after(self, pages: usize) -> Self {
        Self { packed_tiles: [0; 2], paged_tiles: [pages as u32, self.paged_tiles[1]], ..self }
    }

    /// Only its pieces up to and including `last`.
    pub(super) fn through(self, last: Self) -> Self {
        let in_pages = last.paged_tiles[1] > 0;
        let packed_tiles = if in_pages { self.packed_tiles } else { [0, last.packed_tiles[1]] };
        Self { packed_tiles, paged_tiles: [0, last.paged_tiles[1]], ..self }
    }

    /// The same tiles, for `lines` of the shared rows in place of its own.
    pub(super) fn shared(self, first_shared_row: u32, lines: u32) -> Self {
        Self { first_shared_row, lines, partial: 0, partial_step: 0, ..self }
    }

    /// Has each line leave its partial result this many places after its first.
    pub(super) fn moved_on((work, places): (Self, u32)) -> Self {
        Self { partial: work.partial + places, ..work }
    }

    /// Cuts it into works of up to `block_lines` lines.
    pub(super) fn by_block(self, block_lines: usize) -> impl Iterator<Item = Self> {
        (0..self.lines).step_by(block_lines).map(move |first_line| Self {
            first_line,
            lines: (self.lines - first_line).min(block_lines as u32),
            partial: self.partial + first_line * self.partial_step,
            is_sole_reader: u32::from(self.lines as usize <= block_lines),
            ..self
        })
    }

    /// The merges of its lines, each of which leaves `partial_step` results, the first line's from `partial` on.
    pub(super) fn merges(self, group: u32) -> impl Iterator<Item = Merge> {
        (0..self.lines).map(move |own| Merge {
            row: self.first_row + (self.first_line + own) / group,
            head: (self.first_line + own) % group,
            partial: self.partial + own * self.partial_step,
            partials: self.partial_step,
        })
    }
}

/// A row that is attended together with those of other spans. See `Row` in kv.cu.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SharedRow {
    pub(super) index: u32,
    slot: u32,
    length: u32,
    pub(super) partial: u32,
    pub(super) partial_step: u32,
}

impl SharedRow {
    /// The rows of a span, given the work that has all its lines and says where their partial results go.
    pub(super) fn all_of(span: Work, group: u32) -> impl Iterator<Item = Self> {
        (0..span.lines / group).map(move |row| Self {
            index: span.first_row + row,
            slot: span.first_slot + row,
            length: span.length,
            partial: span.partial + row * group * span.partial_step,
            partial_step: span.partial_step,
        })
    }
}

/// A line whose tiles are split among blocks. See attention_merge.cu.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Merge {
    pub(super) row: u32,
    pub(super) head: u32,
    pub(super) partial: u32,
    pub(super) partials: u32,
}
