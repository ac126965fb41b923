//! Fetches the next weights while a product works on the present ones.
//!
//! Where a product reads several panels in turn, the next ones are fetched side by side, a line of each. See
//! [`Streaming`](super::streaming::Streaming) for why it may.

use std::ops::Range;

use super::panel_layout::LINE;
use super::simd::prefetch;

/// Further panels are left to the processor. Only heads wider than 128 have as many.
const MOST_PANELS: usize = 8;

/// Fetches `bytes[range]` at once, as far as there are any.
#[inline]
pub fn prefetch_range(bytes: &[u8], range: Range<usize>) {
    (range.start..range.end.min(bytes.len())).step_by(LINE).for_each(|offset| prefetch(&bytes[offset]));
}

/// Shares the fetching among the tiles that pass over the present weights, so that memory is busy all the time and not
/// only during the first pass. A *turn* is the time that a tile spends on one block of one panel.
#[derive(Clone, Copy)]
pub struct Lookahead {
    /// What all tiles together fetch of each panel for one turn.
    turn_bytes: usize,
    /// The rows whose tiles fetch.
    rows: usize,
    panels: usize,
    panel_stride: usize,
}

impl Lookahead {
    /// For passes that have `rows` rows together, in tiles of `tile_rows`, over panels whose blocks are this large.
    pub fn new([rows, tile_rows]: [usize; 2], panels: usize, panel_stride: usize, block_bytes: usize) -> Self {
        let turn_bytes = block_bytes.div_ceil(panels);
        // With less than a line for each turn, the branch around the fetching would be hard to predict.
        Self { turn_bytes, rows: rows.min(tile_rows * turn_bytes.div_ceil(LINE)), panels, panel_stride }
    }

    /// The part that the pass over `rows` and `blocks` fetches, of as many blocks from `next` on.
    #[inline]
    pub fn share(self, rows: &Range<usize>, next: Option<&[u8]>, blocks: usize) -> Prefetch {
        let Some(next) = next.filter(|_| rows.start < self.rows) else { return Prefetch::NONE };
        let [first, end] = [rows.start, rows.end.min(self.rows)].map(|row| row * self.turn_bytes / self.rows);
        let next = next.as_ptr().wrapping_add(first * blocks * self.panels);
        Prefetch { next, due: next, turn_bytes: end - first, panels: self.panels, panel_stride: self.panel_stride }
    }
}

/// One tile's part. Its addresses are those in the first panel, and need not be valid.
#[derive(Clone, Copy)]
pub struct Prefetch {
    next: *const u8,
    due: *const u8,
    turn_bytes: usize,
    panels: usize,
    panel_stride: usize,
}

impl Prefetch {
    pub const NONE: Self =
        Self { next: std::ptr::null(), due: std::ptr::null(), turn_bytes: 0, panels: 0, panel_stride: 0 };

    /// Fetches what is due in this many turns.
    #[inline(always)]
    pub fn advance(&mut self, turns: usize) {
        self.due = self.due.wrapping_add(turns * self.turn_bytes);
        while self.next < self.due {
            for panel in 0..MOST_PANELS {
                if panel == self.panels {
                    break;
                }
                prefetch(self.next.wrapping_add(panel * self.panel_stride));
            }
            self.next = self.next.wrapping_add(LINE);
        }
    }
}
