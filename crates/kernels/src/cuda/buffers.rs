//! Rows and vectors on the card. Their widths are padded with zeros, so that products have no ragged edge.

use half::{bf16, f16};

use super::memory::{Memory, Place};
use super::stream::Stream;
use crate::{Encoding, Format, Result, Tensor};

/// How many elements pass through the host's memory at once when weights must be converted or padded.
const STAGED_ELEMENTS: usize = 4 << 20;

pub fn padded_width(width: usize) -> usize {
    width.next_multiple_of(64)
}

/// Steps run on one of a few row counts, so that graphs and product plans are met again.
pub fn padded_rows(rows: usize) -> usize {
    match rows {
        0 => 0,
        1..=8 => rows.next_power_of_two(),
        9..=64 => rows.next_multiple_of(8),
        65..=256 => rows.next_multiple_of(32),
        _ => rows.next_multiple_of(128),
    }
}

pub struct Rows {
    pub(super) memory: Memory,
    pub(super) width: usize,
    pub(super) stride: usize,
    pub(super) row_bytes: usize,
    /// How many rows the last operation wrote, padding included. A replayed graph does not update it.
    pub(super) count: usize,
}

/// Rows in f32.
pub struct Floats(pub(super) Rows);
/// Rows in the back end's format.
pub struct Operand(pub(super) Rows);

impl Rows {
    pub(super) fn new(stream: &Stream, rows: usize, width: usize, format: Format) -> Result<Self> {
        let stride = padded_width(width);
        let row_bytes = stride * format.size();
        let memory = stream.zeroed(padded_rows(rows) * row_bytes, "activations")?;
        Ok(Self { memory, width, stride, row_bytes, count: 0 })
    }

    pub(super) fn capacity(&self) -> usize {
        self.memory.bytes() / self.row_bytes
    }

    /// Makes ready to write `count` rows of `width`, and panics if they do not fit.
    pub(super) fn prepare(&mut self, count: usize, width: usize) {
        assert!(count <= self.capacity() && width == self.width, "{count} rows of {width} do not fit their buffer");
        self.count = count;
    }

    pub(super) fn row(&self, row: usize) -> Place<'_> {
        self.memory.at(row * self.row_bytes)
    }
}

pub struct Vector {
    pub(super) memory: Memory,
    pub(super) length: usize,
}

impl Vector {
    pub(super) fn new(stream: &Stream, values: &[f32]) -> Result<Self> {
        let memory = stream.zeroed(4 * padded_width(values.len()), "weights")?;
        stream.upload(bytemuck::cast_slice(values), memory.start())?;
        Ok(Self { memory, length: values.len() })
    }
}

/// Writes the rows of `tensor` from `offset` on, in `format` and padded.
pub fn upload_rows(stream: &Stream, tensor: Tensor, format: Format, to: &Memory, mut offset: usize) -> Result<()> {
    let stride = padded_width(tensor.columns);
    if tensor.encoding == Encoding::Float(format) && stride == tensor.columns {
        return stream.upload(tensor.bytes, to.at(offset));
    }
    let (stored_bytes, row_bytes) = (tensor.encoding.bytes(tensor.columns), stride * format.size());
    for rows in tensor.bytes.chunks(STAGED_ELEMENTS.div_ceil(stride) * stored_bytes) {
        let mut staged = vec![0; rows.len() / stored_bytes * row_bytes];
        for (bytes, row) in rows.chunks(stored_bytes).zip(staged.chunks_mut(row_bytes)) {
            let values = Tensor { rows: 1, bytes, ..tensor }.values();
            values.zip(row.chunks_mut(format.size())).for_each(|(value, element)| encode(value, format, element));
        }
        stream.upload(&staged, to.at(offset))?;
        offset += staged.len();
    }
    Ok(())
}

pub fn encode(value: f32, format: Format, element: &mut [u8]) {
    match format {
        Format::F32 => element.copy_from_slice(&value.to_le_bytes()),
        Format::F16 => element.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        Format::Bf16 => element.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
    }
}
