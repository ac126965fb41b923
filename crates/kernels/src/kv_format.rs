//! How pages hold keys and values: in the model's format, or rounded to 8 bits.

use std::fmt;

use crate::Format;

/// How pages and packed prefixes hold keys and values. Recurrent states are not affected.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum KvFormat {
    /// In the model's format.
    #[default]
    Full,
    /// As 8-bit integers, of which every 32 share a power-of-two scale (MXINT8). This loses information.
    Q8,
}

impl KvFormat {
    /// The bytes of one head's key, or value, for one token of a model in `format`.
    pub fn head_bytes(self, format: Format, head_dim: usize) -> usize {
        match self {
            Self::Full => head_dim * format.size(),
            Self::Q8 => head_dim + head_dim.div_ceil(Q8Block::LENGTH),
        }
    }

    /// Replaces one head's key, or value, by what a page gives back for it.
    pub fn round(self, format: Format, head: &mut [f32]) {
        head.iter_mut().for_each(|x| *x = format.round(*x));
        if self == Self::Q8 {
            for values in head.chunks_mut(Q8Block::LENGTH) {
                let block = Q8Block::round(format, values);
                values.copy_from_slice(&block.values()[..values.len()]);
            }
        }
    }

    /// What [`arithmetic`](crate::DeviceOps::arithmetic) ends in.
    pub(crate) fn arithmetic_suffix(self) -> &'static str {
        match self {
            Self::Full => "",
            Self::Q8 => ", q8 KV",
        }
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "full",
            Self::Q8 => "q8",
        })
    }
}

/// Consecutive dimensions of one head's key or value under [`KvFormat::Q8`]. Each stands for `integer × 2ᵉ`.
///
/// That product is exact in the model's format. So attention over blocks has the bits of ordinary attention over the
/// values that they stand for, and rounding those values again gives the same block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Q8Block {
    /// `e + 127`, which is the exponent field of the scale in f32 and bf16, or [`Self::NOT_FINITE`]. It may be zero only
    /// if the integers are, as in a page that was never written.
    pub exponent: u8,
    /// From −127 to 127. Those past the end of a short block are zero.
    pub integers: [i8; Self::LENGTH],
}

impl Q8Block {
    /// The dimensions in a block. A head's last block may have fewer.
    pub const LENGTH: usize = 32;
    /// The exponent of a block that reads as NaN. Its integers are zero, so its infinite scale gives just that. A page's
    /// values never have it: see [`rotate_and_store`](crate::AttentionOps::rotate_and_store).
    pub const NOT_FINITE: u8 = 0xFF;

    /// The least and the greatest exponent byte. Between them, every integer times the scale is exact in `format`.
    pub const fn exponents(format: Format) -> [u8; 2] {
        match format {
            Format::F16 => [127 - 24, 127 + 9],
            Format::F32 | Format::Bf16 => [127 - 100, 127 + 120],
        }
    }

    /// Rounds up to [`Self::LENGTH`] values of `format`. `e` is the least integer within [`Self::exponents`] for which no
    /// magnitude exceeds `127 × 2ᵉ`. Ties go to the even integer, and a magnitude beyond the greatest scale saturates.
    #[inline(always)]
    pub fn round(format: Format, values: &[f32]) -> Self {
        // Added to a magnitude's bits, it carries into the exponent field if the significand is above 127/64.
        const CARRY: u32 = (1 << 17) - 1;
        // Adding this rounds to an integer, and leaves its two's complement in the low bits.
        const ROUNDER: f32 = (3 << 22) as f32;

        let mut integers = [0; Self::LENGTH];
        let largest = values.iter().fold(0, |largest, x| x.abs().to_bits().max(largest));
        if largest >= f32::INFINITY.to_bits() {
            return Self { exponent: Self::NOT_FINITE, integers };
        }
        let [least, greatest] = Self::exponents(format);
        let exponent = (((largest + CARRY) >> 23) as u8).saturating_sub(6).clamp(least, greatest);
        let inverse_scale = Self::scale(254 - exponent);
        for (integer, x) in integers[..values.len()].iter_mut().zip(values) {
            *integer = ((x * inverse_scale).clamp(-127.0, 127.0) + ROUNDER).to_bits() as i8;
        }
        Self { exponent, integers }
    }

    /// What the block stands for. A zero is positive.
    #[inline(always)]
    pub fn values(&self) -> [f32; Self::LENGTH] {
        let scale = Self::scale(self.exponent);
        self.integers.map(|integer| f32::from(integer) * scale)
    }

    /// `2ᵉ`, from an exponent byte.
    #[inline(always)]
    pub fn scale(exponent: u8) -> f32 {
        f32::from_bits(u32::from(exponent) << 23)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The definition, by search and in f64.
    fn plainly_rounded(format: Format, values: &[f32]) -> Vec<f32> {
        let (least, greatest) = if format == Format::F16 { (-24, 9) } else { (-100, 120) };
        let fits = |e: &i32| values.iter().all(|&x| f64::from(x).abs() <= 127.0 * 2f64.powi(*e));
        let scale = 2f64.powi((least..=greatest).find(fits).unwrap_or(greatest));
        let round = |&x: &f32| ((f64::from(x) / scale).round_ties_even().clamp(-127.0, 127.0) * scale + 0.0) as f32;
        values.iter().map(round).collect()
    }

    fn bits(values: &[f32]) -> Vec<u32> {
        values.iter().map(|x| x.to_bits()).collect()
    }

    #[test]
    fn blocks_follow_the_definition_are_exact_in_the_format_and_round_to_themselves() {
        let mut rng = fastrand::Rng::with_seed(1);
        for format in Format::ALL {
            for power in (-150..=121).cycle().take(20_000) {
                // Quarters up to 128 meet ties, and both sides of the step from one exponent to the next.
                let (length, largest) = (rng.usize(1..=Q8Block::LENGTH), rng.choice([3, 255, 508, 509, 512]).unwrap());
                let value = |_| format.round((f64::from(rng.i32(-largest..=largest)) / 4.0 * 2f64.powi(power)) as f32);
                let values: Vec<f32> = (0..length).map(value).filter(|x| x.is_finite()).collect();

                let block = Q8Block::round(format, &values);
                let rounded = &block.values()[..values.len()];
                assert_eq!(bits(rounded), bits(&plainly_rounded(format, &values)), "{format}: {values:?}");
                assert!(rounded.iter().all(|&x| format.round(x) == x), "{format}: {rounded:?}");
                assert_eq!(Q8Block::round(format, rounded), block, "{format}: {values:?}");
            }
        }
    }

    #[test]
    fn only_the_block_with_an_infinity_or_a_nan_reads_as_nan() {
        for (format, bad) in [(Format::F32, f32::NAN), (Format::Bf16, f32::NEG_INFINITY), (Format::F16, 70_000.0)] {
            let mut head = [1.0; 40];
            head[35] = bad;
            KvFormat::Q8.round(format, &mut head);
            assert!(head[..32] == [1.0; 32] && head[32..].iter().all(|x| x.is_nan()), "{format}: {head:?}");
        }
    }

    #[test]
    fn zero_bytes_read_as_zeros() {
        assert_eq!(bits(&Q8Block { exponent: 0, integers: [0; 32] }.values()), [0; 32]);
    }
}
