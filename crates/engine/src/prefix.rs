//! KV that was computed elsewhere, and that requests may start from.

use std::sync::{Arc, Weak, mpsc};

use rekindle_cache::{Key, Owner};
use rekindle_kernels::{AttentionShape, DenseKv, PackedPrefix};

use crate::worker::Command;

/// The start of a prompt, as keys and values. It serves only the requests that name it, and what follows it is cached
/// under its name. Clones share it, and it may be used only with the engine that made it.
///
/// It also names the [`Owner`] of the pages that its requests add to the cache, if they have one.
#[derive(Clone)]
pub struct Prefix(pub(crate) Arc<Content>, pub(crate) Option<Arc<Owner>>);

pub(crate) struct Content {
    /// A hash of all that the KV depends on.
    pub name: [u8; 32],
    /// The tokens that it stands for, or none if they are not known.
    pub tokens: Vec<u32>,
    pub kv: Kv,
}

pub(crate) enum Kv {
    /// Only names an owner. Its requests are cached as those without a prefix are.
    Empty,
    /// Becomes ordinary pages, and so gives the bits that computing them would.
    Dense(DenseKv),
    /// Lies on the device, beside the pages, until it is dropped.
    Packed { prefix: PackedPrefix, worker: Weak<mpsc::Sender<Command>> },
}

impl Prefix {
    pub(crate) fn new(name: [u8; 32], tokens: Vec<u32>, kv: Kv) -> Self {
        Self(Arc::new(Content { name, tokens, kv }), None)
    }

    /// A prefix of no tokens.
    pub fn empty() -> Self {
        Self::new([0; 32], Vec::new(), Kv::Empty)
    }

    /// The same KV for requests whose pages are `owner`'s. A request holds `owner` for as long as it needs the KV.
    pub fn owned_by(self, owner: Arc<Owner>) -> Self {
        Self(self.0, Some(owner))
    }

    /// The tokens that it stands for, or none if they are not known.
    pub fn tokens(&self) -> &[u32] {
        &self.0.tokens
    }

    /// The positions that it takes in the model's context.
    pub fn positions(&self) -> usize {
        match &self.0.kv {
            Kv::Empty => 0,
            Kv::Dense(kv) => kv.tokens,
            Kv::Packed { prefix, .. } => prefix.positions,
        }
    }

    /// As much of it as `prompt` starts with, under the same owner. Only dense KV can be cut.
    pub(crate) fn shared_with(&self, prompt: &[u32], shape: AttentionShape) -> Self {
        let shared = self.tokens().iter().zip(prompt).take_while(|(a, b)| a == b).count();
        let start = match self.dense() {
            Some(kv) if shared == kv.tokens => self.clone(),
            Some(kv) if shared > 0 => {
                let row_bytes = shape.head_dim * kv.format.size();
                let cut = |heads: &[u8]| {
                    let starts = heads.chunks_exact(kv.tokens * row_bytes).map(|head| &head[..shared * row_bytes]);
                    starts.collect::<Vec<_>>().concat().into()
                };
                let kv = DenseKv { format: kv.format, tokens: shared, keys: cut(&kv.keys), values: cut(&kv.values) };
                Self::new(self.0.name, prompt[..shared].to_vec(), Kv::Dense(kv))
            }
            _ => Self::empty(),
        };
        Self(start.0, self.1.clone())
    }

    pub(crate) fn dense(&self) -> Option<&DenseKv> {
        match &self.0.kv {
            Kv::Dense(kv) => Some(kv),
            Kv::Empty | Kv::Packed { .. } => None,
        }
    }

    pub(crate) fn packed(&self) -> Option<PackedPrefix> {
        match &self.0.kv {
            Kv::Empty | Kv::Dense(_) => None,
            Kv::Packed { prefix, .. } => Some(*prefix),
        }
    }
}

impl Drop for Kv {
    fn drop(&mut self) {
        if let Self::Packed { prefix, worker } = self
            && let Some(worker) = worker.upgrade()
        {
            // An engine that has stopped has freed it already.
            let _ = worker.send(Command::RemovePacked(prefix.id));
        }
    }
}

/// The root of the pages of requests that start with the prefix `name`.
pub(crate) fn root_after_prefix(root: Key, name: &[u8; 32]) -> Key {
    root.with("prefix", name)
}
