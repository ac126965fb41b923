//! Moves tensors from the files to the device, and makes the buffers that the layers ask for.

use rekindle_kernels::{Backend, Norm};

use super::scratch::{AttentionScratch, FfnScratch, Scratch};
use crate::Result;
use crate::spec::ModelSpec;
use crate::tensors::Linear;
use crate::weights::{Mapped, Weights};

pub(crate) struct Loader<'a, B: Backend> {
    pub backend: &'a mut B,
    pub weights: &'a Weights,
    pub spec: &'a ModelSpec,
    /// The most rows whose keys and values a step stores, and the most that pass through whole layers.
    pub attention_rows: usize,
    pub ffn_rows: usize,
    pub attention_scratch: AttentionScratch<B>,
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
            attention_scratch: AttentionScratch::new(),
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
        let parts: Vec<Mapped> =
            linears.iter().map(|linear| self.weights.map(&linear.weight)).collect::<Result<_>>()?;
        let mut bias = Vec::new();
        for name in linears.iter().filter_map(|linear| linear.bias.as_ref()) {
            bias.extend(self.weights.values(name)?);
        }
        let parts = Vec::from_iter(parts.iter().map(Mapped::tensor));
        Ok(self.backend.matrix(&parts, (!bias.is_empty()).then_some(&bias))?)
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
