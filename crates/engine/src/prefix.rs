//! KV that was computed elsewhere, and that requests may start from.

use std::sync::Arc;

use rekindle_cache::{Key, Owner};
use rekindle_executor::SequenceKv;
use rekindle_kernels::{DenseKv, KvGroup, PackedPrefix};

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
    packed: Option<Packed>,
    /// Becomes ordinary pages, and so gives the bits that computing them would. It goes on from the packed part.
    dense: Option<SequenceKv>,
}

/// Lies on the device, beside the pages, until it is dropped.
pub(crate) struct Packed {
    pub prefix: PackedPrefix,
    pub remove: Box<dyn Fn() + Send + Sync>,
}

impl Prefix {
    pub(crate) fn new(name: [u8; 32], tokens: Vec<u32>, packed: Option<Packed>, dense: Option<SequenceKv>) -> Self {
        Self(Arc::new(Content { name, tokens, packed, dense }), None)
    }

    /// A prefix of no tokens, which can only name an owner. Its requests are cached as those without a prefix are.
    pub fn empty() -> Self {
        Self::new([0; 32], Vec::new(), None, None)
    }

    /// The same KV for requests whose pages are `owner`'s. A request holds `owner` for as long as it needs the KV.
    pub fn owned_by(self, owner: Arc<Owner>) -> Self {
        Self(self.0, Some(owner))
    }

    pub fn owner(&self) -> Option<&Arc<Owner>> {
        self.1.as_ref()
    }

    /// The tokens that it stands for, or none if they are not known.
    pub fn tokens(&self) -> &[u32] {
        &self.0.tokens
    }

    /// The positions that it takes in the model's context.
    pub fn positions(&self) -> usize {
        self.dense().map(|kv| kv.tokens).or(self.packed().map(|packed| packed.positions)).unwrap_or(0)
    }

    /// As much of it as `prompt` starts with, under the same owner. It can be cut only if every layer has every token.
    pub(crate) fn shared_with(&self, prompt: &[u32], shapes: &[KvGroup]) -> Self {
        let shared = self.tokens().iter().zip(prompt).take_while(|(a, b)| a == b).count();
        let start = match self.dense().filter(|_| self.packed().is_none()) {
            Some(kv) if shared == kv.tokens => self.clone(),
            Some(kv)
                if shared > 0 && kv.states.is_empty() && kv.groups.iter().all(|group| group.tokens == kv.tokens) =>
            {
                let groups =
                    kv.groups.iter().zip(shapes).map(|(kv, group)| first_tokens(kv, group.shape.head_dim, shared));
                let kv = SequenceKv { tokens: shared, groups: groups.collect(), states: Vec::new() };
                Self::new(self.0.name, prompt[..shared].to_vec(), None, Some(kv))
            }
            _ => Self::empty(),
        };
        Self(start.0, self.1.clone())
    }

    pub(crate) fn dense(&self) -> Option<&SequenceKv> {
        self.0.dense.as_ref()
    }

    pub(crate) fn packed(&self) -> Option<PackedPrefix> {
        self.0.packed.as_ref().map(|packed| packed.prefix)
    }
}

impl Drop for Packed {
    fn drop(&mut self) {
        (self.remove)();
    }
}

fn first_tokens(kv: &DenseKv, head_dim: usize, tokens: usize) -> DenseKv {
    let row_bytes = head_dim * kv.format.size();
    let cut = |heads: &[u8]| {
        let starts = heads.chunks_exact(kv.tokens * row_bytes).map(|head| &head[..tokens * row_bytes]);
        starts.collect::<Vec<_>>().concat().into()
    };
    DenseKv { format: kv.format, tokens, keys: cut(&kv.keys), values: cut(&kv.values) }
}

/// The root of the pages of requests that start with the prefix `name`.
pub(crate) fn root_after_prefix(root: Key, name: &[u8; 32]) -> Key {
    root.with("prefix", name)
}
