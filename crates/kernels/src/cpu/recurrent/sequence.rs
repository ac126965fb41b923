//! One sequence in one recurrent layer. Its inputs come from the log before its span, and from the step's rows within.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::layer::RecurrentLayer;
use crate::cpu::buffers::Floats;
use crate::cpu::convolution::TILE;
use crate::cpu::kernel::Kernel;
use crate::cpu::memory::Scratch;
use crate::cpu::prefetch::prefetch_range;
use crate::cpu::slabs::SlabPages;
use crate::state::{MAX_UNCONFIRMED, Recurrence, StateLayout, StateSpan};
use crate::{Format, PageId, Span};

/// The most tokens that are convolved together, and that a tile takes in before the next tile's turn.
pub const BLOCK_TOKENS: usize = 32;
const BASE_BYTES: Range<usize> = 0..size_of::<u32>();

/// What the sequences of a step have in common.
pub struct LayerStep<'a> {
    pub kernel: &'a dyn Kernel,
    pub layer: &'a RecurrentLayer,
    pub layout: StateLayout,
    pub pages: &'a SlabPages,
    pub rows: &'a Floats,
    /// Its rows end with the per-head columns.
    pub per_head: &'a Floats,
}

pub struct Sequence<'a> {
    pub step: &'a LayerStep<'a>,
    state: &'a StateSpan,
    pub page: PageId,
    /// Where the page's matrices are before this step. Without any, the earliest position that the log may reach.
    pub base: usize,
    pub confirmed: usize,
    pub positions: Range<usize>,
    first_row: usize,
}

impl<'a> Sequence<'a> {
    /// # Safety
    /// The pages of `state` in this layer differ, are owned while the result lives, and are used only through it.
    pub unsafe fn new(step: &'a LayerStep, span: &Span, state: &'a StateSpan) -> Self {
        let (page, positions, confirmed) = (state.pages[step.layer.index], span.positions(), state.confirmed);
        let base = if step.layer.heads.is_empty() {
            positions.start.saturating_sub(MAX_UNCONFIRMED)
        } else {
            // SAFETY: the caller's promise.
            u32::from_le_bytes(unsafe { step.pages.get(page, BASE_BYTES) }.as_chunks().0[0]) as usize
        };
        assert!(
            (base..=base + MAX_UNCONFIRMED).contains(&positions.start),
            "a span starts at {}, which a state with its base at {base} does not reach",
            positions.start
        );
        assert!(
            (base.max(positions.end.saturating_sub(MAX_UNCONFIRMED))..=positions.end).contains(&confirmed),
            "the span {positions:?} cannot confirm {confirmed} tokens of a state with its base at {base}"
        );
        let reachable = state.snapshots.iter().all(|snapshot| (base..=confirmed).contains(&snapshot.position));
        assert!(reachable, "a snapshot lies outside {base}..={confirmed}");
        Self { step, state, page, base, confirmed, positions, first_row: span.rows.start }
    }

    /// The position and page of each snapshot.
    pub fn snapshots(&self) -> impl Iterator<Item = (usize, PageId)> {
        self.state.snapshots.iter().map(|snapshot| (snapshot.position, snapshot.pages[self.step.layer.index]))
    }

    /// The step's row for a position, unless that lies before the span.
    pub fn row(&self, position: usize) -> Option<usize> {
        Some(self.first_row + position.checked_sub(self.positions.start)?)
    }

    /// Writes the log's columns from `first` on for a position. They are all channels, or all per-head columns.
    pub fn logged_inputs(&self, position: usize, first: usize, out: &mut [f32]) {
        let &LayerStep { kernel, layer, layout, pages, rows, per_head } = self.step;
        let Some(row) = self.row(position) else {
            // SAFETY: the page is owned, and `write_logs` writes no row while it reads that row.
            let logged = unsafe { pages.get(self.page, layout.logged_row(position)) };
            return widen(layout.format, &logged[first * layout.format.size()..], out);
        };
        if first >= layer.shape.conv_channels() {
            let values = &per_head.row(row)[per_head.width + first - layer.logged_width..];
            out.iter_mut().zip(values).for_each(|(out, &value)| *out = layout.format.round(value));
        } else if layer.shape.kind == Recurrence::ShortConv {
            let [k, v] = [&layer.columns.k, &layer.columns.v].map(|part| &rows.row(row)[part.start + first..part.end]);
            let mut products = [0.0; 8 * TILE];
            for ((k, v), out) in k.chunks(8 * TILE).zip(v.chunks(8 * TILE)).zip(out.chunks_mut(8 * TILE)) {
                products.iter_mut().zip(k.iter().zip(v)).for_each(|(product, (k, v))| *product = k * v);
                kernel.round(&products[..out.len()], out);
            }
        } else {
            kernel.round(&rows.row(row)[layer.first_channel() + first..][..out.len()], out);
        }
    }

    /// Asks for the cache lines of the [logged inputs](Self::logged_inputs) in a layer with matrices.
    pub fn prefetch_inputs(&self, position: usize, columns: &Range<usize>) {
        let &LayerStep { layer, layout, pages, rows, per_head, .. } = self.step;
        let from = |first: usize| first..first + columns.len();
        match self.row(position) {
            None => {
                let bytes = columns.start * layout.format.size()..columns.end * layout.format.size();
                // SAFETY: the page is owned, and no log is written while layers read theirs.
                prefetch_range(unsafe { pages.get(self.page, layout.logged_row(position)) }, bytes);
            }
            Some(row) if columns.start >= layer.shape.conv_channels() => {
                per_head.prefetch(row, from(per_head.width + columns.start - layer.logged_width));
            }
            Some(row) => rows.prefetch(row, from(layer.first_channel() + columns.start)),
        }
    }

    /// Writes a row of `out` for each of `positions`, with these `channels` in whole tiles. `window` is working memory
    /// for as many rows, and those that the first one reaches back to.
    pub fn convolve(&self, positions: &Range<usize>, channels: Range<usize>, window: &mut [f32], out: &mut [f32]) {
        let (width, reach) = (channels.len().next_multiple_of(TILE), self.step.layer.shape.taps - 1);
        let window = &mut window[..(reach + positions.len()) * width];
        for (index, row) in window.chunks_exact_mut(width).enumerate() {
            match (positions.start + index).checked_sub(reach) {
                Some(position) => self.logged_inputs(position, channels.start, &mut row[..channels.len()]),
                None => row.fill(0.0),
            }
        }
        self.step.kernel.convolve(self.step.layer.convolution(&channels), window, &mut out[..positions.len() * width]);
    }

    /// Writes the base and the log of each snapshot, and then those of the sequence's own page.
    ///
    /// # Safety
    /// Nothing else uses the sequence's logs meanwhile, and no earlier input is read afterwards.
    pub unsafe fn write_logs(&self, scratch: &mut Scratch) {
        let &LayerStep { layer, layout, pages, .. } = self.step;
        let ([values], channels) = (scratch.split([layer.logged_width]), layer.shape.conv_channels());
        let mut write = |page: PageId, base: usize, positions: Range<usize>| {
            for position in positions {
                self.logged_inputs(position, 0, &mut values[..channels]);
                self.logged_inputs(position, channels, &mut values[channels..]);
                // SAFETY: the page is owned, and the caller has its log alone.
                narrow(layout.format, values, unsafe { pages.claim(page, layout.logged_row(position)) });
            }
            if !layer.heads.is_empty() {
                // SAFETY: the same.
                unsafe { pages.claim(page, BASE_BYTES) }.copy_from_slice(&(base as u32).to_le_bytes());
            }
        };
        for (position, page) in self.snapshots() {
            write(page, position, layout.logged_positions(position, position));
        }
        let kept = layout.logged_positions(self.confirmed, self.positions.end);
        write(self.page, self.confirmed, kept.start.max(self.positions.start)..kept.end);
    }
}

/// Reads the first values of `bytes`.
fn widen(format: Format, bytes: &[u8], out: &mut [f32]) {
    let bytes = &bytes[..out.len() * format.size()];
    match format {
        Format::F32 => out.copy_from_slice(cast_slice(bytes)),
        Format::F16 => cast_slice::<u8, f16>(bytes).convert_to_f32_slice(out),
        Format::Bf16 => {
            let pairs = out.iter_mut().zip(cast_slice::<u8, u16>(bytes));
            pairs.for_each(|(out, &bits)| *out = f32::from_bits(u32::from(bits) << 16));
        }
    }
}

/// Stores `values` that are exact in `format`.
fn narrow(format: Format, values: &[f32], out: &mut [u8]) {
    match format {
        Format::F32 => out.copy_from_slice(cast_slice(values)),
        Format::F16 => cast_slice_mut::<u8, f16>(out).convert_from_f32_slice(values),
        Format::Bf16 => {
            let pairs = cast_slice_mut::<u8, u16>(out).iter_mut().zip(values);
            pairs.for_each(|(out, value)| *out = (value.to_bits() >> 16) as u16);
        }
    }
}
