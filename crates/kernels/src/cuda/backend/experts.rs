//! Mixtures of experts.

use crate::cuda::buffers::{Floats, Operand};
use crate::cuda::device::Cuda;
use crate::{Error, ExpertLayer, ExpertOps, ExpertShape, Result};

impl ExpertOps for Cuda {
    type Experts = ();
    type ExpertScratch = ();

    fn experts(&mut self, _: ExpertLayer) -> Result<()> {
        Err(Error::Unsupported("this back end has no kernel for experts".to_owned()))
    }

    fn expert_scratch(&mut self, _: usize, _: ExpertShape) -> Result<()> {
        Err(Error::Unsupported("this back end has no kernel for experts".to_owned()))
    }

    fn apply_experts(&mut self, _: &Operand, _: &Floats, _: &(), _: &mut (), _: bool, _: &mut Floats) -> Result<()> {
        Err(Error::Unsupported("this back end has no kernel for experts".to_owned()))
    }

    fn experts_read(&mut self, _: &()) -> Result<u64> {
        Err(Error::Unsupported("this back end has no kernel for experts".to_owned()))
    }
}
