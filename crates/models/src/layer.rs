//! The layer that decoders and drafters are made of, and how its weights reach a device.

use rekindle_kernels::{AttentionLayer, AttentionShape, Backend, Gating, HeadNorms, Mask, Norm};

use crate::weights::{Mapped, Weights};
use crate::{DecoderConfig, Result};

pub(crate) struct Layer<B: Backend> {
    pub attention_norm: Norm<B>,
    pub qkv: B::Matrix,
    pub attention: AttentionLayer<B>,
    output: B::Matrix,
    mlp_norm: Norm<B>,
    gate_up: B::GatedMatrix,
    down: B::Matrix,
}

impl<B: Backend> Layer<B> {
    /// Adds what attention found, and then the MLP's part, to the residual stream.
    pub fn finish(
        &self,
        backend: &mut B,
        Stream { residual, attended }: &mut Stream<B>,
        normed: &mut B::Operand,
        gated: &mut B::Operand,
    ) -> rekindle_kernels::Result<()> {
        backend.project_add(attended, &self.output, residual)?;
        backend.rms_norm(residual, &self.mlp_norm, normed)?;
        backend.project_gated(normed, &self.gate_up, Gating::Silu, gated)?;
        backend.project_add(gated, &self.down, residual)
    }
}

/// The residual stream of some rows, and what attention found for them.
pub(crate) struct Stream<B: Backend> {
    pub residual: B::Floats,
    pub attended: B::Operand,
}

impl<B: Backend> Stream<B> {
    pub fn new(
        backend: &mut B,
        rows: usize,
        hidden_size: usize,
        attention: AttentionShape,
    ) -> rekindle_kernels::Result<Self> {
        let residual = backend.floats(rows, hidden_size)?;
        Ok(Self { residual, attended: backend.operand(rows, attention.query_width())? })
    }

    /// Takes the batch's output rows from `all_rows`.
    pub fn gather(&mut self, backend: &mut B, batch: &B::Batch, all_rows: &Self) -> rekindle_kernels::Result<()> {
        backend.gather(batch, &all_rows.residual, &mut self.residual)?;
        backend.gather_operand(batch, &all_rows.attended, &mut self.attended)
    }
}

/// Moves tensors from the files to the device, by the names that transformers gives its modules.
pub(crate) struct Loader<'a, B> {
    pub backend: &'a mut B,
    pub weights: &'a Weights,
    pub config: &'a DecoderConfig,
}

impl<B: Backend> Loader<'_, B> {
    pub fn layer(&mut self, parent: &str, index: usize, mask: Mask) -> Result<Layer<B>> {
        let layer = &format!("{parent}layers.{index}.");
        let (attention, mlp) = (&format!("{layer}self_attn."), &format!("{layer}mlp."));
        let mut head_norm = |name| self.config.head_norms.then(|| self.norm(attention, name)).transpose();
        let norms = HeadNorms { query: head_norm("q_norm")?, key: head_norm("k_norm")?, value: None };
        let (gate, up) = (self.weight(mlp, "gate_proj")?, self.weight(mlp, "up_proj")?);
        Ok(Layer {
            attention_norm: self.norm(layer, "input_layernorm")?,
            qkv: self.linear(attention, &["q_proj", "k_proj", "v_proj"], self.config.qkv_bias)?,
            attention: AttentionLayer { norms, ..AttentionLayer::plain(index, self.config.attention.head_dim, mask) },
            output: self.linear(attention, &["o_proj"], self.config.output_bias)?,
            mlp_norm: self.norm(layer, "post_attention_layernorm")?,
            gate_up: self.backend.gated_matrix(gate.tensor(), up.tensor())?,
            down: self.linear(mlp, &["down_proj"], false)?,
        })
    }

    /// Stacks the `modules` into one matrix.
    pub fn linear(&mut self, parent: &str, modules: &[&str], biased: bool) -> Result<B::Matrix> {
        let (mut parts, mut bias) = (Vec::new(), Vec::new());
        for module in modules {
            parts.push(self.weight(parent, module)?);
            if biased {
                bias.extend(self.weights.map(&format!("{parent}{module}.bias"))?.tensor().values());
            }
        }
        let parts: Vec<_> = parts.iter().map(Mapped::tensor).collect();
        Ok(self.backend.matrix(&parts, biased.then_some(&bias))?)
    }

    pub fn norm(&mut self, parent: &str, module: &str) -> Result<Norm<B>> {
        let gain: Vec<f32> = self.weight(parent, module)?.tensor().values().collect();
        Ok(Norm { gain: self.backend.vector(&gain)?, epsilon: self.config.norm_epsilon })
    }

    pub fn weight(&self, parent: &str, module: &str) -> Result<Mapped> {
        self.weights.map(&format!("{parent}{module}.weight"))
    }
}
