//! The feed-forward network of one layer: an MLP, experts, or both.

use rekindle_kernels::{Backend, Branch, Norm, Result};

use super::experts::{Experts, can_join_experts};
use super::loader::Loader;
use super::mlp::Mlp;
use super::scratch::FfnScratch;
use crate::spec::LayerSpec;
use crate::tensors::FfnTensors;

pub(super) struct FeedForward<B: Backend> {
    norm: Norm<B>,
    mlp: Option<Mlp<B>>,
    experts: Option<Experts<B>>,
    separate_norms: Option<SeparateNorms<B>>,
}

struct SeparateNorms<B: Backend> {
    router_input: Norm<B>,
    experts_input: Norm<B>,
    mlp_output: Norm<B>,
    experts_output: Branch<B>,
}

impl<B: Backend> FeedForward<B> {
    pub fn load(loader: &mut Loader<B>, spec: &LayerSpec, tensors: &FfnTensors) -> crate::Result<Self> {
        let (mlp, experts) = (tensors.mlp.as_ref(), tensors.experts.as_ref());
        let shared_gate = experts.and_then(|experts| experts.shared_gate.as_ref());
        let separate_norms = experts.and_then(|experts| experts.separate_norms.as_ref());
        // As one of the experts, a shared MLP saves a decode step four launches in each layer.
        let can_join = match (mlp, spec.experts().zip(experts)) {
            (Some(mlp), Some((spec, experts))) => can_join_experts(loader.weights, spec, experts, mlp)?,
            _ => false,
        };
        let (mlp, joining) = if can_join { (None, mlp) } else { (mlp, None) };
        Ok(Self {
            norm: loader.norm(&tensors.norm)?,
            mlp: mlp.map(|tensors| Mlp::load(loader, tensors, spec.gating, shared_gate)).transpose()?,
            experts: (spec.experts().zip(experts))
                .map(|(experts, tensors)| Experts::load(loader, experts, tensors, joining, spec.gating))
                .transpose()?,
            separate_norms: separate_norms.map(|names| SeparateNorms::load(loader, names)).transpose()?,
        })
    }

    /// Adds its output to the residual stream.
    pub fn add_to(
        &self,
        backend: &mut B,
        residual: &mut B::Floats,
        normed: &mut B::Operand,
        scratch: &mut FfnScratch<B>,
    ) -> Result<()> {
        backend.rms_norm(residual, &self.norm, normed)?;
        self.apply_to_normed(backend, normed, scratch, true, residual)
    }

    /// Writes its output to `out`.
    pub fn apply(
        &self,
        backend: &mut B,
        residual: &B::Floats,
        normed: &mut B::Operand,
        scratch: &mut FfnScratch<B>,
        out: &mut B::Floats,
    ) -> Result<()> {
        backend.rms_norm(residual, &self.norm, normed)?;
        let (Some(mlp), Some(experts), Some(norms)) = (&self.mlp, &self.experts, &self.separate_norms) else {
            return self.apply_to_normed(backend, normed, scratch, false, out);
        };
        mlp.apply(backend, normed, scratch, false, out)?;
        backend.rms_norm_in_place(out, &norms.mlp_output)?;

        backend.rms_norm(residual, &norms.router_input, normed)?;
        experts.route(backend, normed, &mut scratch.experts)?;
        backend.rms_norm(residual, &norms.experts_input, normed)?;
        let experts_output = scratch.experts_output.as_mut().expect("the loader made it");
        experts.apply(backend, normed, &mut scratch.experts, false, experts_output)?;
        backend.add_branch(experts_output, &norms.experts_output, out)
    }

    /// Whether it can [add](Self::add_to) its parts to the residual stream one by one.
    pub fn can_accumulate(&self) -> bool {
        self.separate_norms.is_none()
    }

    fn apply_to_normed(
        &self,
        backend: &mut B,
        normed: &B::Operand,
        scratch: &mut FfnScratch<B>,
        accumulate: bool,
        out: &mut B::Floats,
    ) -> Result<()> {
        if let Some(mlp) = &self.mlp {
            mlp.apply(backend, normed, scratch, accumulate, out)?;
        }
        let Some(experts) = &self.experts else { return Ok(()) };
        experts.route(backend, normed, &mut scratch.experts)?;
        experts.apply(backend, normed, &mut scratch.experts, accumulate || self.mlp.is_some(), out)
    }
}

impl<B: Backend> SeparateNorms<B> {
    fn load(loader: &mut Loader<B>, [router, input, mlp_output, output]: &[String; 4]) -> crate::Result<Self> {
        if loader.scratch.ffn.experts_output.is_none() {
            loader.scratch.ffn.experts_output = Some(loader.hidden_rows()?);
        }
        Ok(Self {
            router_input: loader.scaled_norm(router, (loader.spec.hidden_size as f32).sqrt())?,
            experts_input: loader.norm(input)?,
            mlp_output: loader.norm(mlp_output)?,
            experts_output: Branch { norm: Some(loader.norm(output)?), weight: 1.0, scale: 1.0 },
        })
    }
}
