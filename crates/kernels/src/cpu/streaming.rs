//! The order in which a product that waits for memory reads its weights. It changes no bit of a result.

use super::isa::Isa;

/// How far ahead of a [sequential](Streaming::Sequential) stream its lines are fetched into the first-level cache. On
/// Zen 5 that reads a fifth faster than the processor's own prefetch, and faster than half or twice the distance.
pub const READ_AHEAD_BYTES: usize = 8192;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Streaming {
    /// At a few places that take turns. On Zen 3 that is up to a third faster than reading one place.
    Interleaved,
    /// Front to back. On Zen 5, three or more places that take turns are a third slower.
    Sequential,
}

impl Streaming {
    /// The faster one for these kernels on this processor.
    pub fn of(isa: Isa) -> Self {
        match isa {
            Isa::Avx512Bf16 | Isa::Avx512 if is_zen_5_or_later() => Self::Sequential,
            // Neither order was timed with these, and every processor's own prefetch follows a single stream.
            Isa::Neon | Isa::Portable => Self::Sequential,
            _ => Self::Interleaved,
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn is_zen_5_or_later() -> bool {
    use std::arch::x86_64::__cpuid;
    let (vendor, signature) = (__cpuid(0), __cpuid(1).eax);
    let family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
    [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD" && family >= 0x1A
}

#[cfg(not(target_arch = "x86_64"))]
fn is_zen_5_or_later() -> bool {
    false
}
