//! Per-layer embeddings: a small further embedding of each token, which every layer takes in through a third branch.

use std::f32::consts::FRAC_1_SQRT_2;

use rekindle_kernels::{Backend, Branch, Gating, Limits, Norm, Result};

use super::loader::Loader;
use super::scratch::Scratch;
use crate::tensors::{LayerTensors, PerLayerTensors};

pub(super) struct PerLayerEmbeddings<B: Backend> {
    layers: Vec<LayerPart<B>>,
    table_scale: f32,
    /// Averages a layer's row of the table with its normed projection of the ordinary embedding.
    blend: Branch<B>,
    identity: Norm<B>,
    /// The ordinary embeddings of the batch's rows.
    embedded: B::Operand,
    /// One layer's embeddings, for all rows and for the output rows.
    inputs: B::Floats,
    output_inputs: B::Floats,
    /// A projection of the same width.
    projected: B::Floats,
    gated: B::Operand,
}

struct LayerPart<B: Backend> {
    table: B::Matrix,
    projection: B::Matrix,
    gate: B::Matrix,
    gating: Gating,
    output: B::Matrix,
    branch: Branch<B>,
}

impl<B: Backend> PerLayerEmbeddings<B> {
    /// Each layer's branch leaves the residual stream multiplied by its entry of `output_scales`.
    pub fn load(
        loader: &mut Loader<B>,
        tensors: &PerLayerTensors,
        layer_tensors: &[LayerTensors],
        output_scales: &[f32],
        limits: Limits,
    ) -> crate::Result<Self> {
        let (spec, hidden) = (loader.spec, loader.spec.hidden_size);
        let (table, projection) = (loader.weights.map(&tensors.table)?, loader.weights.map(&tensors.projection)?);
        let width = projection.tensor().rows / spec.layers.len();
        let mut layers = Vec::new();
        for (index, (gate, output, norm)) in layer_tensors.iter().flat_map(|layer| &layer.per_layer_input).enumerate() {
            let own_projection = projection.tensor().slice(index * width..(index + 1) * width);
            layers.push(LayerPart {
                table: loader.backend.matrix(&[table.columns(index * width, width)?.tensor()], None)?,
                projection: loader.backend.matrix(&[own_projection], None)?,
                gate: loader.linear(gate)?,
                gating: spec.layers[index].gating,
                output: loader.linear(output)?,
                branch: Branch { norm: Some(loader.norm(norm)?), weight: 1.0, scale: output_scales[index] },
            });
        }
        loader.reserve_branch()?;

        // The projection is to be divided by the root of `hidden` before its norm, which is the same as this epsilon.
        let norm = Norm { epsilon: spec.norm_epsilon * hidden as f32, ..loader.norm(&tensors.norm)? };
        let backend = &mut *loader.backend;
        Ok(Self {
            layers,
            table_scale: (width as f32).sqrt(),
            blend: Branch { norm: Some(norm), weight: 1.0, scale: FRAC_1_SQRT_2 },
            identity: Norm::identity(backend, hidden)?,
            embedded: backend.operand(limits.rows, hidden)?,
            inputs: backend.floats(limits.rows, width)?,
            output_inputs: backend.floats(limits.outputs, width)?,
            projected: backend.floats(limits.rows, width)?,
            gated: backend.operand(limits.rows, width)?,
        })
    }

    /// Keeps the batch's ordinary embeddings, before the layers change them.
    pub fn start(&mut self, backend: &mut B, embeddings: &B::Floats) -> Result<()> {
        backend.rms_norm(embeddings, &self.identity, &mut self.embedded)
    }

    /// Adds the branch of the layer at `index` to `residual`, which has all rows or, if `outputs_only`, the output rows.
    pub fn add_to(
        &mut self,
        backend: &mut B,
        batch: &B::Batch,
        index: usize,
        outputs_only: bool,
        residual: &mut B::Floats,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        let layer = &self.layers[index];
        backend.embed(batch, &layer.table, self.table_scale, &mut self.inputs)?;
        backend.project(&self.embedded, &layer.projection, &mut self.projected)?;
        backend.add_branch(&self.projected, &self.blend, &mut self.inputs)?;
        if outputs_only {
            backend.gather(batch, &self.inputs, &mut self.output_inputs)?;
        }
        let inputs = if outputs_only { &self.output_inputs } else { &self.inputs };

        let output = scratch.branch.as_mut().expect("the loader made it");
        backend.rms_norm(residual, &self.identity, &mut scratch.normed)?;
        backend.project(&scratch.normed, &layer.gate, &mut self.projected)?;
        backend.gate(&self.projected, inputs, layer.gating, &mut self.gated)?;
        backend.project(&self.gated, &layer.output, output)?;
        backend.add_branch(output, &layer.branch, residual)
    }
}
