//! The checkpoint of the drafter that the options ask for.

use std::sync::Arc;

use rekindle_kernels::Backend;
use rekindle_models::{Checkpoint, DrafterCheckpoint, Error, ModelSpec, MtpCheckpoint, Result};

use crate::Draft;

/// A head that was not asked for takes at most one part in so many of the memory that the model leaves.
const MEMORY_PARTS: usize = 4;

pub(crate) enum DrafterSource {
    /// DSpark or DFlash.
    Blocks(Arc<DrafterCheckpoint>),
    Mtp(Box<MtpCheckpoint>),
}

impl DrafterSource {
    /// The `target`'s own weights leave `spare_bytes` on the `backend`.
    pub fn open(
        draft: &Draft,
        target: &Checkpoint,
        backend: &impl Backend,
        spare_bytes: usize,
    ) -> Result<Option<Self>> {
        let head = match draft {
            Draft::Off | Draft::Suffix => None,
            Draft::Model(name) => return Ok(Some(Self::Blocks(target.drafter(name)?))),
            Draft::Mtp => Some(target.mtp_head()?.ok_or_else(|| Error::NoMtpHead(target.name().to_owned()))?),
            Draft::Auto => match target.mtp_head() {
                Ok(Some(head)) if head.bytes_on(backend) > spare_bytes / MEMORY_PARTS => {
                    tracing::warn!("drafting without the multi-token head, to leave its memory to the KV cache");
                    None
                }
                found => found
                    .inspect_err(|error| tracing::warn!("drafting without the multi-token head: {error}"))
                    .unwrap_or(None),
            },
        };
        Ok(head.map(|head| Self::Mtp(Box::new(head))))
    }

    /// That of its own layers.
    pub fn spec(&self) -> &ModelSpec {
        match self {
            Self::Blocks(drafter) => &drafter.config().backbone,
            Self::Mtp(head) => &head.spec,
        }
    }

    pub fn bytes_on(&self, backend: &impl Backend) -> usize {
        match self {
            Self::Blocks(drafter) => drafter.config().parameters() * backend.format().size(),
            Self::Mtp(head) => head.bytes_on(backend),
        }
    }
}
