//! What a page holds.

use arrayvec::ArrayVec;
use rekindle_kernels::PAGE_TOKENS;

use crate::Key;

/// In this order siblings lie together, and the one that shares most tokens with a query lies next
/// to it, so a partial match costs no scan.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Content {
    pub parent: Key,
    /// In a snapshot, the layer whose state the page holds. `tokens` are then the last ones before its position.
    pub layer: Option<u16>,
    pub tokens: ArrayVec<u32, PAGE_TOKENS>,
}

impl Content {
    pub fn new(parent: Key, tokens: &[u32]) -> Self {
        Self { parent, layer: None, tokens: tokens.iter().copied().collect() }
    }

    /// Names the snapshot after `tokens`, of which there is at least one, by its first layer.
    pub fn snapshot(root: Key, tokens: &[u32]) -> Self {
        Self::snapshot_in(&root.chain(tokens), tokens)
    }

    /// The same, given their [chain](Key::chain) of keys.
    pub fn snapshot_in(keys: &[Key], tokens: &[u32]) -> Self {
        let depth = (tokens.len() - 1) / PAGE_TOKENS;
        Self::new(keys[depth], &tokens[depth * PAGE_TOKENS..]).of_layer(0)
    }

    pub fn of_layer(&self, layer: usize) -> Self {
        Self { layer: Some(layer as u16), ..self.clone() }
    }

    pub fn key(&self) -> Key {
        let key = self.parent.followed_by(&self.tokens);
        self.layer.map_or(key, |layer| key.with("layer", &layer.to_le_bytes()))
    }

    /// How many of `tokens` it starts with.
    pub fn shared(&self, tokens: &[u32]) -> usize {
        self.tokens.iter().zip(tokens).take_while(|(a, b)| a == b).count()
    }
}
