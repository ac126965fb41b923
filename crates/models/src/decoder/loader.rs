//! Moves tensors from the files to the device, and makes the buffers that the layers ask for.

use rekindle_kernels::{Backend, Norm};

use super::scratch::{FfnScratch, MixerScratch, Scratch};
use crate::Result;
use crate::spec::ModelSpec;
use crate::tensors::Linear;
use crate::weights::{Mapped, Weights};

/// A linear layer in host memory.
pub(crate) struct MappedLinear {
    weight: Mapped,
    /// Empty if it has none.
    bias: Vec<f32>,
}

impl MappedLinear {
    /// Splits outputs that take turns, in runs of `run`, into two layers.
    pub fn deinterleaved(&self, run: usize) -> Result<[Self; 2]> {
        let [first, second] = self.weight.deinterleaved(run)?;
        let bias = |turn| self.bias.chunks(run).skip(turn).step_by(2).flatten().copied().collect();
        Ok([Self { weight: first, bias: bias(0) }, Self { weight: second, bias: bias(1) }])
    }
}

pub(crate) struct Loader<'a, B: Backend> {
    pub backend: &'a mut B,
    pub weights: &'a Weights,
    pub spec: &'a ModelSpec,
    /// The most rows whose keys and values a step stores, and the most that pass through whole layers.
    pub attention_rows: usize,
    pub ffn_rows: usize,
    /// The most sequences in a step.
    pub spans: usize,
    pub mixer_scratch: MixerScratch<B>,
    pub scratch: Scratch<B>,
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(
        backend: &'a mut B,
        weights: &'a Weights,
        spec: &'a ModelSpec,
        attention_rows: usize,
        ffn_rows: usize,
    ) -> Result<Self> {
        let normed = backend.operand(attention_rows, spec.hidden_size)?;
        let scratch = Scratch { normed, branch: None, ffn: FfnScratch::new() };
        Ok(Self {
            backend,
            weights,
            spec,
            attention_rows,
            ffn_rows,
            spans: ffn_rows,
            mixer_scratch: MixerScratch::new(),
            scratch,
        })
    }

    /// A matrix without a bias.
    pub fn matrix(&mut self, name: &str) -> Result<B::Matrix> {
        Ok(self.backend.matrix(&[self.weights.map(name)?.tensor()], None)?)
    }

    pub fn linear(&mut self, linear: &Linear) -> Result<B::Matrix> {
        self.stacked(std::slice::from_ref(linear))
    }

    /// Stacks linear layers of the same input into one.
    pub fn stacked(&mut self, linears: &[Linear]) -> Result<B::Matrix> {
        let parts = linears.iter().map(|linear| self.map(linear)).collect::<Result<Vec<_>>>()?;
        self.stack(&parts)
    }

    pub fn map(&self, linear: &Linear) -> Result<MappedLinear> {
        let bias = linear.bias.as_ref().map(|name| self.weights.values(name)).transpose()?;
        Ok(MappedLinear { weight: self.weights.map(&linear.weight)?, bias: bias.unwrap_or_default() })
    }

    /// Either all `parts` have a bias, or none has.
    pub fn stack(&mut self, parts: &[MappedLinear]) -> Result<B::Matrix> {
        let bias = Vec::from_iter(parts.iter().flat_map(|part| part.bias.iter().copied()));
        let weights = Vec::from_iter(parts.iter().map(|part| part.weight.tensor()));
        Ok(self.backend.matrix(&weights, (!bias.is_empty()).then_some(&bias))?)
    }

    pub fn norm(&mut self, name: &str) -> Result<Norm<B>> {
        self.scaled_norm(name, 1.0)
    }

    pub fn optional_norm(&mut self, name: &Option<String>) -> Result<Option<Norm<B>>> {
        name.as_ref().map(|name| self.norm(name)).transpose()
    }

    /// A norm whose output is divided by `divisor`.
    pub fn scaled_norm(&mut self, name: &str, divisor: f32) -> Result<Norm<B>> {
        let offset = self.spec.norm_offset;
        // Adding zero would turn a weight of −0 into 0.
        let gain = |weight: f32| (if offset == 0.0 { weight } else { weight + offset }) / divisor;
        self.norm_with_gain(&Vec::from_iter(self.weights.values(name)?.into_iter().map(gain)))
    }

    pub fn norm_with_gain(&mut self, gain: &[f32]) -> Result<Norm<B>> {
        Ok(Norm { gain: self.backend.vector(gain)?, epsilon: self.spec.norm_epsilon })
    }

    /// Makes [`Scratch::branch`], unless it exists.
    pub fn reserve_branch(&mut self) -> Result<()> {
        if self.scratch.branch.is_none() {
            self.scratch.branch = Some(self.hidden_rows()?);
        }
        Ok(())
    }

    /// Rows of the residual stream's width, for those that pass through whole layers.
    pub fn hidden_rows(&mut self) -> Result<B::Floats> {
        Ok(self.backend.floats(self.ffn_rows, self.spec.hidden_size)?)
    }
}
