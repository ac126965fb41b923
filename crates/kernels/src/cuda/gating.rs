//! A [`Gating`] as kernels take it, and the kernel that applies it to rows in memory.

use std::ops::Range;

use super::buffers::Rows;
use super::memory::Place;
use super::module::{Kernel, Module};
use super::stream::{Argument, ByValue, Grid, Stream};
use crate::{Gating, Result};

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
            Gating::Relu => plain(4),
        }
    }
}

/// Rows of f32 that lie `stride` values apart.
pub struct GatesAndUps<'a> {
    pub gates: Place<'a>,
    pub ups: Place<'a>,
    pub stride: usize,
}

pub struct ApplyGate(Kernel);

impl ApplyGate {
    pub fn new(module: Module) -> Result<Self> {
        module.kernel("apply_gate").map(Self)
    }

    /// Writes these `rows` of `out`.
    ///
    /// # Safety
    /// `out` has these rows, and `from` has as many, each as long as the stride of `out`.
    pub unsafe fn run(
        &self,
        stream: &Stream,
        from: GatesAndUps,
        gating: KernelGating,
        out: &Rows,
        rows: Range<usize>,
    ) -> Result<()> {
        let (gating, first) = (ByValue(gating), out.row(rows.start));
        let arguments: [&dyn Argument; _] =
            [&from.gates, &from.ups, &from.stride, &gating, &out.width, &out.stride, &first];
        // SAFETY: the caller vouches for the buffers.
        unsafe { stream.launch(&self.0, Grid::over(rows.len(), out.stride / 4), &arguments) }
    }
}
