//! Where the integer kernels expect each code and each scale.
//!
//! As with floats, a *panel* is two vectors of outputs, and a lane is one output. A *step* is four of a block's inputs,
//! whose codes fill a lane. A panel is a run of *units*, each as large as a vector:
//!
//! | For each | Units | Holding |
//! |---|---|---|
//! | group | 0, 1 or 2 | every output's f16 scale and then its offset, if the type has them |
//! | block | 0, ½ or 1 | every output's first factor and then its second, if the type has them |
//! | block | 2 × bits | codes, for the first and the second vector in turn; see [`Pieces`] |

use half::f16;

use crate::quant::{BLOCK, Block, Pieces, Quant, Scaling, pack_codes};

/// Steps in a block.
pub const STEPS: usize = BLOCK / 4;

/// A block's codes in the order of [`input_at`].
pub type Steps = [[u8; 4]; STEPS];

/// The input that a byte of a step stands for. In this order inputs are quantized with no shuffle, and the first four
/// steps are the block's first half.
#[inline(always)]
pub const fn input_at(step: usize, byte: usize) -> usize {
    step / 4 * 16 + 4 * byte + step % 4
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BlockLayout {
    pub quant: Quant,
    pub lanes: usize,
}

impl Quant {
    /// The memory that a row of `columns` weights takes on the CPU back end.
    pub const fn row_bytes_on_cpu(self, columns: usize) -> usize {
        let layout = BlockLayout { quant: self, lanes: 1 };
        layout.panel_bytes(columns / BLOCK) / layout.panel_width()
    }
}

/// Where the parts of one block lie in its panel, in bytes.
#[derive(Clone, Copy)]
pub struct Places {
    pub scales: usize,
    pub factors: usize,
    pub codes: usize,
}

impl BlockLayout {
    /// Outputs in a panel.
    pub const fn panel_width(self) -> usize {
        2 * self.lanes
    }

    pub const fn unit(self) -> usize {
        4 * self.lanes
    }

    const fn has_scales(self) -> bool {
        !matches!(self.quant.scaling(), Scaling::Power)
    }

    const fn has_offsets(self) -> bool {
        self.quant.scaling().offsets() > 0
    }

    const fn factor_bytes(self) -> usize {
        self.quant.scaling().factors() * self.panel_width()
    }

    pub const fn group_blocks(self) -> usize {
        self.quant.group() / BLOCK
    }

    const fn header_bytes(self) -> usize {
        (self.has_scales() as usize + self.has_offsets() as usize) * self.unit()
    }

    const fn block_bytes(self) -> usize {
        self.factor_bytes() + 2 * self.quant.bits() * self.unit()
    }

    /// The bytes of `blocks` blocks of one panel. They are whole groups.
    #[inline(always)]
    pub const fn panel_bytes(self, blocks: usize) -> usize {
        blocks / self.group_blocks() * self.header_bytes() + blocks * self.block_bytes()
    }

    #[inline(always)]
    pub const fn places(self, block: usize) -> Places {
        let factors = self.panel_bytes(block) + self.header_bytes();
        Places {
            scales: self.panel_bytes(block - block % self.group_blocks()),
            factors,
            codes: factors + self.factor_bytes(),
        }
    }

    /// Writes one output's block at `index`. `pieces` are those of this type, and `steps` are the block's codes.
    #[inline(always)]
    pub fn put(self, pieces: &Pieces, panel: &mut [u8], output: usize, index: usize, block: &Block, steps: Steps) {
        let (Places { scales, factors, codes }, unit) = (self.places(index), self.unit());
        if self.has_scales() {
            panel[scales + 2 * output..][..2].copy_from_slice(&block.scale.to_le_bytes());
        }
        if self.has_offsets() {
            panel[scales + unit + 2 * output..][..2].copy_from_slice(&block.offset.to_le_bytes());
        }
        for which in 0..self.quant.scaling().factors() {
            panel[factors + which * self.panel_width() + output] = block.factors[which].cast_unsigned();
        }
        let to = &mut panel[codes..][..2 * self.quant.bits() * unit];
        for (word, to) in pack_codes(pieces, steps).into_iter().zip(to.chunks_exact_mut(2 * unit)) {
            to[4 * output..][..4].copy_from_slice(&word.to_le_bytes());
        }
    }

    /// Reads back what [`put`](Self::put) wrote.
    #[inline(always)]
    pub fn get(self, pieces: &Pieces, panel: &[u8], output: usize, index: usize) -> Block {
        let (Places { scales, factors, codes }, unit) = (self.places(index), self.unit());
        let half_at = |at: usize| f16::from_le_bytes([panel[at + 2 * output], panel[at + 2 * output + 1]]);
        let mut block = Block::default();
        if self.has_scales() {
            block.scale = half_at(scales);
        }
        if self.has_offsets() {
            block.offset = half_at(scales + unit);
        }
        for which in 0..self.quant.scaling().factors() {
            block.factors[which] = panel[factors + which * self.panel_width() + output].cast_signed();
        }
        let word =
            |word: usize| bytemuck::pod_read_unaligned::<u32>(&panel[codes + 2 * word * unit + 4 * output..][..4]);
        for (step, pieces) in pieces.iter().enumerate() {
            let joined = pieces.iter().fold(0, |joined, piece| joined | (word(piece.word) >> piece.shift) & piece.mask);
            for (byte, code) in joined.to_le_bytes().into_iter().enumerate() {
                block.codes[input_at(step, byte)] = code;
            }
        }
        block
    }
}
