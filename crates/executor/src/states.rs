//! The recurrent state of all sequences, and its way into and out of context files.

use std::sync::Arc;

use rekindle_cache::{GroupKind, GroupSpec};
use rekindle_kernels::state::{DenseState, RecurrentShape, StateLayout};
use rekindle_kernels::{Backend, PageId, PageIo, Result};
use rekindle_models::ModelSpec;

use crate::SequenceKv;

/// What a model's recurrent layers keep for each sequence.
#[derive(Clone, Copy)]
pub(crate) struct StateSpec {
    layout: StateLayout,
    layers: usize,
    /// A multi-token head has one more page, after theirs. It is no part of a context file.
    mtp: Option<StateLayout>,
}

impl StateSpec {
    pub fn of(backend: &impl Backend, spec: &ModelSpec, with_mtp_head: bool) -> Option<Self> {
        Some(Self {
            layout: backend.state_layout(spec.recurrent_shape()?),
            layers: spec.recurrent_layer_count(),
            mtp: with_mtp_head.then(|| backend.state_layout(RecurrentShape::token_shift(spec.hidden_size))),
        })
    }

    pub fn group(self) -> GroupSpec {
        GroupSpec {
            kind: GroupKind::State { layers: self.layers + usize::from(self.mtp.is_some()) },
            page_bytes: self.layout.page_bytes().max(self.mtp.map_or(0, |mtp| mtp.page_bytes())),
            optional: false,
        }
    }
}

pub(crate) struct States<B: Backend> {
    pub pages: B::StatePages,
    pub io: Arc<dyn PageIo>,
    spec: StateSpec,
}

/// Converts between state pages and [`DenseState`]s. The rules of [`PageIo`] apply.
pub(crate) struct StateIo {
    io: Arc<dyn PageIo>,
    spec: StateSpec,
}

impl<B: Backend> States<B> {
    /// A pool in the slabs that `beside` lies in.
    pub fn new(backend: &mut B, beside: &B::Pages, spec: StateSpec) -> Result<Self> {
        let pages = backend.state_pages(beside, spec.group().page_bytes)?;
        Ok(Self { io: backend.state_io(&pages)?, pages, spec })
    }

    pub fn dense_io(&self) -> StateIo {
        StateIo { io: self.io.clone(), spec: self.spec }
    }
}

impl StateIo {
    pub fn import(&self, kv: &SequenceKv, pages: &[PageId]) -> Result<()> {
        assert_eq!(kv.states.len(), self.spec.layers, "each recurrent layer has a state");
        let write = |(state, &page): (&DenseState, _)| self.io.write(page, &state.to_page(self.spec.layout, kv.tokens));
        kv.states.iter().zip(pages).try_for_each(write)
    }

    /// The state in `pages`, which has had so many `tokens`.
    pub fn export(&self, pages: &[PageId], tokens: usize) -> Result<Vec<DenseState>> {
        let mut bytes = vec![0; self.io.page_bytes()];
        let read = |&page| {
            self.io.read(page, 0, &mut bytes)?;
            Ok(DenseState::from_page(self.spec.layout, &bytes, tokens))
        };
        pages[..self.spec.layers].iter().map(read).collect()
    }
}
