//! The feed-forward network of one layer: a gated MLP, experts, or both.

use rekindle_kernels::{
    Backend, Branch, Expert, ExpertBiases, ExpertLayer, ExpertShape, Gating, Norm, Result, Scoring,
};

use super::loader::Loader;
use super::scratch::FfnScratch;
use crate::spec::{ExpertsSpec, LayerSpec};
use crate::tensors::{ExpertTensors, LayerTensors, MlpTensors};

pub(super) struct FeedForward<B: Backend> {
    norm: Norm<B>,
    mlp: Option<Mlp<B>>,
    experts: Option<Experts<B>>,
}

struct Mlp<B: Backend> {
    gate_and_up: GateAndUp<B>,
    gating: Gating,
    down: B::Matrix,
    gated_buffer: usize,
}

enum GateAndUp<B: Backend> {
    Fused(B::GatedMatrix),
    /// Files that choose a type for each tensor may give the two different ones.
    Apart {
        matrices: [B::Matrix; 2],
        buffer: usize,
    },
}

struct Experts<B: Backend> {
    router: B::Matrix,
    weights: B::Experts,
    separate_norms: Option<SeparateNorms<B>>,
    buffer: usize,
}

struct SeparateNorms<B: Backend> {
    router_input: Norm<B>,
    experts_input: Norm<B>,
    mlp_output: Norm<B>,
    experts_output: Branch<B>,
}

impl<B: Backend> FeedForward<B> {
    pub fn load(loader: &mut Loader<B>, spec: &LayerSpec, tensors: &LayerTensors) -> crate::Result<Self> {
        let (mlp, experts) = (tensors.mlp.as_ref(), spec.ffn.experts().zip(tensors.experts.as_ref()));
        Ok(Self {
            norm: loader.norm(&tensors.ffn_norm)?,
            mlp: mlp.map(|tensors| Mlp::load(loader, tensors, spec.gating)).transpose()?,
            experts: experts
                .map(|(experts, tensors)| Experts::load(loader, experts, tensors, spec.gating))
                .transpose()?,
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
        let (Some(mlp), Some(experts @ Experts { separate_norms: Some(norms), .. })) = (&self.mlp, &self.experts)
        else {
            return self.apply_to_normed(backend, normed, scratch, false, out);
        };
        mlp.apply(backend, normed, scratch, false, out)?;
        backend.rms_norm_in_place(out, &norms.mlp_output)?;

        let (logits, expert_scratch) = scratch.experts.get(experts.buffer);
        let experts_output = scratch.experts_output.as_mut().expect("the loader made it");
        backend.rms_norm(residual, &norms.router_input, normed)?;
        backend.project(normed, &experts.router, logits)?;
        backend.rms_norm(residual, &norms.experts_input, normed)?;
        backend.apply_experts(normed, logits, &experts.weights, expert_scratch, false, experts_output)?;
        backend.add_branch(experts_output, &norms.experts_output, out)
    }

    /// Whether it can [add](Self::add_to) its parts to the residual stream one by one.
    pub fn can_accumulate(&self) -> bool {
        self.experts.as_ref().is_none_or(|experts| experts.separate_norms.is_none())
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
        let (logits, expert_scratch) = scratch.experts.get(experts.buffer);
        backend.project(normed, &experts.router, logits)?;
        backend.apply_experts(normed, logits, &experts.weights, expert_scratch, accumulate || self.mlp.is_some(), out)
    }
}

impl<B: Backend> Mlp<B> {
    fn load(loader: &mut Loader<B>, tensors: &MlpTensors, gating: Gating) -> crate::Result<Self> {
        let Loader { backend, weights, ffn_rows: rows, scratch, .. } = loader;
        let (gate, up) = (weights.map(&tensors.gate.weight)?, weights.map(&tensors.up.weight)?);
        let (gate, up, size) = (gate.tensor(), up.tensor(), gate.tensor().rows);
        let gate_and_up = if gate.encoding.quant() == up.encoding.quant() {
            GateAndUp::Fused(backend.gated_matrix(gate, up)?)
        } else {
            let buffers = || Ok([backend.floats(*rows, size)?, backend.floats(*rows, size)?]);
            let buffer = scratch.ffn.gates_and_ups.reserve(size, buffers)?;
            GateAndUp::Apart { matrices: [backend.matrix(&[gate], None)?, backend.matrix(&[up], None)?], buffer }
        };
        let gated_buffer = scratch.ffn.gated.reserve(size, || backend.operand(*rows, size))?;
        Ok(Self { gate_and_up, gating, down: loader.linear(&tensors.down)?, gated_buffer })
    }

    fn apply(
        &self,
        backend: &mut B,
        x: &B::Operand,
        scratch: &mut FfnScratch<B>,
        accumulate: bool,
        out: &mut B::Floats,
    ) -> Result<()> {
        let gated = scratch.gated.get(self.gated_buffer);
        match &self.gate_and_up {
            GateAndUp::Fused(matrix) => backend.project_gated(x, matrix, self.gating, gated)?,
            GateAndUp::Apart { matrices: [gate, up], buffer } => {
                let [gates, ups] = scratch.gates_and_ups.get(*buffer);
                backend.project(x, gate, gates)?;
                backend.project(x, up, ups)?;
                backend.gate(gates, ups, self.gating, gated)?;
            }
        }
        if accumulate { backend.project_add(gated, &self.down, out) } else { backend.project(gated, &self.down, out) }
    }
}

impl<B: Backend> Experts<B> {
    fn load(
        loader: &mut Loader<B>,
        spec: &ExpertsSpec,
        tensors: &ExpertTensors,
        gating: Gating,
    ) -> crate::Result<Self> {
        let ExpertsSpec { count, top_k, intermediate_size, renormalize, .. } = *spec;
        let (files, hidden_size) = (loader.weights, loader.spec.hidden_size);
        let shape = ExpertShape { count, top_k, hidden_size, intermediate_size };

        let (mut matrices, mut biases) = (Vec::new(), Vec::new());
        for linear in tensors.experts.iter().flat_map(|expert| [&expert.gate, &expert.up, &expert.down]) {
            matrices.push(files.map(&linear.weight)?);
            biases.extend(linear.bias.as_ref().map(|name| files.values(name)).transpose()?);
        }
        let experts = matrices.as_chunks().0.iter().enumerate().map(|(index, [gate, up, down])| {
            let biases = biases.as_chunks().0.get(index).map(|[gate, up, down]| ExpertBiases { gate, up, down });
            Expert { gate: Some(gate.tensor()), up: up.tensor(), down: down.tensor(), biases }
        });
        let experts = Vec::from_iter(experts);
        let scales = tensors.scales.as_ref().map(|name| files.values(name)).transpose()?;
        let layer = ExpertLayer {
            shape,
            experts: &experts,
            gating,
            scoring: Scoring::Softmax,
            renormalize,
            scales: scales.as_deref(),
            last_is_shared: false,
        };

        let Loader { backend, ffn_rows: rows, scratch, .. } = loader;
        let buffers = || Ok((backend.floats(*rows, count)?, backend.expert_scratch(*rows, shape)?));
        Ok(Self {
            buffer: scratch.ffn.experts.reserve(shape, buffers)?,
            weights: loader.backend.experts(layer)?,
            router: loader.linear(&tensors.router)?,
            separate_norms: tensors
                .separate_norms
                .as_ref()
                .map(|names| SeparateNorms::load(loader, names))
                .transpose()?,
        })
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
