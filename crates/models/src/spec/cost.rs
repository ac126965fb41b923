//! How many weights a step multiplies and reads.

use super::{ExpertsSpec, ModelSpec};

impl ExpertsSpec {
    /// How many distinct experts so many rows are expected to choose, if each chooses at random.
    pub fn expected_distinct(&self, rows: usize) -> f64 {
        let passed_over = 1.0 - self.top_k as f64 / self.count as f64;
        self.count as f64 * (1.0 - passed_over.powf(rows as f64))
    }
}

impl ModelSpec {
    /// The weights of the matrix products that one token passes: the layers', with its own experts only, and the head.
    pub fn product_parameters(&self) -> usize {
        let chosen = self.expert_layers().map(|experts| experts.top_k * self.expert_parameters(experts));
        self.dense_parameters() + chosen.sum::<usize>()
    }

    /// The weights that a step of so many rows is expected to read. More rows choose more experts.
    pub fn weights_read(&self, rows: usize) -> f64 {
        let read = |experts: &ExpertsSpec| experts.expected_distinct(rows) * self.expert_parameters(experts) as f64;
        self.dense_parameters() as f64 + self.expert_layers().map(read).sum::<f64>()
    }

    fn expert_parameters(&self, experts: &ExpertsSpec) -> usize {
        3 * experts.intermediate_size * self.hidden_size
    }

    /// Those that every token passes. Each matrix has `hidden_size` on one side.
    fn dense_parameters(&self) -> usize {
        let attention = self.attention_layers().map(|(_, attention)| attention.qkv_width() + attention.query_width());
        let mlps = self.layers.iter().filter_map(|layer| layer.ffn.dense_size()).map(|size| 3 * size);
        let routers = self.expert_layers().map(|experts| experts.count);
        let per_layer_inputs = 3 * self.per_layer_embedding.unwrap_or(0) * self.layers.len();
        (attention.chain(mlps).chain(routers).sum::<usize>() + per_layer_inputs + self.vocab_size) * self.hidden_size
    }
}
