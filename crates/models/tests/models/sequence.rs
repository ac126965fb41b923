//! What one sequence keeps on a back end: its KV pages, and the states of any recurrent layers.

use rekindle_kernels::state::StateSpan;
use rekindle_kernels::{Backend, Batch, Limits, PAGE_TOKENS, PageId, Slabs, Slots};
use rekindle_models::{Decoder, ModelSpec, Result};

pub struct Sequence<B: Backend> {
    /// The pool of each KV group. All have the same page table.
    pub pages: Vec<B::Pages>,
    pub table: Vec<PageId>,
    pub states: Option<B::StatePages>,
    /// By recurrent layer.
    pub state_pages: Vec<PageId>,
    pub loaded: B::Batch,
}

impl<B: Backend> Sequence<B> {
    /// Its pages are in falling order, so that no page's id is its index.
    pub fn new(backend: &mut B, spec: &ModelSpec, limits: Limits) -> Result<Self> {
        let (groups, count) = (spec.kv_groups(), limits.context.div_ceil(PAGE_TOKENS));
        let pages = groups.iter().map(|group| Ok(backend.pages(group.shape, count)?)).collect::<Result<_>>()?;
        let (layers, mut states) = (spec.recurrent_layer_count(), None);
        if let Some(shape) = spec.recurrent_shape() {
            let (state_bytes, kv_shape) = (backend.state_layout(shape).page_bytes(), groups[0].shape);
            let slabs = Slabs { count: layers, bytes: state_bytes.next_multiple_of(backend.page_bytes(kv_shape)) };
            let beside = backend.shared_pages(&[kv_shape], slabs)?.remove(0);
            states = Some(backend.state_pages(&beside, state_bytes)?);
        }
        let falling = |count: usize| (0..count as PageId).rev().collect();
        let loaded = backend.batch(limits, &groups)?;
        Ok(Self { pages, table: falling(count), states, state_pages: falling(layers), loaded })
    }

    /// Asks for the logits of all `tokens`, which start at `position`. No later batch starts before `confirmed`.
    pub fn batch(&self, tokens: &[u32], position: usize, confirmed: usize) -> Batch {
        let mut batch = Batch::default();
        batch.outputs = batch.push(tokens, self.pages.iter().map(|_| Slots::new(position, &self.table))).collect();
        if self.states.is_some() {
            batch.states.push(StateSpan { pages: self.state_pages.clone(), confirmed, snapshots: Vec::new() });
        }
        batch
    }

    /// Returns the logits.
    pub fn step(&mut self, backend: &mut B, decoder: &mut Decoder<B>, batch: &Batch) -> Result<Vec<f32>> {
        backend.run(batch, &mut self.loaded, |backend, batch| {
            decoder.forward(backend, batch, &mut self.pages, self.states.as_mut())
        })?;
        Ok(backend.read(decoder.logits(), batch.outputs.len())?)
    }
}
