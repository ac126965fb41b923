//! Recurrent layers, and the memory of their state.

use std::collections::HashMap;
use std::sync::Arc;

use super::kv_storage::no_layout;
use crate::reference::Reference;
use crate::reference::attention::Pages;
use crate::reference::math::Rows;
use crate::reference::recurrent::RecurrentLayer;
use crate::state::{RecurrentShape, StateLayout};
use crate::{Batch, PageCopy, PageId, PageIo, RecurrentInputs, RecurrentOps, RecurrentWeights, Result};

impl RecurrentOps for Reference {
    type RecurrentLayer = RecurrentLayer;
    type RecurrentScratch = ();
    /// The input rows that each page has had.
    type StatePages = HashMap<PageId, Rows>;

    fn state_layout(&self, shape: RecurrentShape) -> StateLayout {
        StateLayout::new(shape, self.format, 1)
    }

    fn state_pages(&mut self, _beside: &Pages, _page_bytes: usize) -> Result<Self::StatePages> {
        Ok(HashMap::new())
    }

    fn state_io(&mut self, _pages: &Self::StatePages) -> Result<Arc<dyn PageIo>> {
        Err(no_layout())
    }

    fn copy_states(&mut self, pages: &mut Self::StatePages, copies: &[PageCopy]) -> Result<()> {
        for copy in copies {
            pages.insert(copy.to, pages.get(&copy.from).cloned().unwrap_or_default());
        }
        Ok(())
    }

    fn recurrent_layer(&mut self, weights: RecurrentWeights) -> Result<RecurrentLayer> {
        Ok(RecurrentLayer::new(weights))
    }

    fn recurrent_scratch(&mut self, _rows: usize, _spans: usize, _shape: RecurrentShape) -> Result<()> {
        Ok(())
    }

    fn recur(
        &mut self,
        batch: &Batch,
        layer: &RecurrentLayer,
        RecurrentInputs { rows, per_head }: RecurrentInputs<Rows>,
        pages: &mut Self::StatePages,
        (): &mut (),
        out: &mut Rows,
    ) -> Result<()> {
        assert_eq!(batch.spans().len(), batch.states.len(), "each span has a state");
        let whole_row = |row: usize| [&rows[row][..], per_head.map_or(&[], |per_head| &per_head[row])].concat();
        out.clear();
        for (span, state) in batch.spans().iter().zip(&batch.states) {
            let (page, first) = (state.pages[layer.layer], span.positions().start);
            let mut history = pages.remove(&page).unwrap_or_default()[..first].to_vec();
            history.extend(span.rows.clone().map(whole_row));
            out.extend(layer.outputs(self.format, &history).split_off(first));
            for snapshot in &state.snapshots {
                pages.insert(snapshot.pages[layer.layer], history[..snapshot.position].to_vec());
            }
            pages.insert(page, history);
        }
        Ok(())
    }
}
