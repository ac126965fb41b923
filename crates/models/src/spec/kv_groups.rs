//! Which layers' keys and values are paged together.

use rekindle_kernels::{AttentionShape, KvGroup};

use super::{AttentionSpec, ModelSpec};

impl AttentionSpec {
    /// Layers share a group if this is the same. Groups are in its order, which puts full attention first.
    fn group_key(&self) -> (Option<usize>, usize, usize, usize) {
        (self.window, self.query_heads, self.kv_heads, self.head_dim)
    }
}

impl ModelSpec {
    /// The groups of the KV cache. Those without a window come first.
    pub fn kv_groups(&self) -> Vec<KvGroup> {
        let group = |layers: Vec<(usize, &AttentionSpec)>| {
            let &AttentionSpec { query_heads, kv_heads, head_dim, window, .. } = layers[0].1;
            KvGroup { shape: AttentionShape { layers: layers.len(), query_heads, kv_heads, head_dim }, window }
        };
        self.grouped_layers().into_iter().map(group).collect()
    }

    /// The layers whose keys and values a page of this group holds, in their order there.
    pub fn group_layers(&self, group: usize) -> Vec<&AttentionSpec> {
        self.grouped_layers()[group].iter().map(|&(_, attention)| attention).collect()
    }

    /// The group of the layer at `index`, which stores keys and values, and its place among that group's layers.
    pub(crate) fn kv_place(&self, index: usize) -> (usize, usize) {
        let place = |(group, layers): (usize, Vec<(usize, _)>)| {
            Some((group, layers.iter().position(|&(layer, _)| layer == index)?))
        };
        self.grouped_layers().into_iter().enumerate().find_map(place).expect("the layer stores keys and values")
    }

    fn grouped_layers(&self) -> Vec<Vec<(usize, &AttentionSpec)>> {
        let mut storing = Vec::from_iter(self.attention_layers().filter(|(_, attention)| attention.kv_from.is_none()));
        storing.sort_by_key(|(_, attention)| attention.group_key());
        storing.chunk_by(|(_, a), (_, b)| a.group_key() == b.group_key()).map(<[_]>::to_vec).collect()
    }
}
