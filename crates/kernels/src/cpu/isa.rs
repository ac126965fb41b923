//! The instruction sets that there are kernels for.

use std::fmt;

#[cfg(target_arch = "x86_64")]
use super::simd::{Avx2, Avx512, Avx512Bf16};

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

impl Isa {
    /// Those that this processor can run, the fastest first. The portable one is always among them.
    pub fn supported() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let detected = [
            Avx512Bf16::detect().map(|_| Self::Avx512Bf16),
            Avx512::detect().map(|_| Self::Avx512),
            Avx2::detect().map(|_| Self::Avx2),
        ];
        #[cfg(not(target_arch = "x86_64"))]
        let detected = [None];
        detected.into_iter().flatten().chain([Self::Portable]).collect()
    }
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
