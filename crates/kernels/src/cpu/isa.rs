//! The instruction sets that there are kernels for.

use std::fmt;

/// A set of kernels. The bits of results differ from one to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Isa {
    /// AVX-512 with the bf16 dot product. For other formats it is the same as [`Isa::Avx512`].
    Avx512Bf16,
    Avx512,
    /// With FMA and F16C.
    Avx2,
    Portable,
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Avx512Bf16 => "AVX-512 BF16",
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Portable => "portable",
        })
    }
}
