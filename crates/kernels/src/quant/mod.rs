//! Quantized weights, in the block types of GGUF files.
//!
//! Every type is read as [`Block`]s of 32 weights, so a back end knows only a type's bits and its [`Scaling`].

mod bits;
mod round;

use std::array::from_fn;
use std::fmt;

pub(crate) use bits::{Piece, Pieces, pack_codes, pieces};
use half::f16;
pub(crate) use round::{round_to_q4, round_to_q8};

/// The weights that share a scale.
pub const BLOCK: usize = 32;

/// A block type, under llama.cpp's name for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[expect(non_camel_case_types, reason = "these are the names that files and people use")]
pub enum Quant {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4_K,
    Q5_K,
    Q6_K,
}

/// How a [`Block`]'s codes become weights. `middle` is `2^(bits − 1)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scaling {
    /// `scale × (code − middle)`
    Centered,
    /// `scale × code + offset`
    Offset,
    /// `scale × factors[0] × code − offset × factors[1]`
    Nested,
    /// `scale × factors[half] × (code − middle)`, for each half of the block
    Halves,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Block {
    pub codes: [u8; BLOCK],
    /// This and the offset are the same throughout a group.
    pub scale: f16,
    pub offset: f16,
    pub factors: [i8; 2],
}

impl Quant {
    pub const ALL: [Self; 8] =
        [Self::Q8_0, Self::Q4_0, Self::Q4_1, Self::Q5_0, Self::Q5_1, Self::Q4_K, Self::Q5_K, Self::Q6_K];

    /// The weights in a *group*, which is what a file stores as a unit. A row is whole groups.
    pub const fn group(self) -> usize {
        match self.scaling() {
            Scaling::Centered | Scaling::Offset => BLOCK,
            Scaling::Nested | Scaling::Halves => 8 * BLOCK,
        }
    }

    pub const fn group_bytes(self) -> usize {
        let scales = match self.scaling() {
            Scaling::Centered => 2,
            Scaling::Offset => 4,
            Scaling::Nested => 16,
            Scaling::Halves => 18,
        };
        scales + self.group() * self.bits() / 8
    }

    pub(crate) const fn bits(self) -> usize {
        match self {
            Self::Q4_0 | Self::Q4_1 | Self::Q4_K => 4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5_K => 5,
            Self::Q6_K => 6,
            Self::Q8_0 => 8,
        }
    }

    pub(crate) const fn middle(self) -> i32 {
        1 << (self.bits() - 1)
    }

    pub(crate) const fn scaling(self) -> Scaling {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 => Scaling::Centered,
            Self::Q4_1 | Self::Q5_1 => Scaling::Offset,
            Self::Q4_K | Self::Q5_K => Scaling::Nested,
            Self::Q6_K => Scaling::Halves,
        }
    }

    /// The block at `index` among the groups in `bytes`.
    #[inline(always)]
    pub(crate) fn block(self, bytes: &[u8], index: usize) -> Block {
        let per_group = self.group() / BLOCK;
        let (group, index) =
            (&bytes[index / per_group * self.group_bytes()..][..self.group_bytes()], index % per_group);
        let half_at = |at: usize| f16::from_le_bytes([group[at], group[at + 1]]);
        let mut block = Block::default();
        match self.scaling() {
            Scaling::Centered => (block.scale, block.codes) = (half_at(0), self.plain_codes(&group[2..])),
            Scaling::Offset => {
                (block.scale, block.offset, block.codes) = (half_at(0), half_at(2), self.plain_codes(&group[4..]));
            }
            Scaling::Nested => {
                (block.scale, block.offset, block.factors) =
                    (half_at(0), half_at(2), six_bit_factors(&group[4..], index));
                block.codes = bit_field(&group[group.len() - 128 + index / 2 * BLOCK..], index % 2 * 4, 4, 0);
                if self.bits() == 5 {
                    block.codes = join(block.codes, bit_field(&group[16..], index, 1, 4));
                }
            }
            Scaling::Halves => {
                let (side, quarter) = (index / 4, index % 4);
                let low = bit_field(&group[(2 * side + quarter % 2) * BLOCK..], quarter / 2 * 4, 4, 0);
                block.codes = join(low, bit_field(&group[128 + side * BLOCK..], 2 * quarter, 2, 4));
                (block.scale, block.factors) = (half_at(208), from_fn(|half| group[192 + 2 * index + half] as i8));
            }
        }
        block
    }

    /// Signed bytes; or the fifth bits if there are any, and then nibbles whose low ones are the block's first half.
    #[inline(always)]
    fn plain_codes(self, bytes: &[u8]) -> [u8; BLOCK] {
        if self.bits() == 8 {
            return from_fn(|i| bytes[i] ^ 0x80);
        }
        let nibbles = &bytes[bytes.len() - BLOCK / 2..];
        let mut codes = [0; BLOCK];
        for (i, byte) in nibbles.iter().enumerate() {
            (codes[i], codes[i + BLOCK / 2]) = (byte & 15, byte >> 4);
        }
        if self.bits() == 5 {
            for (codes, &bits) in codes.as_chunks_mut::<8>().0.iter_mut().zip(bytes) {
                // Gives each byte one of the bits, and then carries it to the top of that byte.
                let spread = (u64::from(bits) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
                let fifths = ((spread + 0x7F7F_7F7F_7F7F_7F7F) >> 3) & 0x1010_1010_1010_1010;
                *codes = (u64::from_le_bytes(*codes) | fifths).to_le_bytes();
            }
        }
        codes
    }

    /// A block's weights, with the bits that llama.cpp gives them.
    #[inline(always)]
    pub(crate) fn weights(self, block: &Block) -> [f32; BLOCK] {
        let (scale, offset, factors) = (block.scale.to_f32(), block.offset.to_f32(), block.factors.map(f32::from));
        let (codes, middle) = (block.codes.map(f32::from), self.middle() as f32);
        match self.scaling() {
            Scaling::Centered => codes.map(|code| scale * (code - middle)),
            Scaling::Offset => codes.map(|code| scale * code + offset),
            Scaling::Nested => codes.map(|code| scale * factors[0] * code - offset * factors[1]),
            Scaling::Halves => from_fn(|i| scale * factors[2 * i / BLOCK] * (codes[i] - middle)),
        }
    }
}

/// `count` bits of each of the first bytes, moved from bit `from` to bit `to`.
#[inline(always)]
fn bit_field(bytes: &[u8], from: usize, count: usize, to: usize) -> [u8; BLOCK] {
    let bytes = &bytes[..BLOCK];
    from_fn(|i| ((bytes[i] >> from) & ((1 << count) - 1)) << to)
}

#[inline(always)]
fn join(low: [u8; BLOCK], high: [u8; BLOCK]) -> [u8; BLOCK] {
    from_fn(|i| low[i] | high[i])
}

/// The first four pairs fill the low six bits of eight bytes. The others have the top bits, and four bytes of nibbles.
#[inline(always)]
fn six_bit_factors(bytes: &[u8], index: usize) -> [i8; 2] {
    from_fn(|which| {
        let byte = bytes[4 * which + index % 4];
        (if index < 4 { byte & 63 } else { (bytes[4 + index] >> (4 * which)) & 15 | (byte >> 6) << 4 }) as i8
    })
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The integer nearest to `x`, ties to even, for `|x| < 2²²`. Unlike a cast it vectorizes on every processor.
#[inline(always)]
pub(crate) fn nearest(x: f32) -> i32 {
    const ROUNDER: f32 = (3 << 22) as f32;
    (x + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// Orders numbers by magnitude, with NaN above all.
#[inline(always)]
pub(crate) fn magnitude(x: f32) -> i32 {
    x.abs().to_bits() as i32
}
