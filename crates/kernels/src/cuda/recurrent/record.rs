//! The sizes of what the prepare kernel leaves for the scan. recurrent_chunk.cu says the same for the kernels.

use crate::Format;
use crate::cuda::defines::{STATE_CHUNK, bf16_parts};
use crate::state::RecurrentShape;

/// At the end of each row that tensor cores read.
const ROW_PADDING: usize = 16;

#[derive(Clone, Copy)]
pub struct RecordLayout {
    pub shape: RecurrentShape,
    pub format: Format,
}

impl RecordLayout {
    /// Of a value or a readout, between kernels.
    pub fn carried_bytes(self) -> usize {
        if self.format == Format::Bf16 { 2 } else { 4 }
    }

    /// Of one key head's keys and queries.
    pub fn keys_bytes(self) -> usize {
        self.pair_bytes(self.shape.key_dim)
    }

    /// Of the whole record of a chunk.
    pub fn bytes(self) -> usize {
        let RecurrentShape { key_heads, value_heads, .. } = self.shape;
        key_heads * self.keys_bytes() + value_heads * self.mixing_bytes() + self.values_bytes(self.shape.value_width())
    }

    /// Of what a block of the scan reads of a record, if it has so many tiles.
    pub fn stage_bytes(self, tiles: usize) -> usize {
        self.keys_bytes() + self.mixing_bytes() + self.values_bytes(tiles * RecurrentShape::TILE_COLUMNS)
    }

    fn mixing_bytes(self) -> usize {
        self.pair_bytes(STATE_CHUNK)
    }

    fn values_bytes(self, columns: usize) -> usize {
        STATE_CHUNK * columns * self.carried_bytes()
    }

    /// Of two matrices side by side, each with a row of `width` for every token.
    fn pair_bytes(self, width: usize) -> usize {
        STATE_CHUNK * (2 * bf16_parts(self.format) * width * size_of::<u16>() + ROW_PADDING)
    }
}
