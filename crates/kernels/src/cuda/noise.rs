//! Random inputs for measurements and trials.

use super::memory::Memory;
use super::module::{Kernel, Module};
use super::stream::{Grid, Stream};
use crate::{Format, Result};

/// Makes inputs on which tensor cores round, and draw power, as they do on real ones.
pub struct Noise {
    kernel: Kernel,
    pub format: Format,
}

impl Noise {
    pub fn new(module: Module, format: Format) -> Result<Self> {
        Ok(Self { kernel: module.kernel("fill_with_noise")?, format })
    }

    pub fn make(&self, stream: &Stream, count: usize) -> Result<Memory> {
        let memory = Memory::uninitialized(stream.card, count * self.format.size(), "a measurement")?;
        // SAFETY: the buffer holds `count` elements.
        unsafe { stream.launch(&self.kernel, Grid::new([1024, 1, 1], 256), &[&count, &memory]) }?;
        // A product reads its weights without waiting for earlier kernels.
        stream.wait()?;
        Ok(memory)
    }
}
