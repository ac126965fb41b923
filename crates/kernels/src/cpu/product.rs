//! How each number format is multiplied on an instruction set.

use super::panel_layout::{Order, PanelLayout};
use super::simd::Simd;
use crate::Format;

pub type Vector<P> = <<P as Product>::Simd as Simd>::Vector;

/// One step of a product. Holding a value proves that the processor has its instructions.
pub trait Product: Copy + Send + Sync + 'static {
    type Simd: Simd;
    const FORMAT: Format;
    const ORDER: Order;
    const LAYOUT: PanelLayout = PanelLayout {
        format: Self::FORMAT,
        order: Self::ORDER,
        lanes: Self::Simd::LANES,
        tile_rows: Self::Simd::TILE_ROWS,
    };

    fn simd(self) -> Self::Simd;

    /// The two vectors of weights in one step of a panel.
    fn weights(self, step: &[f32]) -> [Vector<Self>; 2];

    /// The same from values that are exact in the format. `widened` takes a vector's index and an input of the step.
    #[inline(always)]
    fn weights_from(self, widened: impl Fn(usize, usize) -> Vector<Self>) -> [Vector<Self>; 2] {
        [widened(0, 0), widened(1, 0)]
    }

    /// Calls `f`, compiled for this product's instructions.
    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        self.simd().vectorize(f)
    }

    /// Adds one step to `sum`. Every lane of `input` holds the row's four bytes for that step.
    #[inline(always)]
    fn accumulate(self, weights: Vector<Self>, input: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.simd().mul_add(weights, input, sum)
    }

    /// Writes a vector of inputs as the product reads them.
    ///
    /// # Safety
    /// `to` is aligned for f32 and has space for them.
    #[inline(always)]
    unsafe fn store_inputs(self, x: Vector<Self>, to: *mut u8) {
        // SAFETY: the caller's promise.
        self.simd().store(x, unsafe { std::slice::from_raw_parts_mut(to.cast(), Self::Simd::LANES) });
    }
}

#[derive(Clone, Copy)]
pub struct PlainF32<S>(pub S);

impl<S: Simd> Product for PlainF32<S> {
    type Simd = S;
    const FORMAT: Format = Format::F32;
    const ORDER: Order = Order::Plain;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn weights(self, step: &[f32]) -> [S::Vector; 2] {
        [self.0.load(step), self.0.load(&step[S::LANES..])]
    }
}

/// f16 weights, widened in registers and multiplied with f32 inputs.
#[derive(Clone, Copy)]
pub struct WidenedF16<S>(pub S);

impl<S: Simd> Product for WidenedF16<S> {
    type Simd = S;
    const FORMAT: Format = Format::F16;
    const ORDER: Order = Order::Plain;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn weights(self, step: &[f32]) -> [S::Vector; 2] {
        // SAFETY: these are the same bytes. A checked cast would leave a test for null in the inner loop.
        let bits: &[u16] = unsafe { std::slice::from_raw_parts(step.as_ptr().cast(), 2 * step.len()) };
        [self.0.load_f16(bits), self.0.load_f16(&bits[S::LANES..])]
    }
}

/// bf16 weights, widened in registers and multiplied with f32 inputs.
#[derive(Clone, Copy)]
pub struct WidenedBf16<S>(pub S);

impl<S: Simd> Product for WidenedBf16<S> {
    type Simd = S;
    const FORMAT: Format = Format::Bf16;
    const ORDER: Order = Order::Halves;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn weights(self, step: &[f32]) -> [S::Vector; 2] {
        let both = self.0.load(step);
        [self.0.shift_left(both, 16), self.0.high_half(both)]
    }
}

/// bf16 weights and inputs, multiplied in pairs.
#[cfg(target_arch = "x86_64")]
impl Product for super::simd::Avx512Bf16 {
    type Simd = super::simd::Avx512;
    const FORMAT: Format = Format::Bf16;
    const ORDER: Order = Order::Pairs;

    #[inline(always)]
    fn simd(self) -> Self::Simd {
        self.base()
    }

    #[inline(always)]
    fn weights(self, step: &[f32]) -> [Vector<Self>; 2] {
        PlainF32(self.base()).weights(step)
    }

    #[inline(always)]
    fn weights_from(self, widened: impl Fn(usize, usize) -> Vector<Self>) -> [Vector<Self>; 2] {
        [self.pair(widened(0, 0), widened(0, 1)), self.pair(widened(1, 0), widened(1, 1))]
    }

    #[inline(always)]
    fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
        Self::vectorize(self, f)
    }

    #[inline(always)]
    fn accumulate(self, weights: Vector<Self>, input: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.dot_pairs(weights, input, sum)
    }

    #[inline(always)]
    unsafe fn store_inputs(self, x: Vector<Self>, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[u8; 32]>().write(self.narrow(x)) }
    }
}
