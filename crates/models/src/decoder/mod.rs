//! The one decoder, which runs any [`ModelSpec`](crate::ModelSpec) on any back end.

mod attention;
mod experts;
mod ffn;
mod layer;
mod loader;
mod mlp;
mod per_layer_embedding;
mod recurrent;
mod scratch;

pub(crate) use layer::{Caches, Layer};
pub(crate) use loader::Loader;
use per_layer_embedding::PerLayerEmbeddings;
use rekindle_kernels::{Backend, Limits, Norm, Result};
pub(crate) use scratch::{MixerScratch, Scratch};

use crate::Checkpoint;
use crate::spec::Mixer;
use crate::tensors::{LayerTensors, ModelTensors};

/// A model's weights on a device, and the buffers that a step passes through.
pub struct Decoder<B: Backend> {
    embedding: B::Matrix,
    embedding_scale: f32,
    per_layer_embeddings: Option<PerLayerEmbeddings<B>>,
    layers: Vec<Layer<B>>,
    /// Its gain includes the logits' divisor.
    final_norm: Norm<B>,
    /// `None` if the embedding serves as the head.
    head: Option<B::Matrix>,
    soft_cap: Option<f32>,

    residual: B::Floats,
    /// The output rows' residual stream, and what the last layer's mixer gave for them.
    output_residual: B::Floats,
    output_mixed: Option<B::Operand>,
    logits: B::Floats,
    mixer_scratch: MixerScratch<B>,
    scratch: Scratch<B>,
    key_weights: Vec<Vec<u64>>,
}

/// The rows that pass all of the last layer. They end in `output_residual` or in `residual`.
#[derive(Clone, Copy, PartialEq)]
enum LastLayer {
    OutputRows,
    AllRows,
}

impl<B: Backend> Decoder<B> {
    /// Packs the weights for `backend`, with buffers for any batch within `limits`.
    pub fn load(backend: &mut B, checkpoint: &Checkpoint, limits: Limits) -> crate::Result<Self> {
        let (spec, weights) = (checkpoint.spec(), &*checkpoint.weights);
        let tensors = ModelTensors::of(spec);
        let mut loader = Loader::new(backend, weights, spec, limits.rows, limits.rows)?;
        loader.spans = limits.outputs;
        let output_scale =
            |layer: &LayerTensors| layer.output_scale.as_ref().map_or(Ok(1.0), |name| Ok(weights.values(name)?[0]));
        let output_scales: Vec<f32> = tensors.layers.iter().map(output_scale).collect::<crate::Result<_>>()?;

        // The largest tensors come first, so that their mappings are gone before the rest takes its memory.
        let per_layer_embeddings = (tensors.per_layer.as_ref())
            .map(|own| PerLayerEmbeddings::load(&mut loader, own, &tensors.layers, &output_scales, limits))
            .transpose()?;
        let embedding = loader.matrix(&tensors.embedding)?;
        let head = tensors.head.as_ref().map(|name| loader.matrix(name)).transpose()?;
        let mut layers = Vec::new();
        for (index, layer) in tensors.layers.iter().enumerate() {
            // A layer's last branch applies its scale.
            let output_scale = if per_layer_embeddings.is_some() { 1.0 } else { output_scales[index] };
            layers.push(Layer::load(&mut loader, index, layer, output_scale)?);
        }
        let final_norm = loader.scaled_norm(&tensors.final_norm, spec.head.logit_divisor)?;

        let Loader { backend, mixer_scratch, scratch, .. } = loader;
        let last_width = spec.layers.last().and_then(|layer| layer.mixer.as_ref()).map(Mixer::output_width);
        Ok(Self {
            embedding,
            embedding_scale: spec.embedding_scale,
            per_layer_embeddings,
            layers,
            final_norm,
            head,
            soft_cap: spec.head.soft_cap,
            residual: backend.floats(limits.rows, spec.hidden_size)?,
            output_residual: backend.floats(limits.outputs, spec.hidden_size)?,
            output_mixed: last_width.map(|width| backend.operand(limits.outputs, width)).transpose()?,
            logits: backend.floats(limits.outputs, spec.vocab_size)?,
            mixer_scratch,
            scratch,
            key_weights: Vec::new(),
        })
    }

    /// Stores the batch's keys and values, updates its recurrent states, and computes the logits of its output rows.
    /// `pages` has a pool for each of the spec's [groups](crate::ModelSpec::kv_groups), and `states` is needed if it has
    /// [recurrent layers](crate::ModelSpec::recurrent_layers). Call it inside [`run`](rekindle_kernels::DeviceOps::run).
    pub fn forward(
        &mut self,
        backend: &mut B,
        batch: &B::Batch,
        pages: &mut [B::Pages],
        states: Option<&mut B::StatePages>,
    ) -> Result<()> {
        self.forward_tapped(backend, batch, pages, states, |_, _, _| Ok(()))
    }

    /// The same, and before each layer shows `tap` the layer's number and the residual stream of all rows.
    pub fn forward_tapped(
        &mut self,
        backend: &mut B,
        batch: &B::Batch,
        pages: &mut [B::Pages],
        states: Option<&mut B::StatePages>,
        tap: impl FnMut(&mut B, usize, &B::Floats) -> Result<()>,
    ) -> Result<()> {
        self.run_layers(backend, batch, pages, states, LastLayer::OutputRows, tap)?;
        self.compute_logits(backend)
    }

    /// The same as [`forward`](Self::forward), and returns every row's hidden state after the final norm.
    pub(crate) fn forward_to_hidden_states(
        &mut self,
        backend: &mut B,
        batch: &B::Batch,
        pages: &mut [B::Pages],
        states: Option<&mut B::StatePages>,
    ) -> Result<&mut B::Floats> {
        self.run_layers(backend, batch, pages, states, LastLayer::AllRows, |_, _, _| Ok(()))?;
        backend.gather(batch, &self.residual, &mut self.output_residual)?;
        self.compute_logits(backend)?;
        backend.rms_norm_in_place(&mut self.residual, &self.final_norm)?;
        Ok(&mut self.residual)
    }

    fn run_layers(
        &mut self,
        backend: &mut B,
        batch: &B::Batch,
        pages: &mut [B::Pages],
        states: Option<&mut B::StatePages>,
        last_layer: LastLayer,
        mut tap: impl FnMut(&mut B, usize, &B::Floats) -> Result<()>,
    ) -> Result<()> {
        let Self { residual, output_residual, output_mixed, mixer_scratch, scratch, .. } = self;
        backend.embed(batch, &self.embedding, self.embedding_scale, residual)?;
        mixer_scratch.compute_angles(backend, batch)?;
        if let Some(embeddings) = &mut self.per_layer_embeddings {
            embeddings.start(backend, residual)?;
        }

        let mut caches = Caches { pages, states, key_weights: std::mem::take(&mut self.key_weights) };
        for (index, layer) in self.layers.iter().enumerate() {
            tap(backend, index, residual)?;
            let mut mixed = layer.mix(backend, batch, residual, mixer_scratch, scratch, &mut caches)?;

            // Once the last layer has entered all rows into the caches, only the rows that need logits go on.
            let drops_rows = index + 1 == self.layers.len() && last_layer == LastLayer::OutputRows;
            if drops_rows {
                backend.gather(batch, residual, output_residual)?;
                if let Some((all_rows, output_rows)) = mixed.zip(output_mixed.as_mut()) {
                    backend.gather_operand(batch, all_rows, output_rows)?;
                    mixed = Some(output_rows);
                }
            }
            let residual = if drops_rows { &mut *output_residual } else { &mut *residual };
            layer.finish(backend, mixed, residual, scratch)?;
            if let Some(embeddings) = &mut self.per_layer_embeddings {
                embeddings.add_to(backend, batch, index, drops_rows, residual, scratch)?;
            }
        }
        self.key_weights = caches.key_weights;
        Ok(())
    }

    fn compute_logits(&mut self, backend: &mut B) -> Result<()> {
        let Self { output_residual, scratch, logits, .. } = self;
        backend.rms_norm(output_residual, &self.final_norm, &mut scratch.normed)?;
        backend.project(&scratch.normed, self.head.as_ref().unwrap_or(&self.embedding), logits)?;
        self.soft_cap.map_or(Ok(()), |cap| backend.soft_cap(logits, cap))
    }

    /// Looks up the batch's tokens as the decoder itself does.
    pub(crate) fn embed(&self, backend: &mut B, batch: &B::Batch, out: &mut B::Floats) -> Result<()> {
        backend.embed(batch, &self.embedding, self.embedding_scale, out)
    }

    pub(crate) fn head(&self) -> &B::Matrix {
        self.head.as_ref().unwrap_or(&self.embedding)
    }

    /// One row for each output of the last batch.
    pub fn logits(&self) -> &B::Floats {
        &self.logits
    }

    /// For each probe of the last batch, its weights by layer, head and slot, in the layers that store KV and have no
    /// window. Take them after any batch with probes.
    pub fn take_key_weights(&mut self) -> Vec<Vec<u64>> {
        std::mem::take(&mut self.key_weights)
    }

    /// How many experts have had rows, summed over all layers and steps so far.
    pub fn experts_read(&mut self, backend: &mut B) -> Result<u64> {
        self.scratch.ffn.experts.routed.iter_mut().map(|(_, scratch)| backend.experts_read(scratch)).sum()
    }
}
