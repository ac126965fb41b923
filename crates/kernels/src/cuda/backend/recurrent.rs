//! Recurrent layers, which this back end refuses.

use std::convert::Infallible;
use std::sync::Arc;

use crate::cuda::device::Cuda;
use crate::state::{RecurrentShape, StateLayout};
use crate::{DeviceOps, Error, PageCopy, PageIo, RecurrentInputs, RecurrentOps, RecurrentWeights, Result};

fn refuse<T>() -> Result<T> {
    Err(Error::Unsupported("this device has no kernels for recurrent layers".to_owned()))
}

impl RecurrentOps for Cuda {
    type RecurrentLayer = Infallible;
    type RecurrentScratch = Infallible;
    type StatePages = Infallible;

    fn state_layout(&self, shape: RecurrentShape) -> StateLayout {
        StateLayout::new(shape, self.format(), 1)
    }

    fn state_pages(&mut self, _: &Self::Pages, _: usize) -> Result<Infallible> {
        refuse()
    }

    fn state_io(&mut self, _: &Infallible) -> Result<Arc<dyn PageIo>> {
        refuse()
    }

    fn copy_states(&mut self, _: &mut Infallible, _: &[PageCopy]) -> Result<()> {
        refuse()
    }

    fn recurrent_layer(&mut self, _: RecurrentWeights) -> Result<Infallible> {
        refuse()
    }

    fn recurrent_scratch(&mut self, _: usize, _: usize, _: RecurrentShape) -> Result<Infallible> {
        refuse()
    }

    fn recur(
        &mut self,
        _: &Self::Batch,
        _: &Infallible,
        _: RecurrentInputs<Self::Floats>,
        _: &mut Infallible,
        _: &mut Infallible,
        _: &mut Self::Operand,
    ) -> Result<()> {
        refuse()
    }
}
