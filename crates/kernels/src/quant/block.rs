//! Reads blocks from the bytes of a GGUF tensor, and turns them into weights.

use std::array::from_fn;

use half::f16;

use super::grid::IQ3_S_GRID;
use super::types::{BLOCK, Quant, Scaling};

/// 32 weights of any type. The type's [`Scaling`] says what the fields mean.
#[derive(Debug, Clone, Copy, Default)]
pub struct Block {
    pub codes: [u8; BLOCK],
    /// This and the offset are the same throughout a group.
    pub scale: f16,
    pub offset: f16,
    pub factors: [i8; 2],
}

impl Block {
    /// Under [`Scaling::Power`], the scale. As in llama.cpp, the exponent 255 is a number like any other, not NaN.
    #[inline(always)]
    pub fn power(&self) -> f32 {
        let exponent = u32::from(self.factors[0].cast_unsigned());
        f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 })
    }

    /// Under [`Scaling::NestedHalves`], one half's factors for the scale and for the offset.
    #[inline(always)]
    pub fn nibble_factors(&self, half: usize) -> [f32; 2] {
        let byte = self.factors[half].cast_unsigned();
        [byte & 15, byte >> 4].map(f32::from)
    }
}

impl Quant {
    /// The block at `index` among the groups in `bytes`.
    #[inline(always)]
    pub(crate) fn block(self, bytes: &[u8], index: usize) -> Block {
        let per_group = self.group() / BLOCK;
        let (group, index) =
            (&bytes[index / per_group * self.group_bytes()..][..self.group_bytes()], index % per_group);
        let half_at = |at: usize| f16::from_le_bytes([group[at], group[at + 1]]);
        let mut block = Block::default();
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 | Self::IQ4_NL => {
                (block.scale, block.codes) = (half_at(0), self.plain_codes(&group[2..]));
            }
            Self::Q4_1 | Self::Q5_1 => {
                (block.scale, block.offset, block.codes) = (half_at(0), half_at(2), self.plain_codes(&group[4..]));
            }
            Self::MXFP4 => (block.factors[0], block.codes) = (group[0].cast_signed(), self.plain_codes(&group[1..])),
            Self::Q4_K | Self::Q5_K => {
                (block.scale, block.offset, block.factors) =
                    (half_at(0), half_at(2), six_bit_factors(&group[4..], index));
                block.codes = bit_field(&group[group.len() - 128 + index / 2 * BLOCK..], index % 2 * 4, 4, 0);
                if self.bits() == 5 {
                    block.codes = join(block.codes, bit_field(&group[16..], index, 1, 4));
                }
            }
            Self::Q6_K => {
                let (side, quarter) = (index / 4, index % 4);
                let low = bit_field(&group[(2 * side + quarter % 2) * BLOCK..], quarter / 2 * 4, 4, 0);
                block.codes = join(low, bit_field(&group[128 + side * BLOCK..], 2 * quarter, 2, 4));
                (block.scale, block.factors) = (half_at(208), from_fn(|half| group[192 + 2 * index + half] as i8));
            }
            Self::Q3_K => {
                block.codes = join(two_bit_codes(&group[32..], index), bit_field(group, index, 1, 2));
                block.scale = half_at(108);
                block.factors = from_fn(|half| {
                    let at = 2 * index + half;
                    signed_factor(group[96 + at % 8] >> (at / 8 * 4), group[104 + at % 4] >> (at / 4 * 2))
                });
            }
            Self::Q2_K => {
                (block.scale, block.offset, block.codes) =
                    (half_at(80), half_at(82), two_bit_codes(&group[16..], index));
                block.factors = from_fn(|half| group[2 * index + half].cast_signed());
            }
            Self::IQ4_XS => {
                (block.scale, block.codes) = (half_at(0), self.plain_codes(&group[8 + 16 * index..][..16]));
                block.factors[0] =
                    signed_factor(group[4 + index / 2] >> (index % 2 * 4), group[2 + index / 4] >> (index % 4 * 2));
            }
            Self::IQ3_S => {
                block.scale = half_at(0);
                block.codes = grid_codes(&group[2 + 8 * index..], group[66 + index], &group[74 + 4 * index..]);
                block.factors[0] = 1 + 2 * (group[106 + index / 2] >> (index % 2 * 4) & 15).cast_signed();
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
        let codes = block.codes.map(f32::from);
        let levels = match self.table() {
            Some(table) => block.codes.map(|code| f32::from(table[usize::from(code & 15)])),
            None => codes.map(|code| code - self.middle() as f32),
        };
        match self.scaling() {
            Scaling::Centered => levels.map(|level| scale * level),
            Scaling::Factor => levels.map(|level| scale * factors[0] * level),
            Scaling::Power => levels.map(|level| block.power() * level),
            Scaling::Halves => from_fn(|i| scale * factors[2 * i / BLOCK] * levels[i]),
            Scaling::Offset => codes.map(|code| scale * code + offset),
            Scaling::Nested => codes.map(|code| scale * factors[0] * code - offset * factors[1]),
            Scaling::NestedHalves => from_fn(|i| {
                let factors = block.nibble_factors(2 * i / BLOCK);
                scale * factors[0] * codes[i] - offset * factors[1]
            }),
        }
    }
}

/// `count` bits of each of the first bytes, moved from bit `from` to bit `to`.
#[inline(always)]
fn bit_field(bytes: &[u8], from: usize, count: usize, to: usize) -> [u8; BLOCK] {
    // x86 has no shift for vectors of bytes, so the compiler would take them one at a time.
    let words: [u64; BLOCK / 8] = bytemuck::pod_read_unaligned(&bytes[..BLOCK]);
    let mask = u64::from_ne_bytes([(1 << count) - 1; 8]);
    bytemuck::cast(words.map(|word| (word >> from & mask) << to))
}

#[inline(always)]
fn join(low: [u8; BLOCK], high: [u8; BLOCK]) -> [u8; BLOCK] {
    let [low, high]: [[u64; BLOCK / 8]; 2] = bytemuck::cast([low, high]);
    bytemuck::cast::<[u64; BLOCK / 8], _>(from_fn(|i| low[i] | high[i]))
}

/// The first four pairs fill the low six bits of eight bytes. The others have the top bits, and four bytes of nibbles.
#[inline(always)]
fn six_bit_factors(bytes: &[u8], index: usize) -> [i8; 2] {
    from_fn(|which| {
        let byte = bytes[4 * which + index % 4];
        (if index < 4 { byte & 63 } else { (bytes[4 + index] >> (4 * which)) & 15 | (byte >> 6) << 4 }) as i8
    })
}

/// Four blocks share 32 bytes, and each has two bits of every byte.
#[inline(always)]
fn two_bit_codes(bytes: &[u8], index: usize) -> [u8; BLOCK] {
    bit_field(&bytes[index / 4 * BLOCK..], index % 4 * 2, 2, 0)
}

/// From −32 to 31, given its low four bits and its high two.
#[inline(always)]
fn signed_factor(low: u8, high: u8) -> i8 {
    (low & 15 | (high & 3) << 4).cast_signed() - 32
}

/// IQ3_S gives each four weights a point of its grid, in nine bits, and each weight a sign.
#[inline(always)]
fn grid_codes(low_bytes: &[u8], ninth_bits: u8, signs: &[u8]) -> [u8; BLOCK] {
    from_fn(|i| {
        let point = usize::from(low_bytes[i / 4]) | usize::from(ninth_bits >> (i / 4) & 1) << 8;
        let (magnitude, is_negative) = (IQ3_S_GRID[point][i % 4], signs[i / 8] >> (i % 8) & 1 == 1);
        if is_negative { 7 - magnitude } else { 8 + magnitude }
    })
}
