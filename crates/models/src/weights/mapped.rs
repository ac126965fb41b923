//! One tensor in host memory.

use std::num::NonZeroUsize;
use std::thread;

use memmap2::{Mmap, MmapMut, MmapOptions};
use rekindle_kernels::{Conversion, Encoding, Tensor};

use crate::Result;

/// Fewer values than this are not worth another thread.
const THREAD_VALUES: usize = 1 << 16;

/// A tensor that is in memory until this is dropped. Mapping whole files would count them beside the packed weights.
pub(crate) struct Mapped {
    bytes: Bytes,
    encoding: Encoding,
    rows: usize,
    columns: usize,
}

enum Bytes {
    File(Mmap),
    Made(MmapMut),
}

impl Mapped {
    pub(super) fn in_file(bytes: Mmap, encoding: Encoding, [rows, columns]: [usize; 2]) -> Self {
        Self { bytes: Bytes::File(bytes), encoding, rows, columns }
    }

    /// A new tensor, written on all cores. `fill` gets the index of a first row, and the bytes of some rows from it on.
    pub(super) fn make(
        encoding: Encoding,
        [rows, columns]: [usize; 2],
        fill: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<Self> {
        let row_bytes = encoding.bytes(columns);
        // Unlike the heap's, this memory goes back to the system when it is dropped.
        let mut bytes = MmapOptions::new().len(rows * row_bytes).map_anon().map_err(|_| {
            rekindle_kernels::Error::OutOfMemory { what: "converting weights", bytes: rows * row_bytes }
        })?;
        // Huge pages take far fewer faults, and each thread takes its own. The advice is only a hint.
        #[cfg(target_os = "linux")]
        let _ = bytes.advise(memmap2::Advice::HugePage);
        let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let thread_rows = rows.div_ceil(threads).max(THREAD_VALUES.div_ceil(columns));
        thread::scope(|scope| {
            let (mut shares, fill) = (bytes.chunks_mut(thread_rows * row_bytes).enumerate(), &fill);
            let own_share = shares.next();
            for (index, out) in shares {
                scope.spawn(move || fill(index * thread_rows, out));
            }
            own_share.into_iter().for_each(|(_, out)| fill(0, out));
        });
        Ok(Self { bytes: Bytes::Made(bytes), encoding, rows, columns })
    }

    pub fn tensor(&self) -> Tensor<'_> {
        let bytes: &[u8] = match &self.bytes {
            Bytes::File(bytes) => bytes,
            Bytes::Made(bytes) => bytes,
        };
        Tensor { encoding: self.encoding, rows: self.rows, columns: self.columns, bytes }
    }

    /// The same values as a single row.
    pub(super) fn flattened(self) -> Self {
        Self { rows: 1, columns: self.rows * self.columns, ..self }
    }

    pub(super) fn converted(&self, conversion: Conversion) -> Result<Self> {
        let (tensor, encoding) = (self.tensor(), conversion.encoding());
        Self::make(encoding, [self.rows, self.columns], |first, out| {
            tensor.slice(first..first + out.len() / encoding.bytes(self.columns)).convert(conversion, out);
        })
    }

    /// Splits rows that take turns, in runs of `run` rows, into the first and the second of each two runs.
    pub fn deinterleaved(&self, run: usize) -> Result<[Self; 2]> {
        let (tensor, row_bytes) = (self.tensor(), self.encoding.bytes(self.columns));
        let half = |turn: usize| {
            Self::make(self.encoding, [self.rows / 2, self.columns], |first_row, out| {
                for (row, out) in (first_row..).zip(out.chunks_exact_mut(row_bytes)) {
                    let source = (2 * (row / run) + turn) * run + row % run;
                    out.copy_from_slice(tensor.slice(source..source + 1).bytes);
                }
            })
        };
        Ok([half(0)?, half(1)?])
    }

    /// `count` columns from `first` on. If they cut through a quantized group, they are widened.
    pub fn columns(&self, first: usize, count: usize) -> Result<Self> {
        let (tensor, encoding) = (self.tensor(), self.encoding);
        if encoding
            .quant()
            .is_some_and(|quant| !first.is_multiple_of(quant.group()) || !count.is_multiple_of(quant.group()))
        {
            return self.converted(Conversion::Float(rekindle_kernels::Format::F32))?.columns(first, count);
        }
        Self::make(encoding, [self.rows, count], |first_row, out| {
            for (row, out) in (first_row..).zip(out.chunks_exact_mut(encoding.bytes(count))) {
                out.copy_from_slice(&tensor.slice(row..row + 1).bytes[encoding.bytes(first)..][..out.len()]);
            }
        })
    }
}
