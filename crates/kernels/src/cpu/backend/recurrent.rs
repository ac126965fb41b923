//! Recurrent layers, and the memory of their state.

use std::sync::Arc;

use crate::cpu::Cpu;
use crate::cpu::batch::LoadedBatch;
use crate::cpu::buffers::{Floats, Operand};
use crate::cpu::pages::Pages;
use crate::cpu::panel_layout::LINE;
use crate::cpu::recurrent::{self, LayerStep, RecurrentLayer};
use crate::cpu::slabs::SlabPages;
use crate::state::{RecurrentShape, StateLayout};
use crate::{DeviceOps, PageCopy, PageIo, RecurrentInputs, RecurrentOps, RecurrentWeights, Result};

/// A cache tier holds a slab's lock while it copies so much of a state page, which takes a few microseconds.
const PART_BYTES: usize = 64 << 10;

impl RecurrentOps for Cpu {
    type RecurrentLayer = RecurrentLayer;
    /// What each row's queries have read, before the output's norm.
    type RecurrentScratch = Floats;
    type StatePages = Arc<SlabPages>;

    fn state_layout(&self, shape: RecurrentShape) -> StateLayout {
        StateLayout::new(shape, self.format(), 1)
    }

    fn state_pages(&mut self, beside: &Pages, page_bytes: usize) -> Result<Arc<SlabPages>> {
        assert!(page_bytes.is_multiple_of(LINE), "no state layout has pages of {page_bytes} bytes");
        Ok(Arc::new(SlabPages::new(beside.store.slabs.memory.clone(), page_bytes, PART_BYTES)))
    }

    fn state_io(&mut self, pages: &Arc<SlabPages>) -> Result<Arc<dyn PageIo>> {
        Ok(pages.clone())
    }

    fn copy_states(&mut self, pages: &mut Arc<SlabPages>, copies: &[PageCopy]) -> Result<()> {
        pages.copy(&mut self.pool, copies);
        Ok(())
    }

    fn recurrent_layer(&mut self, weights: RecurrentWeights) -> Result<RecurrentLayer> {
        RecurrentLayer::new(&mut self.arena, weights)
    }

    fn recurrent_scratch(&mut self, rows: usize, _spans: usize, shape: RecurrentShape) -> Result<Floats> {
        Floats::new(if shape.matrix_values() > 0 { rows } else { 0 }, shape.value_width())
    }

    fn recur(
        &mut self,
        batch: &LoadedBatch,
        layer: &RecurrentLayer,
        RecurrentInputs { rows, per_head }: RecurrentInputs<Floats>,
        pages: &mut Arc<SlabPages>,
        scratch: &mut Floats,
        out: &mut Operand,
    ) -> Result<()> {
        let width = rows.width + per_head.map_or(0, |per_head| per_head.width);
        assert_eq!(width, layer.shape.input_width(), "the inputs have another width");
        let (kernel, layout, per_head) = (&*self.kernel, self.state_layout(layer.shape), per_head.unwrap_or(rows));
        let step = LayerStep { kernel, layer, layout, pages, rows, per_head };
        recurrent::recur(&mut self.pool, &step, batch, scratch, out);
        Ok(())
    }
}
