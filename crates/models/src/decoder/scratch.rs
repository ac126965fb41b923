//! The buffers that a step passes through. Layers of the same sizes share theirs.

use rekindle_kernels::state::RecurrentShape;
use rekindle_kernels::{Backend, ExpertShape, Result, Rotary};

/// One buffer for each size that some layer has asked for.
pub(crate) struct BySize<K, T>(Vec<(K, T)>);

impl<K, T> Default for BySize<K, T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: PartialEq, T> BySize<K, T> {
    /// The index of the buffer of this size, which is made if there is none.
    pub fn reserve(&mut self, size: K, make: impl FnOnce() -> Result<T>) -> Result<usize> {
        if let Some(index) = self.0.iter().position(|(other, _)| *other == size) {
            return Ok(index);
        }
        self.0.push((size, make()?));
        Ok(self.0.len() - 1)
    }

    pub fn get(&mut self, index: usize) -> &mut T {
        &mut self.0[index].1
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().map(|(_, buffer)| buffer)
    }
}

/// Two lists of floats that define a rotary embedding: its frequencies and its magnitudes.
pub(crate) type RotaryKey = [Vec<f32>; 2];

pub(crate) struct MixerScratch<B: Backend> {
    /// Each rotary embedding, and its angles for the rows of the batch.
    pub angles: BySize<RotaryKey, (Rotary<B>, B::Floats)>,
    /// The outputs of a mixer's main input projection: attention's queries, keys and values, or a recurrent layer's rows.
    pub inputs: BySize<usize, B::Floats>,
    /// Those of a second projection: attention's output gate, or a recurrent layer's per-head columns.
    pub side_inputs: BySize<usize, B::Floats>,
    /// The back end's own buffers.
    pub recurrent: BySize<RecurrentShape, B::RecurrentScratch>,
    /// What mixers pass to their output projections.
    pub mixed: BySize<usize, B::Operand>,
}

impl<B: Backend> MixerScratch<B> {
    pub fn new() -> Self {
        let (angles, inputs, side_inputs, recurrent, mixed) = Default::default();
        Self { angles, inputs, side_inputs, recurrent, mixed }
    }

    pub fn compute_angles(&mut self, backend: &mut B, batch: &B::Batch) -> Result<()> {
        self.angles.iter_mut().try_for_each(|(rotary, angles)| backend.angles(batch, rotary, angles))
    }
}

pub(crate) struct FfnScratch<B: Backend> {
    /// What gated MLPs pass to their down projections.
    pub gated: BySize<usize, B::Operand>,
    /// Gates and ups, where they are not combined as they are made.
    pub gates: BySize<usize, B::Floats>,
    pub ups: BySize<usize, B::Floats>,
    pub experts: ExpertBuffers<B>,
    /// The experts' output, where it is normed before it meets the shared MLP's.
    pub experts_output: Option<B::Floats>,
    /// The logit of the shared MLP's gate.
    pub shared_gate: BySize<usize, B::Floats>,
}

pub(crate) struct ExpertBuffers<B: Backend> {
    /// The router's logits, and the back end's own buffers.
    pub routed: BySize<ExpertShape, (B::Floats, B::ExpertScratch)>,
    /// The inputs and then the outputs of experts that are narrower than the residual stream, in both forms.
    pub latent: BySize<usize, (B::Floats, B::Operand)>,
}

impl<B: Backend> FfnScratch<B> {
    pub fn new() -> Self {
        let (gated, ups, gates, routed, shared_gate, latent) = Default::default();
        Self { gated, gates, ups, experts: ExpertBuffers { routed, latent }, experts_output: None, shared_gate }
    }
}

pub(crate) struct Scratch<B: Backend> {
    /// The input of a branch.
    pub normed: B::Operand,
    /// The output of a branch, where it is normed or scaled before it joins the residual stream.
    pub branch: Option<B::Floats>,
    pub ffn: FfnScratch<B>,
}
