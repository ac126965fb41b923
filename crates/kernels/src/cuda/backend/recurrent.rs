//! Recurrent layers, and the memory of their state.

use std::sync::Arc;

use crate::cuda::batch::LoadedBatch;
use crate::cuda::buffers::{Floats, Operand};
use crate::cuda::defines::STATE_CHUNK;
use crate::cuda::device::Cuda;
use crate::cuda::pages::Pages;
use crate::cuda::recurrent::{RecordLayout, RecurrentLayer, RecurrentScratch};
use crate::cuda::slab_pool::SlabPool;
use crate::state::{RecurrentShape, StateLayout};
use crate::{DeviceOps, PageCopy, PageIo, RecurrentInputs, RecurrentOps, RecurrentWeights, Result};

impl RecurrentOps for Cuda {
    type RecurrentLayer = RecurrentLayer;
    type RecurrentScratch = RecurrentScratch;
    type StatePages = SlabPool;

    fn state_layout(&self, shape: RecurrentShape) -> StateLayout {
        StateLayout::new(shape, self.format(), STATE_CHUNK)
    }

    fn state_pages(&mut self, beside: &Pages, page_bytes: usize) -> Result<SlabPool> {
        Ok(beside.pool.pages.with_pages_of(page_bytes))
    }

    fn state_io(&mut self, pages: &SlabPool) -> Result<Arc<dyn PageIo>> {
        Ok(Arc::new(pages.clone()))
    }

    fn copy_states(&mut self, pages: &mut SlabPool, copies: &[PageCopy]) -> Result<()> {
        pages.copy(&self.stream, copies)
    }

    fn recurrent_layer(&mut self, weights: RecurrentWeights) -> Result<RecurrentLayer> {
        RecurrentLayer::new(&self.stream, self.target, weights)
    }

    fn recurrent_scratch(&mut self, rows: usize, spans: usize, shape: RecurrentShape) -> Result<RecurrentScratch> {
        RecurrentScratch::new(&self.stream, rows, spans, RecordLayout { shape, format: self.format() })
    }

    fn recur(
        &mut self,
        batch: &LoadedBatch,
        layer: &RecurrentLayer,
        inputs: RecurrentInputs<Floats>,
        pages: &mut SlabPool,
        scratch: &mut RecurrentScratch,
        out: &mut Operand,
    ) -> Result<()> {
        let inputs = RecurrentInputs { rows: &inputs.rows.0, per_head: inputs.per_head.map(|per_head| &per_head.0) };
        layer.run(&self.stream, batch, inputs, pages, scratch, &mut out.0)
    }
}
