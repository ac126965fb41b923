//! The block types, and what kernels need to know of each.

use std::fmt;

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
    IQ4_NL,
    IQ4_XS,
    /// A block is an E8M0 exponent and then 16 bytes, whose low nibbles are the E2M1 codes of its first half.
    MXFP4,
    Q3_K,
    Q2_K,
    IQ3_S,
}

/// How a block's codes become weights. A code's *level* is its entry in the type's table, or else `code − 2^(bits − 1)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scaling {
    /// `scale × level`
    Centered,
    /// `scale × factors[0] × level`
    Factor,
    /// `2^(factors[0] − 128) × level`, with the factor read as unsigned
    Power,
    /// `scale × factors[half] × level`, for each half of the block
    Halves,
    /// `scale × code + offset`
    Offset,
    /// `scale × factors[0] × code − offset × factors[1]`
    Nested,
    /// Nested for each half of the block, with the low and the high nibble of `factors[half]`
    NestedHalves,
}

impl Scaling {
    /// How many of a block's factors are used.
    pub const fn factors(self) -> usize {
        match self {
            Self::Centered | Self::Offset => 0,
            Self::Factor | Self::Power => 1,
            Self::Halves | Self::Nested | Self::NestedHalves => 2,
        }
    }

    /// How many different offsets the weights of a block have.
    pub const fn offsets(self) -> usize {
        match self {
            Self::Centered | Self::Factor | Self::Power | Self::Halves => 0,
            Self::Offset | Self::Nested => 1,
            Self::NestedHalves => 2,
        }
    }

    /// Whether each half of a block has a scale of its own.
    pub const fn has_halves(self) -> bool {
        matches!(self, Self::Halves | Self::NestedHalves)
    }
}

impl Quant {
    /// In the order of declaration, since kernels name a type by its index.
    pub const ALL: [Self; 14] = {
        use Quant::*;
        [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, Q3_K, Q2_K, IQ3_S]
    };

    /// The weights in a *group*, which is what a file stores as a unit. A row is whole groups.
    pub const fn group(self) -> usize {
        match self.scaling() {
            Scaling::Centered | Scaling::Offset | Scaling::Power => BLOCK,
            Scaling::Factor | Scaling::Halves | Scaling::Nested | Scaling::NestedHalves => 8 * BLOCK,
        }
    }

    /// In a file. Back ends lay the weights out in their own ways.
    pub const fn group_bytes(self) -> usize {
        match self {
            Self::MXFP4 => 17,
            Self::Q4_0 | Self::IQ4_NL => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q2_K => 84,
            Self::Q3_K | Self::IQ3_S => 110,
            Self::IQ4_XS => 136,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
        }
    }

    /// Of a code in memory. IQ3_S's points and signs are widened to four bits a weight, which loses nothing.
    pub(crate) const fn bits(self) -> usize {
        match self {
            Self::Q2_K => 2,
            Self::Q3_K => 3,
            Self::Q4_0 | Self::Q4_1 | Self::Q4_K | Self::IQ4_NL | Self::IQ4_XS | Self::MXFP4 | Self::IQ3_S => 4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5_K => 5,
            Self::Q6_K => 6,
            Self::Q8_0 => 8,
        }
    }

    /// Each code's level, if the levels are not consecutive integers. MXFP4's are twice the values of E2M1.
    pub(crate) const fn table(self) -> Option<&'static [i8; 16]> {
        match self {
            Self::IQ4_NL | Self::IQ4_XS => {
                Some(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
            }
            Self::MXFP4 => Some(&[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]),
            Self::IQ3_S => Some(&[-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15]),
            _ => None,
        }
    }

    /// The bits that hold any level as a signed number.
    pub(crate) const fn level_bits(self) -> usize {
        match self {
            Self::IQ4_NL | Self::IQ4_XS => 8,
            Self::MXFP4 | Self::IQ3_S => 5,
            _ => self.bits(),
        }
    }

    /// What is added to a level to make it unsigned.
    pub(crate) const fn middle(self) -> i32 {
        1 << (self.level_bits() - 1)
    }

    pub(crate) const fn scaling(self) -> Scaling {
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 | Self::IQ4_NL => Scaling::Centered,
            Self::IQ4_XS | Self::IQ3_S => Scaling::Factor,
            Self::MXFP4 => Scaling::Power,
            Self::Q6_K | Self::Q3_K => Scaling::Halves,
            Self::Q4_1 | Self::Q5_1 => Scaling::Offset,
            Self::Q4_K | Self::Q5_K => Scaling::Nested,
            Self::Q2_K => Scaling::NestedHalves,
        }
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
