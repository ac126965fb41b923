//! What a workload must cost on a model, by the model's spec.

use std::ops::Range;

use rekindle_engine::Model;

use super::workload::Workload;
use crate::method::Cost;
use crate::speed::results::ExpertsRead;

pub(super) struct CostModel {
    /// The weights that every token is multiplied by, with its own experts and without the head.
    layer_weights: usize,
    head_weights: usize,
    /// What every step reads, whichever experts it chooses.
    dense_bytes: usize,
    /// Of one expert in every layer that has experts.
    expert_bytes: usize,
    attention: Vec<AttentionCost>,
    /// The values in the matrices of all recurrent layers.
    state_values: usize,
}

/// What one key costs a row in one layer.
struct AttentionCost {
    window: Option<usize>,
    multiplications: usize,
    /// Zero if the key is another layer's.
    bytes: usize,
}

impl CostModel {
    pub fn of(model: &Model) -> Self {
        let (spec, storage) = (&model.spec, &model.storage);
        let head_bytes = |head_dim| model.placement.kv.head_bytes(model.placement.format, head_dim);
        let head_weights = spec.vocab_size * spec.hidden_size;
        let chosen_experts: usize = spec.expert_layers().map(|experts| experts.top_k).sum();
        let attention = spec.attention_layers().map(|(_, layer)| AttentionCost {
            window: layer.window,
            multiplications: 2 * layer.query_width(),
            bytes: if layer.kv_from.is_none() { 2 * layer.kv_heads * head_bytes(layer.head_dim) } else { 0 },
        });
        Self {
            layer_weights: spec.product_parameters() - head_weights,
            head_weights,
            dense_bytes: storage.product_bytes - chosen_experts * storage.expert_bytes,
            expert_bytes: spec.expert_layers().count() * storage.expert_bytes,
            attention: attention.collect(),
            state_values: spec.recurrent_shape().map_or(0, |shape| shape.matrix_values())
                * spec.recurrent_layer_count(),
        }
    }

    /// Counts matrix products and attention, and for each step one reading of the KV that its rows see, of their
    /// recurrent state and of the weights that they use.
    pub fn cost(&self, workload: Workload, experts: Option<ExpertsRead>) -> Cost {
        let (prompt, _) = workload.lengths();
        let (rows, steps) = match workload {
            Workload::Decode { tokens, .. } => (prompt..prompt + tokens, tokens),
            Workload::Prefill { .. } => (0..prompt, 1),
        };
        let (mut multiplications, mut kv_bytes) =
            (rows.len() * self.layer_weights + steps * self.head_weights, steps * self.state_values * size_of::<f32>());
        for layer in &self.attention {
            multiplications += layer.keys_seen(rows.clone()) * layer.multiplications;
            kv_bytes += layer.keys_seen(prompt..rows.end) * layer.bytes;
        }
        let (streams, distinct) = (workload.streams() as f64, experts.map_or(0.0, |experts| experts.distinct));
        let weight_bytes = steps as f64 * (self.dense_bytes as f64 + distinct * self.expert_bytes as f64);
        Cost {
            flops: 2.0 * streams * multiplications as f64,
            bytes: weight_bytes + streams * kv_bytes as f64,
            weight_bytes,
        }
    }
}

impl AttentionCost {
    fn keys_seen(&self, positions: Range<usize>) -> usize {
        positions.map(|position| (position + 1).min(self.window.unwrap_or(usize::MAX))).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costs_match_a_count_by_hand() {
        let layer = |window| AttentionCost { window, multiplications: 16, bytes: 8 };
        let attention = vec![layer(None), layer(Some(2))];
        let model = CostModel {
            layer_weights: 1000,
            head_weights: 100,
            dense_bytes: 2200,
            expert_bytes: 40,
            attention,
            state_values: 0,
        };
        let cost = |multiplications: u32, weight_bytes: u32, kv_bytes: u32| Cost {
            flops: (2 * multiplications).into(),
            bytes: (weight_bytes + kv_bytes).into(),
            weight_bytes: weight_bytes.into(),
        };

        let keys = (1 + 2 + 3) + (1 + 2 + 2);
        assert_eq!(model.cost(Workload::Prefill { tokens: 3 }, None), cost(3 * 1000 + 100 + keys * 16, 2200, 0));
        let (keys, experts) = ((12 + 13) + (2 + 2), ExpertsRead { distinct: 2.5, of: 8 });
        assert_eq!(
            model.cost(Workload::Decode { streams: 5, depth: 10, tokens: 2 }, Some(experts)),
            cost(5 * (2 * 1100 + keys * 16), 2 * (2200 + 100), 5 * keys * 8)
        );
        let hybrid = CostModel { attention: Vec::new(), state_values: 30, ..model };
        assert_eq!(
            hybrid.cost(Workload::Decode { streams: 5, depth: 10, tokens: 2 }, None),
            cost(5 * 2 * 1100, 2 * 2200, 5 * 2 * 30 * 4)
        );
    }
}
