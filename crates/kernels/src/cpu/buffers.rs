//! The rows that pass from one operation to the next.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Mutex;

use super::memory::Region;
use super::panel_layout::{LINE, Order, PanelLayout};
use super::simd::prefetch;
use crate::Result;

/// Rows of f32.
pub struct Floats {
    memory: Region,
    capacity: usize,
    /// An odd number of cache lines, so that a column does not fall into one cache set.
    stride: usize,
    pub(super) rows: usize,
    pub(super) width: usize,
}

impl Floats {
    pub(super) fn new(capacity: usize, width: usize) -> Result<Self> {
        let bytes = (width.div_ceil(LINE / 4) | 1).saturating_mul(LINE);
        let memory = Region::new(capacity.saturating_mul(bytes), "activations")?;
        Ok(Self { memory, capacity, stride: bytes / 4, rows: 0, width })
    }

    /// Readies the buffer to be written with this shape.
    pub(super) fn reset(&mut self, rows: usize, width: usize) {
        assert!(rows <= self.capacity && width == self.width, "the buffer does not fit {rows} rows of {width}");
        self.rows = rows;
    }

    fn range(&self, row: usize, columns: Range<usize>) -> Range<usize> {
        assert!(row < self.rows && columns.end <= self.width, "out of a buffer's bounds");
        row * self.stride + columns.start..row * self.stride + columns.end
    }

    pub(super) fn row(&self, row: usize) -> &[f32] {
        self.memory.get(self.range(row, 0..self.width))
    }

    pub(super) fn prefetch(&self, row: usize, columns: Range<usize>) {
        let start = self.memory.address::<f32>(&self.range(row, columns.clone()));
        (0..columns.len()).step_by(LINE / 4).for_each(|column| prefetch(start.wrapping_add(column).cast()));
    }

    /// # Safety
    /// Nothing else reads or writes these columns of the row while the result lives.
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive access")]
    pub(super) unsafe fn claim(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.memory.claim(self.range(row, columns)) }
    }
}

/// Rows in tiles, as a product reads them. The padding after a row's last column is never written and stays zero.
pub struct Operand {
    memory: Region,
    capacity: usize,
    blocks: usize,
    /// Where a quantized product keeps the rows as integers. It takes no memory until one does.
    pub(super) rounded: Mutex<Region>,
    pub(super) layout: PanelLayout,
    pub(super) rows: usize,
    pub(super) width: usize,
}

impl Operand {
    pub(super) fn new(layout: PanelLayout, capacity: usize, width: usize) -> Result<Self> {
        let blocks = layout.blocks(width);
        let bytes = capacity.div_ceil(layout.tile_rows).saturating_mul(blocks).saturating_mul(layout.tile_bytes(1));
        let rounded = Mutex::new(Region::new(super::quant::rounded_bytes(capacity, width), "activations")?);
        Ok(Self { memory: Region::new(bytes, "activations")?, capacity, blocks, rounded, layout, rows: 0, width })
    }

    /// Readies the buffer to be written with this shape.
    pub(super) fn reset(&mut self, rows: usize, width: usize) {
        assert!(rows <= self.capacity && width == self.width, "the operand does not fit {rows} rows of {width}");
        self.rows = rows;
    }

    /// Some blocks of the tile with this index.
    pub(super) fn tile(&self, index: usize, blocks: &Range<usize>) -> &[u8] {
        let offset = |block| self.layout.tile_bytes(index * self.blocks + block);
        self.memory.get(offset(blocks.start)..offset(blocks.end))
    }

    /// Everything from the first line of this row on.
    pub(super) fn lines(&self, row: usize) -> &[u8] {
        &self.memory[self.layout.row_offset(row, self.blocks)..]
    }

    /// Widens a row into `out`, which is whole blocks long. It touches no other row's lines.
    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows && out.len() == self.padded_width(), "out of an operand's bounds");
        let start = self.layout.row_offset(row, self.blocks);
        for (block, out) in out.chunks_exact_mut(self.layout.block_inputs()).enumerate() {
            let first = start + self.layout.tile_bytes(block);
            let line: &[u8] = self.memory.get(first..first + LINE);
            if self.layout.order == Order::Pairs {
                let halves: &[u16] = bytemuck::cast_slice(line);
                out.iter_mut().zip(halves).for_each(|(value, &half)| *value = f32::from_bits(u32::from(half) << 16));
            } else {
                out[..LINE / 4].copy_from_slice(bytemuck::cast_slice(line));
            }
        }
    }

    pub(super) fn padded_width(&self) -> usize {
        self.blocks * self.layout.block_inputs()
    }

    /// # Safety
    /// Nothing else reads or writes the columns that are written through the result while it lives.
    pub(super) unsafe fn claim(&self, row: usize) -> OperandRow<'_> {
        assert!(row < self.rows, "out of an operand's bounds");
        let start = self.layout.row_offset(row, self.blocks);
        let start = self.memory.address(&(start..start));
        OperandRow { start, layout: &self.layout, width: self.width, memory: PhantomData }
    }

    /// # Safety
    /// Nothing else reads or writes the row `to` meanwhile.
    pub(super) unsafe fn copy_row(&self, to: usize, source: &Self, from: usize) {
        assert!(to < self.rows && from < source.rows && self.width == source.width, "out of an operand's bounds");
        assert!(self.layout == source.layout, "the operand belongs to another back end");
        let [to, from] = [to, from].map(|row| self.layout.row_offset(row, self.blocks));
        for block in 0..self.blocks {
            let [to, from] = [to, from].map(|row| row + self.layout.tile_bytes(block));
            // SAFETY: the caller's promise.
            unsafe { self.memory.claim::<u8>(to..to + LINE) }.copy_from_slice(source.memory.get(from..from + LINE));
        }
    }
}

/// The right to write one row of a product's inputs. It is no slice, since other rows' lines lie between its own.
pub struct OperandRow<'a> {
    start: *mut u8,
    layout: &'a PanelLayout,
    width: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> OperandRow<'a> {
    /// One row of `tile`, from its first block on, that has space for `width` inputs.
    #[inline]
    pub fn in_tile(layout: &'a PanelLayout, tile: &'a mut [f32], row: usize, width: usize) -> Self {
        assert!(row < layout.tile_rows && layout.tile_bytes(layout.blocks(width)) <= size_of_val(tile));
        Self { start: tile.as_mut_ptr().cast::<u8>().wrapping_add(row * LINE), layout, width, memory: PhantomData }
    }

    /// The same right, for a shorter time.
    #[inline(always)]
    pub fn reborrow(&mut self) -> OperandRow<'_> {
        OperandRow { start: self.start, layout: self.layout, width: self.width, memory: PhantomData }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// The row's first line, after checking that `columns` may be written where `layout` puts them.
    #[inline(always)]
    pub fn start(&self, layout: &PanelLayout, columns: Range<usize>) -> *mut u8 {
        assert!(columns.start <= columns.end && columns.end <= self.width, "out of an operand's bounds");
        assert!(self.layout == layout, "the operand belongs to another back end");
        self.start
    }
}
