//! Recurrent layers, and the memory of their [state](crate::state).

use std::sync::Arc;

use super::KvStorage;
use crate::state::{RecurrentShape, StateLayout};
use crate::{PageCopy, PageIo, Result};

/// Which key head a value head reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyHeadOrder {
    /// Value head `h` reads key head `h / (value_heads / key_heads)`.
    Grouped,
    /// It reads key head `h % key_heads`.
    Tiled,
}

/// The weights between a recurrent layer's input and output projections. [`Recurrence`](crate::state::Recurrence) has
/// the formulas.
#[derive(Clone, Copy)]
pub struct RecurrentWeights<'a> {
    pub shape: RecurrentShape,
    /// Which of a [span's pages](crate::state::StateSpan::pages) has its state.
    pub layer: usize,
    /// For each channel its taps, the oldest token's first. It is empty for a token shift.
    pub conv: &'a [f32],
    pub conv_bias: Option<&'a [f32]>,
    /// `None` if the layer has no matrices.
    pub heads: Option<HeadWeights<'a>>,
}

#[derive(Clone, Copy)]
pub struct HeadWeights<'a> {
    pub order: KeyHeadOrder,
    /// These two have one value for each value head. The rates are negative.
    pub decay_rates: &'a [f32],
    pub step_bias: &'a [f32],
    /// The same, but it is empty unless the layer is Mamba-2.
    pub skip: &'a [f32],
    /// The output's RMS norm takes runs of `norm_width` columns, which are whole heads. Each column has a gain.
    pub norm_width: usize,
    pub norm_gain: &'a [f32],
    pub norm_epsilon: f32,
}

/// A layer's input rows.
pub struct RecurrentInputs<'a, F> {
    pub rows: &'a F,
    /// The [per-head columns](crate::state::InputColumns::per_head), if `rows` end before them. Files that quantize the
    /// other projections may keep these in floats, and then one product cannot give both.
    pub per_head: Option<&'a F>,
}

pub trait RecurrentOps: KvStorage {
    /// [`RecurrentWeights`], laid out for this device.
    type RecurrentLayer: Send;
    /// What a step's rows pass through, for one layer at a time.
    type RecurrentScratch: Send;
    /// A pool of state pages. Its page ids lie in the slabs as those of a KV pool do.
    type StatePages: Send;

    fn state_layout(&self, shape: RecurrentShape) -> StateLayout;
    /// A pool in the slabs that `beside` lies in. `page_bytes` is that of the largest layout that it is to hold.
    fn state_pages(&mut self, beside: &Self::Pages, page_bytes: usize) -> Result<Self::StatePages>;
    /// The way in and out of `pages` for other threads. It reads a page whole, whatever number of tokens it is given.
    fn state_io(&mut self, pages: &Self::StatePages) -> Result<Arc<dyn PageIo>>;
    /// Copies whole pages, one after another.
    fn copy_states(&mut self, pages: &mut Self::StatePages, copies: &[PageCopy]) -> Result<()>;

    fn recurrent_layer(&mut self, weights: RecurrentWeights) -> Result<Self::RecurrentLayer>;
    /// For batches of up to `rows` rows in up to `spans` spans, in any layer of this shape.
    fn recurrent_scratch(&mut self, rows: usize, spans: usize, shape: RecurrentShape)
    -> Result<Self::RecurrentScratch>;

    /// Computes the layer's output for each row, updates the states of [`Batch::states`](crate::Batch::states), and
    /// takes their snapshots.
    ///
    /// What a row leaves in the log is rounded to the back end's format before any use, so a row that is replayed gives
    /// the bits that it first gave. No bit depends on which rows were confirmed when, or on the snapshots.
    fn recur(
        &mut self,
        batch: &Self::Batch,
        layer: &Self::RecurrentLayer,
        inputs: RecurrentInputs<Self::Floats>,
        pages: &mut Self::StatePages,
        scratch: &mut Self::RecurrentScratch,
        out: &mut Self::Operand,
    ) -> Result<()>;
}
