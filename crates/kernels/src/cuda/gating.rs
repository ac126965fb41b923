//! A [`Gating`] as kernels take it.

use crate::Gating;

/// See common.cu.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct KernelGating {
    kind: u32,
    alpha: f32,
    limit: f32,
}

impl From<Gating> for KernelGating {
    fn from(gating: Gating) -> Self {
        let plain = |kind| Self { kind, ..Self::default() };
        match gating {
            Gating::Silu => plain(0),
            Gating::Gelu => plain(1),
            Gating::GeluTanh => plain(2),
            Gating::ClampedSwiglu { alpha, limit } => Self { kind: 3, alpha, limit },
        }
    }
}
