//! The layer that decoders and drafters are made of.

use rekindle_kernels::{Backend, Branch, Norm, Result};

use super::attention::Attention;
use super::ffn::FeedForward;
use super::loader::Loader;
use super::scratch::Scratch;
use crate::spec::Mixer;
use crate::tensors::LayerTensors;

pub(crate) struct Layer<B: Backend> {
    pub mixer_norm: Norm<B>,
    pub attention: Attention<B>,
    ffn: FeedForward<B>,
    /// How each of the two joins the residual stream, or `None` if its last product adds it as it is.
    mixer_branch: Option<Branch<B>>,
    ffn_branch: Option<Branch<B>>,
}

impl<B: Backend> Layer<B> {
    /// The layer at `index`. Its feed-forward branch leaves the residual stream multiplied by `output_scale`.
    pub fn load(
        loader: &mut Loader<B>,
        index: usize,
        tensors: &LayerTensors,
        output_scale: f32,
    ) -> crate::Result<Self> {
        let spec = &loader.spec.layers[index];
        let Mixer::Attention(attention) = &spec.mixer;
        let attention = Attention::load(loader, index, attention, &tensors.attention)?;
        let ffn = FeedForward::load(loader, spec, tensors)?;

        let mut branch = |norm: &Option<String>, scale: f32, can_accumulate: bool| -> crate::Result<_> {
            if can_accumulate && norm.is_none() && spec.branch_scale == 1.0 && scale == 1.0 {
                return Ok(None);
            }
            loader.reserve_branch()?;
            Ok(Some(Branch { norm: loader.optional_norm(norm)?, weight: spec.branch_scale, scale }))
        };
        Ok(Self {
            mixer_branch: branch(&tensors.post_norms[0], 1.0, true)?,
            ffn_branch: branch(&tensors.post_norms[1], output_scale, ffn.can_accumulate())?,
            mixer_norm: loader.norm(&tensors.mixer_norm)?,
            attention,
            ffn,
        })
    }

    /// Adds what attention found, and then the feed-forward network's part, to the residual stream.
    pub fn finish(
        &self,
        backend: &mut B,
        attended: &B::Operand,
        residual: &mut B::Floats,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        let Scratch { normed, branch: output, ffn: ffn_scratch } = scratch;
        match self.mixer_branch.as_ref().zip(output.as_mut()) {
            None => backend.project_add(attended, &self.attention.output, residual)?,
            Some((branch, output)) => {
                backend.project(attended, &self.attention.output, output)?;
                backend.add_branch(output, branch, residual)?;
            }
        }
        match self.ffn_branch.as_ref().zip(output.as_mut()) {
            None => self.ffn.add_to(backend, residual, normed, ffn_scratch),
            Some((branch, output)) => {
                self.ffn.apply(backend, residual, normed, ffn_scratch, output)?;
                backend.add_branch(output, branch, residual)
            }
        }
    }
}
