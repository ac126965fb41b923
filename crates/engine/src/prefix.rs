//! KV that was computed elsewhere, and that requests may start from.

use std::sync::{Arc, Weak, mpsc};

use rekindle_kernels::{DenseKv, PackedPrefix};

use crate::worker::Command;

/// The start of a prompt, as keys and values. It serves only the requests that name it, and what follows it is cached
/// under its name. Clones share it, and it may be used only with the engine that made it.
#[derive(Clone)]
pub struct Prefix(pub(crate) Arc<Content>);

pub(crate) struct Content {
    /// A hash of all that the KV depends on.
    pub name: [u8; 32],
    /// The tokens that it stands for, or none if they are not known.
    pub tokens: Vec<u32>,
    pub kv: Kv,
}

pub(crate) enum Kv {
    /// Becomes ordinary pages, and so gives the bits that computing them would.
    Dense(DenseKv),
    /// Lies on the device, beside the pages, until it is dropped.
    Packed { prefix: PackedPrefix, owner: Weak<mpsc::Sender<Command>> },
}

impl Prefix {
    /// The positions that it takes in the model's context.
    pub fn positions(&self) -> usize {
        match &self.0.kv {
            Kv::Dense(kv) => kv.tokens,
            Kv::Packed { prefix, .. } => prefix.positions,
        }
    }

    /// Whether a request, or any other clone, holds it.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(crate) fn dense(&self) -> Option<&DenseKv> {
        match &self.0.kv {
            Kv::Dense(kv) => Some(kv),
            Kv::Packed { .. } => None,
        }
    }

    pub(crate) fn packed(&self) -> Option<PackedPrefix> {
        match &self.0.kv {
            Kv::Dense(_) => None,
            Kv::Packed { prefix, .. } => Some(*prefix),
        }
    }
}

impl Drop for Kv {
    fn drop(&mut self) {
        if let Self::Packed { prefix, owner } = self
            && let Some(owner) = owner.upgrade()
        {
            // An engine that has stopped has freed it already.
            let _ = owner.send(Command::RemovePacked(prefix.id));
        }
    }
}
