//! A drafter beside the decoder, with pages of its own.

mod block_drafter;
mod mtp;
mod request;
mod source;

use block_drafter::BlockDrafter;
use mtp::MtpDrafter;
use rekindle_kernels::{AttentionShape, Backend, Batch, KvGroup, Limits, Result};
use rekindle_models::{Decoder, Drafted};
pub(crate) use request::DrafterPages;
pub use request::{Block, DraftCapacity, DraftMethod};
pub(crate) use source::DrafterSource;

use crate::multi_step::MultiStepDecode;

pub(crate) struct LoadedDrafter<B: Backend> {
    kind: Kind<B>,
    pub capacity: DraftCapacity,
    pub shape: AttentionShape,
    features: B::Batch,
}

enum Kind<B: Backend> {
    Blocks(Box<BlockDrafter<B>>),
    Mtp(Box<MtpDrafter<B>>),
}

impl<B: Backend> LoadedDrafter<B> {
    /// `limits` are the target's.
    pub fn load(backend: &mut B, source: &DrafterSource, limits: Limits) -> rekindle_models::Result<Self> {
        let shape = source.spec().kv_groups()[0].shape;
        let (kind, capacity) = match source {
            DrafterSource::Blocks(checkpoint) => {
                let (drafter, capacity) = BlockDrafter::load(backend, checkpoint, shape, limits)?;
                (Kind::Blocks(Box::new(drafter)), capacity)
            }
            DrafterSource::Mtp(checkpoint) => {
                let (drafter, capacity) = MtpDrafter::load(backend, checkpoint, shape, limits)?;
                (Kind::Mtp(Box::new(drafter)), capacity)
            }
        };
        let features = backend.batch(Limits { outputs: limits.rows, ..limits }, &[KvGroup::full(shape)])?;
        Ok(Self { kind, capacity, shape, features })
    }

    /// Runs the `target` as [`Decoder::forward`] does, and keeps the features of the batch's rows.
    pub fn forward_target(
        &mut self,
        backend: &mut B,
        batch: &B::Batch,
        target: &mut Decoder<B>,
        pages: &mut [B::Pages],
        states: Option<&mut B::StatePages>,
    ) -> Result<()> {
        match &mut self.kind {
            Kind::Blocks(own) => target
                .forward_tapped(backend, batch, pages, states, |backend, depth, x| own.drafter.tap(backend, depth, x)),
            Kind::Mtp(own) => {
                let states = states.expect("only a model with recurrent layers has a multi-token head");
                own.head.forward_target(backend, batch, target, pages, states)
            }
        }
    }

    pub fn store_features(&mut self, backend: &mut B, batch: &Batch, pages: &mut B::Pages) -> Result<()> {
        if batch.tokens.is_empty() {
            return Ok(());
        }
        backend.run(batch, &mut self.features, |backend, batch| match &mut self.kind {
            Kind::Blocks(own) => own.drafter.store_features(backend, batch, pages),
            Kind::Mtp(own) => own.head.store_features(backend, batch, pages),
        })
    }

    pub fn draft(
        &mut self,
        backend: &mut B,
        target: &Decoder<B>,
        pages: &mut DrafterPages<B>,
        blocks: &[Block],
    ) -> Result<Vec<Vec<Drafted>>> {
        match &mut self.kind {
            Kind::Blocks(own) => own.draft(backend, target, pages.kv, blocks),
            Kind::Mtp(own) => own.draft(backend, target, pages, blocks),
        }
    }

    /// The same for one `step` of a multi-step decode.
    pub fn queue_drafts(
        &mut self,
        backend: &mut B,
        target: &Decoder<B>,
        pages: &mut DrafterPages<B>,
        decode: &MultiStepDecode,
        step: usize,
    ) -> Result<()> {
        match &mut self.kind {
            Kind::Blocks(own) => own.queue_drafts(backend, target, pages.kv, decode, step),
            Kind::Mtp(own) => own.queue_drafts(backend, target, pages, decode, step),
        }
    }
}
