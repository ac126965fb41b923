//! How many weights a step multiplies and reads.

use super::{ExpertsSpec, LayerSpec, Mixer, ModelSpec};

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
        let chosen = self.expert_parameters().map(|(experts, parameters)| experts.top_k * parameters);
        self.dense_parameters() + chosen.sum::<usize>()
    }

    /// The weights that a step of so many rows is expected to read. More rows choose more experts.
    pub fn weights_read(&self, rows: usize) -> f64 {
        let read =
            self.expert_parameters().map(|(experts, parameters)| experts.expected_distinct(rows) * parameters as f64);
        self.dense_parameters() as f64 + read.sum::<f64>()
    }

    /// For each layer with experts, the weights of one of them.
    fn expert_parameters(&self) -> impl Iterator<Item = (&ExpertsSpec, usize)> {
        self.layers.iter().filter_map(|layer| {
            let experts = layer.experts()?;
            let width = experts.latent_size.unwrap_or(self.hidden_size);
            Some((experts, layer.mlp_matrices() * experts.intermediate_size * width))
        })
    }

    /// Those that every token passes. Each matrix has `hidden_size` on one side.
    fn dense_parameters(&self) -> usize {
        let layers: usize = self.layers.iter().map(LayerSpec::dense_widths).sum();
        let per_layer_inputs = 3 * self.per_layer_embedding.unwrap_or(0) * self.layers.len();
        (layers + per_layer_inputs + self.vocab_size) * self.hidden_size
    }
}

impl LayerSpec {
    fn mlp_matrices(&self) -> usize {
        if self.gate_projection { 3 } else { 2 }
    }

    /// The sum, over the matrices that every token passes, of the side that is not the residual stream's.
    fn dense_widths(&self) -> usize {
        let mixer = match &self.mixer {
            Some(Mixer::Attention(attention)) => {
                attention.qkv_width() + attention.gate_width() + attention.query_width()
            }
            Some(Mixer::Recurrent(recurrent)) => recurrent.shape.input_width() + recurrent.shape.value_width(),
            None => 0,
        };
        let around_experts = self.experts().map_or(0, |experts| {
            experts.count + usize::from(experts.shared_gate) + 2 * experts.latent_size.unwrap_or(0)
        });
        mixer + self.mlp_matrices() * self.dense_size().unwrap_or(0) + around_experts
    }
}
