//! The few vector operations that the kernels are written in, once for every instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(not(target_arch = "aarch64"))]
mod portable;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
#[cfg(not(target_arch = "aarch64"))]
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {
    avx2::Avx2,
    avx512::{Avx512, Avx512Bf16},
};

/// The most lanes of any [`Simd`].
pub const MAX_LANES: usize = 16;

/// An instruction set. Holding a value proves that the processor has it.
///
/// Its operations become single instructions only when they are inlined into [`vectorize`](Self::vectorize), so
/// everything between the two is `#[inline(always)]`.
pub trait Simd: Copy + Send + Sync + 'static {
    type Vector: Copy;
    const LANES: usize;
    /// The most rows whose two vectors of sums fit in the registers beside the weights.
    const TILE_ROWS: usize;
    /// Whether a multiplication can take any element of a register, so that one load serves
    /// [two steps](Self::add_two_steps).
    const MULTIPLIES_BY_ELEMENT: bool = false;

    /// Calls `f`, compiled for this instruction set.
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R;

    fn splat(self, x: f32) -> Self::Vector;
    /// The first `LANES` values.
    fn load(self, values: &[f32]) -> Self::Vector;
    /// The first `LANES` f16 values, widened.
    fn load_f16(self, bits: &[u16]) -> Self::Vector;
    fn store(self, x: Self::Vector, out: &mut [f32]);

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a × b + c`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Gives `b` if either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Gives `b` if either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Shifts the bits of each lane.
    fn shift_left(self, x: Self::Vector, bits: u32) -> Self::Vector;
    /// Clears the low 16 bits of each lane.
    fn high_half(self, x: Self::Vector) -> Self::Vector;

    fn sum_lanes(self, x: Self::Vector) -> f32;
    fn max_lane(self, x: Self::Vector) -> f32;

    /// The first `LANES` integers, as floats.
    #[inline(always)]
    fn load_i8(self, integers: &[i8]) -> Self::Vector {
        let mut lanes = [0.0; MAX_LANES];
        lanes.iter_mut().zip(&integers[..Self::LANES]).for_each(|(lane, &integer)| *lane = integer.into());
        self.load(&lanes)
    }

    /// Adds two steps of a product to one row's two vectors of `sums`, one after the other.
    #[inline(always)]
    fn add_two_steps(
        self,
        weights: [[Self::Vector; 2]; 2],
        inputs: &[f32; 2],
        [mut low, mut high]: [Self::Vector; 2],
    ) -> [Self::Vector; 2] {
        for (weights, &input) in weights.into_iter().zip(inputs) {
            low = self.mul_add(weights[0], self.splat(input), low);
            high = self.mul_add(weights[1], self.splat(input), high);
        }
        [low, high]
    }

    /// Loads fewer than `LANES` values, and sets the other lanes to zero.
    #[inline(always)]
    fn load_padded(self, values: &[f32]) -> Self::Vector {
        let mut lanes = [0.0; MAX_LANES];
        lanes[..values.len()].copy_from_slice(values);
        self.load(&lanes)
    }

    /// `2ˣ` for `x ≤ 128`, to a few units in the last place. It is exactly 1 at 0 and exactly 0 below −127, and keeps NaN.
    #[inline(always)]
    fn exp2(self, x: Self::Vector) -> Self::Vector {
        // Adding this rounds to an integer, and leaves that integer plus the exponent's bias in the low bits.
        const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
        // Fitted to 2ˣ on [−½, ½] for the least relative error. The highest power comes first.
        #[expect(clippy::approx_constant, reason = "the fit moves ln 2 by three units in the last place")]
        const POLYNOMIAL: [f32; 6] = [1.3264727e-3, 9.671513e-3, 5.5507336e-2, 2.4022242e-1, 6.93147e-1, 1.0];

        let x = self.max(self.splat(-127.0), x);
        let rounded = self.add(x, self.splat(ROUNDER));
        let fraction = self.sub(x, self.sub(rounded, self.splat(ROUNDER)));
        let mut power = self.splat(POLYNOMIAL[0]);
        for &coefficient in &POLYNOMIAL[1..] {
            power = self.mul_add(power, fraction, self.splat(coefficient));
        }
        self.mul(power, self.shift_left(rounded, 23))
    }
}

/// Asks for the cache line at `address`, which need not be valid, to come into the second-level cache.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    prefetch_to::<false>(address);
}

/// The same, into the first-level cache.
#[inline(always)]
pub fn prefetch_near(address: *const u8) {
    prefetch_to::<true>(address);
}

#[inline(always)]
fn prefetch_to<const FIRST_LEVEL: bool>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if FIRST_LEVEL {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every 64-bit Arm processor has the instruction, and it never faults.
    unsafe {
        use std::arch::asm;
        if FIRST_LEVEL {
            asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
        } else {
            asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Implements operations of [`Simd`] that take vectors and are one intrinsic each.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($name:ident($($argument:ident),+) = $intrinsic:ident;)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Self::Vector),+) -> Self::Vector {
            // SAFETY: `self` proves that the processor has the instruction.
            unsafe { $intrinsic($($argument),+) }
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
