//! A tensor as the loader wants it, cut out of a stored one.

use std::sync::Arc;

use memmap2::Mmap;
use rekindle_kernels::Encoding;

use super::entry::{Entry, Scales};
use super::mapped::Mapped;
use super::quantized::{e4m3_values, repack_mxfp4};
use super::shard::Shard;
use crate::Result;

/// The rows that are transposed together, so that each line of memory is read once.
const TRANSPOSED_ROWS: usize = 32;

/// What a tensor is for, which decides how it may be converted and how often it is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// A vector, or a convolution's taps: read as floats, and no part of a matrix product.
    Vector,
    /// A table whose rows are looked up.
    Embedding,
    Head,
    Matrix,
    /// A recurrent layer's projection to one value for each head, such as its time step.
    PerHead,
    Router,
    /// A matrix of one expert.
    Expert,
}

#[derive(Debug, Clone)]
pub(crate) struct View {
    /// The stored tensor's name.
    pub stored: String,
    /// The view's own.
    pub shape: Vec<usize>,
    pub role: Role,
    /// Its index in the first dimension, if the stored tensor stacks experts.
    pub expert: Option<usize>,
    /// Whether its rows are the stored columns.
    pub transposed: bool,
    /// Which of the stored rows, or of a stored vector's elements, are its own.
    pub first_row: usize,
    pub row_step: usize,
    /// For each row of a head, the row that holds it, if they are not in order.
    pub head_order: Option<Arc<[usize]>>,
}

impl View {
    /// All of a stored tensor.
    pub(super) fn whole(name: &str, shape: &[usize]) -> Self {
        let (stored, shape) = (name.to_owned(), shape.to_vec());
        let role = if shape.len() < 2 { Role::Vector } else { Role::Matrix };
        Self { stored, shape, role, expert: None, transposed: false, first_row: 0, row_step: 1, head_order: None }
    }

    /// Whether a stored tensor of the shape `found` has its values where one of the `expected` shape has. Files differ
    /// in which dimensions of 1 they keep, and GGUF folds some vectors into rows.
    pub(super) fn fits(&self, found: &[usize], expected: &[usize]) -> bool {
        let without_ones = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        match *expected {
            _ if self.expert.is_some() => found == expected,
            [length] => found.iter().try_fold(1usize, |count, &size| count.checked_mul(size)) == Some(length),
            // MLX ends a convolution's shape with a 1, and its checkpoints also store the norms in another way.
            _ => without_ones(found) == without_ones(expected) && found.last() == expected.last(),
        }
    }

    /// A vector comes as a matrix of one row.
    pub(super) fn read(&self, entry: &Entry, encoding: Encoding, shards: &[Arc<Shard>]) -> Result<Mapped> {
        let elements: usize = self.shape.iter().product();
        let columns = if self.shape.len() < 2 { 1 } else { self.shape[self.shape.len() - 1] };
        let reader = Reader { view: self, entry, encoding, shards, size: [elements / columns.max(1), columns] };
        let mapped = match &entry.scales {
            None if self.transposed => reader.transposed()?,
            None => reader.plain()?,
            Some(Scales::Mxfp4(scales)) => reader.mxfp4(scales)?,
            Some(Scales::Fp8 { factors, block }) => reader.fp8(factors, *block)?,
        };
        Ok(if self.shape.len() < 2 { mapped.flattened() } else { mapped })
    }

    /// The stored row that holds this one, counted within its expert.
    fn stored_row(&self, row: usize) -> usize {
        let row = self.head_order.as_ref().map_or(row, |order| row - row % order.len() + order[row % order.len()]);
        self.first_row + row * self.row_step
    }
}

struct Reader<'a> {
    view: &'a View,
    entry: &'a Entry,
    encoding: Encoding,
    shards: &'a [Arc<Shard>],
    /// The view's rows and columns.
    size: [usize; 2],
}

impl Reader<'_> {
    /// The bytes that the view's expert has in `entry`, or all of them.
    fn expert_bytes(&self, entry: &Entry) -> std::ops::Range<usize> {
        let Some(expert) = self.view.expert else { return entry.bytes.clone() };
        let length = entry.bytes.len() / self.entry.shape[0];
        entry.bytes.start + expert * length..entry.bytes.start + (expert + 1) * length
    }

    fn map(&self, entry: &Entry) -> Result<Mmap> {
        self.shards[entry.shard].map(&self.expert_bytes(entry))
    }

    /// Makes each row with `write`, which gets the index of its stored row.
    fn by_rows(&self, write: impl Fn(usize, &mut [u8]) + Sync) -> Result<Mapped> {
        Mapped::make(self.encoding, self.size, |first, out| {
            let rows = (first..).zip(out.chunks_exact_mut(self.encoding.bytes(self.size[1])));
            rows.for_each(|(row, out)| write(self.view.stored_row(row), out));
        })
    }

    fn plain(&self) -> Result<Mapped> {
        let row_bytes = self.encoding.bytes(self.size[1]);
        if self.view.row_step == 1 && self.view.head_order.is_none() {
            let start = self.expert_bytes(self.entry).start + self.view.first_row * row_bytes;
            let bytes = self.shards[self.entry.shard].map(&(start..start + self.size[0] * row_bytes))?;
            return Ok(Mapped::in_file(bytes, self.encoding, self.size));
        }
        let stored = self.map(self.entry)?;
        self.by_rows(|row, out| out.copy_from_slice(&stored[row * row_bytes..][..row_bytes]))
    }

    fn transposed(&self) -> Result<Mapped> {
        let (stored, columns, value_bytes) = (self.map(self.entry)?, self.size[1], self.encoding.bytes(1));
        let row_bytes = columns * value_bytes;
        Mapped::make(self.encoding, self.size, |first, out| {
            for (first, tile) in (first..).step_by(TRANSPOSED_ROWS).zip(out.chunks_mut(TRANSPOSED_ROWS * row_bytes)) {
                let sources =
                    Vec::from_iter((first..first + tile.len() / row_bytes).map(|row| self.view.stored_row(row)));
                for (column, stored_row) in stored.chunks_exact(stored.len() / columns).enumerate() {
                    for (out, source) in tile.chunks_exact_mut(row_bytes).zip(&sources) {
                        let value = &stored_row[source * value_bytes..][..value_bytes];
                        out[column * value_bytes..][..value_bytes].copy_from_slice(value);
                    }
                }
            }
        })
    }

    fn mxfp4(&self, scales: &Entry) -> Result<Mapped> {
        let (nibbles, scales) = (self.map(self.entry)?, self.map(scales)?);
        let (row_bytes, row_scales) = (self.size[1] / 2, self.size[1] / 32);
        self.by_rows(|row, out| {
            repack_mxfp4(&nibbles[row * row_bytes..][..row_bytes], &scales[row * row_scales..][..row_scales], out);
        })
    }

    fn fp8(&self, factors: &Entry, [block_rows, block_columns]: [usize; 2]) -> Result<Mapped> {
        let (codes, columns, values) = (self.map(self.entry)?, self.size[1], e4m3_values());
        let (encoding, bytes) = (factors.encoding.clone().expect("scales are floats"), self.map(factors)?);
        let count = bytes.len() / encoding.bytes(1);
        let factors = Vec::from_iter(Mapped::in_file(bytes, encoding, [1, count]).tensor().values());
        self.by_rows(|row, out| {
            let factors = &factors[row / block_rows * columns.div_ceil(block_columns)..];
            let blocks = codes[row * columns..][..columns].chunks(block_columns).zip(factors);
            let widened =
                blocks.flat_map(|(codes, factor)| codes.iter().map(move |&code| values[code as usize] * factor));
            out.as_chunks_mut().0.iter_mut().zip(widened).for_each(|(out, value)| *out = value.to_le_bytes());
        })
    }
}
