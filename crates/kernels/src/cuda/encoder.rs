//! The encoder's own kernels.

use super::memory::Memory;
use super::module::{Kernel, Module};
use super::stream::Stream;
use crate::Result;

pub struct EncoderKernels {
    pub layer_norm: Kernel,
    pub activate: Kernel,
    pub stamp: Kernel,
    /// Two timestamps from the card's clock. Events would do, but the call that compares them needs a recent driver.
    pub stamps: Memory,
}

impl EncoderKernels {
    pub fn new(stream: &Stream, module: Module) -> Result<Self> {
        Ok(Self {
            layer_norm: module.kernel("layer_norm")?,
            activate: module.kernel("activate")?,
            stamp: module.kernel("stamp")?,
            stamps: stream.zeroed(size_of::<[u64; 2]>(), "a clock")?,
        })
    }
}
