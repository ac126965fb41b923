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
    /// 64-bit Arm. Quantized products also use the dot product or i8mm if the processor has them, for the same bits.
    Neon,
    /// Any processor but a 64-bit Arm.
    Portable,
}

impl Isa {
    /// The set that runs on every processor that this build does.
    pub const BASELINE: Self = if cfg!(target_arch = "aarch64") { Self::Neon } else { Self::Portable };
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Avx512Bf16 => "AVX-512 BF16",
            Self::Avx512 => "AVX-512",
            Self::Avx2 => "AVX2",
            Self::Neon => "NEON",
            Self::Portable => "portable",
        })
    }
}
