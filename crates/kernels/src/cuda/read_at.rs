//! Brings single values to the host, so that whole rows of logits need not travel.

use super::buffers::Rows;
use super::memory::Memory;
use super::module::{Kernel, Module};
use super::stream::{Grid, Stream};
use crate::Result;

/// How many places go to the card at once.
const PLACES: usize = 1 << 14;

pub struct Reader {
    kernel: Kernel,
    places: Memory,
}

impl Reader {
    pub fn new(stream: &Stream, module: Module) -> Result<Self> {
        Ok(Self {
            kernel: module.kernel("read_at")?,
            places: stream.zeroed(size_of::<[[u32; 2]; PLACES]>(), "places")?,
        })
    }

    pub fn read_at(&self, stream: &Stream, x: &Rows, places: &[[u32; 2]]) -> Result<Vec<f32>> {
        let mut pairs = places.to_vec();
        for pairs in pairs.chunks_mut(PLACES) {
            let (count, rows) = (pairs.len(), x.capacity());
            stream.upload(bytemuck::cast_slice(pairs), self.places.start())?;
            // SAFETY: `count` places were uploaded, and the kernel checks each.
            unsafe {
                stream.launch(
                    &self.kernel,
                    Grid::over(1, count),
                    &[&self.places, &count, &x.memory, &rows, &x.width, &x.stride],
                )
            }?;
            stream.download(self.places.start(), bytemuck::cast_slice_mut(pairs))?;
        }
        Ok(pairs.iter().map(|&[bits, _]| f32::from_bits(bits)).collect())
    }
}
