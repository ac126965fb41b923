//! Which tiles a group's rows see, and how tiles form segments.

use std::iter;

use crate::cuda::defines::{EARLY_SEGMENT, PARTITION};
use crate::{Mask, PAGE_TOKENS};

pub const TILE_SLOTS: u32 = PAGE_TOKENS as u32;
/// Segments are short at first, so that a short context fills the card, and then long, so that they are few.
const EARLY_TILES: u32 = 128;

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

    pub fn has_window(self) -> bool {
        self.behind != Mask::CAUSAL.behind
    }

    /// The first tile that the row at `slot` sees.
    pub fn first_tile(self, slot: u32) -> u32 {
        slot.saturating_sub(self.behind) / TILE_SLOTS
    }

    /// The most tiles that `rows` rows see together, wherever they lie.
    pub(super) fn most_tiles(self, rows: u32) -> u32 {
        self.behind.saturating_add(rows - 1).div_ceil(TILE_SLOTS) + 1
    }

    fn segment_tiles(self, tile: u32) -> u32 {
        if tile < self.early_tiles { EARLY_SEGMENT } else { PARTITION }
    }

    /// The first tile of the segment in which `tile` lies.
    pub(super) fn segment_start(self, tile: u32) -> u32 {
        tile - tile % self.segment_tiles(tile)
    }

    /// Cuts `tiles` where partitions end, and from the partition of `first_cut` on also where segments end.
    pub(super) fn pieces(self, [start, end]: [u32; 2], first_cut: u32) -> impl Iterator<Item = [u32; 2]> + Clone {
        let next = move |tile: u32| {
            let tiles = if tile / PARTITION < first_cut / PARTITION { PARTITION } else { self.segment_tiles(tile) };
            (tile + 1).next_multiple_of(tiles)
        };
        let starts = iter::successors(Some(start), move |&tile| Some(next(tile))).take_while(move |&tile| tile < end);
        starts.map(move |start| [start, next(start).min(end)])
    }
}
