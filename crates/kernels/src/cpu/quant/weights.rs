//! A block of a panel as the inner loop reads it: from the packed matrix, or from a copy that was unpacked once for
//! many rows. Both give the same vectors.

use std::marker::PhantomData;

use super::block_layout::{BlockLayout, STEPS};
use super::dot::{Dot, Vector};
use super::inputs::center;
use crate::cpu::simd::Simd;
use crate::quant::{Piece, Pieces, Quant, Scaling, pieces};

/// A block type on an instruction set, known at compile time.
pub struct Scheme<D, const QUANT: usize>(PhantomData<D>);

impl<D: Dot, const QUANT: usize> Scheme<D, QUANT> {
    pub const QUANT: Quant = Quant::ALL[QUANT];
    pub const LAYOUT: BlockLayout = BlockLayout { quant: Self::QUANT, lanes: D::LANES };
    pub const PIECES: Pieces = pieces(Self::QUANT.bits());
    /// Flips a stored code between the file's unsigned form and the one that is multiplied.
    pub const SIGN_BIT: u8 = if D::SIGNED && Self::QUANT.bits() == 8 { 0x80 } else { 0 };
    /// The type's table, with its levels made unsigned if they must be.
    const TABLE: Option<[u8; 16]> = match Self::QUANT.table() {
        Some(levels) => {
            let (mut table, mut code) = ([0; 16], 0);
            while code < table.len() {
                table[code] = (levels[code] as i32 + if D::SIGNED { 0 } else { Self::QUANT.middle() }) as u8;
                code += 1;
            }
            Some(table)
        }
        None => None,
    };
}

/// `vector` is 0 or 1.
pub trait Weights<'a, D: Dot, const QUANT: usize>: Copy {
    /// Whether they come from memory, rather than from the cache.
    const STREAMED: bool;

    /// The bytes of `blocks` blocks.
    fn bytes(blocks: usize) -> usize;
    /// # Safety
    /// `panel` holds the whole group of this block.
    unsafe fn at(panel: &'a [u8], block: usize) -> Self;

    /// Bytes, after any table. They are unsigned unless the instructions are [signed](Dot::SIGNED).
    fn codes(self, dot: D, step: usize, vector: usize) -> D::Words;
    /// What the integer sums are multiplied by.
    fn scales(self, dot: D, vector: usize) -> Vector<D>;
    /// The weights that codes at the center stand for, for each of the block's [offsets](Scaling::offsets).
    fn offsets(self, dot: D, offset: usize, vector: usize) -> Vector<D>;
    /// If the block [has halves](Scaling::has_halves), what each half's integer sums are multiplied by.
    fn factors(self, dot: D, half: usize, vector: usize) -> D::Words;
}

#[derive(Clone, Copy)]
pub struct Packed<'a> {
    scales: &'a [u8],
    factors: &'a [u8],
    codes: &'a [u8],
}

impl Packed<'_> {
    /// The scales (0) or the offsets (1), times their factors if those apply to the whole block.
    #[inline(always)]
    fn widened<D: Dot>(self, dot: D, quant: Quant, which: usize, vector: usize) -> Vector<D> {
        let first = (2 * which + vector) * D::LANES;
        let halves = self.scales[2 * first..][..2 * D::LANES].as_ptr().cast();
        // SAFETY: these bytes are in bounds, and a panel's units are aligned.
        let widened = dot.simd().load_f16(unsafe { std::slice::from_raw_parts(halves, D::LANES) });
        match quant.scaling() {
            Scaling::Nested | Scaling::Factor => {
                dot.simd().mul(widened, dot.to_float(dot.load_signed(&self.factors[first..])))
            }
            _ => widened,
        }
    }
}

impl<'a, D: Dot, const QUANT: usize> Weights<'a, D, QUANT> for Packed<'a> {
    const STREAMED: bool = true;

    #[inline(always)]
    fn bytes(blocks: usize) -> usize {
        Scheme::<D, QUANT>::LAYOUT.panel_bytes(blocks)
    }

    #[inline(always)]
    unsafe fn at(panel: &'a [u8], block: usize) -> Self {
        let layout = Scheme::<D, QUANT>::LAYOUT;
        // SAFETY: the caller's promise.
        let units =
            |start: usize, count: usize| unsafe { panel.get_unchecked(start..).get_unchecked(..count * layout.unit()) };
        let places = layout.places(block);
        Self {
            scales: units(places.scales, 2),
            factors: units(places.factors, 1),
            codes: units(places.codes, 2 * layout.quant.bits()),
        }
    }

    #[inline(always)]
    fn codes(self, dot: D, step: usize, vector: usize) -> D::Words {
        let mut codes = dot.splat(0);
        for Piece { word, shift, mask } in Scheme::<D, QUANT>::PIECES[step] {
            let word = dot.load(&self.codes[(2 * word + vector) * 4 * D::LANES..]);
            codes = dot.or(codes, dot.code_bits(word, shift, mask));
        }
        match &Scheme::<D, QUANT>::TABLE {
            Some(table) => dot.look_up(table, codes),
            None => codes,
        }
    }

    #[inline(always)]
    fn scales(self, dot: D, vector: usize) -> Vector<D> {
        let quant = Scheme::<D, QUANT>::QUANT;
        match quant.scaling() {
            Scaling::Power => dot.load_powers(&self.factors[vector * D::LANES..]),
            _ => self.widened(dot, quant, 0, vector),
        }
    }

    #[inline(always)]
    fn offsets(self, dot: D, offset: usize, vector: usize) -> Vector<D> {
        let (quant, simd) = (Scheme::<D, QUANT>::QUANT, dot.simd());
        let mut offsets = self.widened(dot, quant, 1, vector);
        if quant.scaling() == Scaling::NestedHalves {
            let both = dot.load_signed(&self.factors[(2 * offset + vector) * D::LANES..]);
            offsets = simd.mul(offsets, dot.to_float(dot.and(dot.shift_right(both, 4), dot.splat(15))));
        }
        if quant.scaling() != Scaling::Offset {
            offsets = simd.mul(offsets, simd.splat(-1.0));
        }
        match center(quant) {
            0 => offsets,
            center => simd.mul_add(self.widened(dot, quant, 0, vector), simd.splat(center as f32), offsets),
        }
    }

    #[inline(always)]
    fn factors(self, dot: D, half: usize, vector: usize) -> D::Words {
        let factors = dot.load_factors(&self.factors[(2 * half + vector) * D::LANES..]);
        match Scheme::<D, QUANT>::QUANT.scaling() {
            Scaling::NestedHalves => dot.and(factors, dot.splat(if D::NARROW { 15 << 16 | 15 } else { 15 })),
            _ => factors,
        }
    }
}

/// Pairs of vectors: a byte for each code, the scales, and then any offsets and each half's factors.
#[derive(Clone, Copy)]
pub struct Unpacked<'a>(&'a [u8]);

impl Unpacked<'_> {
    pub const fn block_bytes(layout: BlockLayout) -> usize {
        2 * (Self::first_factors(layout) + 2 * layout.quant.scaling().has_halves() as usize) * layout.unit()
    }

    /// The pair that holds the first half's factors.
    const fn first_factors(layout: BlockLayout) -> usize {
        STEPS + 1 + layout.quant.scaling().offsets()
    }

    /// Unpacks the blocks at the start of `panel` until `out` is full.
    #[inline(always)]
    pub fn fill<D: Dot, const QUANT: usize>(dot: D, panel: &[u8], out: &mut [f32]) {
        let (layout, simd) = (Scheme::<D, QUANT>::LAYOUT, dot.simd());
        let blocks = out.chunks_exact_mut(Self::block_bytes(layout) / 4);
        assert!(blocks.len().is_multiple_of(layout.group_blocks()) && panel.len() >= layout.panel_bytes(blocks.len()));
        assert!(panel.as_ptr().cast::<u32>().is_aligned());
        for (block, out) in blocks.enumerate() {
            // SAFETY: the length was checked above.
            let packed = unsafe { <Packed as Weights<D, QUANT>>::at(panel, block) };
            for vector in 0..2 {
                let at = |pair: usize| (2 * pair + vector) * D::LANES;
                let mut codes = [dot.splat(0); STEPS];
                for (step, codes) in codes.iter_mut().enumerate() {
                    *codes = Weights::<D, QUANT>::codes(packed, dot, step, vector);
                }
                for (step, codes) in dot.arrange_unpacked(codes).into_iter().enumerate() {
                    dot.store(codes, bytemuck::cast_slice_mut(&mut out[at(step)..]));
                }
                simd.store(Weights::<D, QUANT>::scales(packed, dot, vector), &mut out[at(STEPS)..]);
                for offset in 0..layout.quant.scaling().offsets() {
                    let offsets = Weights::<D, QUANT>::offsets(packed, dot, offset, vector);
                    simd.store(offsets, &mut out[at(STEPS + 1 + offset)..]);
                }
                for half in 0..if layout.quant.scaling().has_halves() { 2 } else { 0 } {
                    let factors = Weights::<D, QUANT>::factors(packed, dot, half, vector);
                    dot.store(factors, bytemuck::cast_slice_mut(&mut out[at(Self::first_factors(layout) + half)..]));
                }
            }
        }
    }

    #[inline(always)]
    fn words<D: Dot>(self, dot: D, pair: usize, vector: usize) -> D::Words {
        dot.load(&self.0[(2 * pair + vector) * 4 * D::LANES..])
    }

    #[inline(always)]
    fn floats<D: Dot>(self, dot: D, pair: usize, vector: usize) -> Vector<D> {
        let floats = self.0[(2 * pair + vector) * 4 * D::LANES..][..4 * D::LANES].as_ptr().cast();
        // SAFETY: these bytes are in bounds, and a panel's units are aligned.
        dot.simd().load(unsafe { std::slice::from_raw_parts(floats, D::LANES) })
    }
}

impl<'a, D: Dot, const QUANT: usize> Weights<'a, D, QUANT> for Unpacked<'a> {
    const STREAMED: bool = false;

    #[inline(always)]
    fn bytes(blocks: usize) -> usize {
        blocks * Self::block_bytes(Scheme::<D, QUANT>::LAYOUT)
    }

    #[inline(always)]
    unsafe fn at(panel: &'a [u8], block: usize) -> Self {
        let bytes = Self::block_bytes(Scheme::<D, QUANT>::LAYOUT);
        // SAFETY: the caller's promise.
        Self(unsafe { panel.get_unchecked(block * bytes..).get_unchecked(..bytes) })
    }

    #[inline(always)]
    fn codes(self, dot: D, step: usize, vector: usize) -> D::Words {
        self.words(dot, step, vector)
    }

    #[inline(always)]
    fn scales(self, dot: D, vector: usize) -> Vector<D> {
        self.floats(dot, STEPS, vector)
    }

    #[inline(always)]
    fn offsets(self, dot: D, offset: usize, vector: usize) -> Vector<D> {
        self.floats(dot, STEPS + 1 + offset, vector)
    }

    #[inline(always)]
    fn factors(self, dot: D, half: usize, vector: usize) -> D::Words {
        self.words(dot, Self::first_factors(Scheme::<D, QUANT>::LAYOUT) + half, vector)
    }
}
