//! A layer's router and its experts.

use rekindle_kernels::{Backend, Expert, ExpertBiases, ExpertLayer, ExpertShape, Gating, Norm, Result, Scoring};

use super::loader::Loader;
use super::scratch::ExpertBuffers;
use crate::spec::{ExpertsSpec, RouterScoring};
use crate::tensors::{ExpertTensors, Linear, MlpTensors};
use crate::weights::{Mapped, Weights};

pub(super) struct Experts<B: Backend> {
    router: B::Matrix,
    weights: B::Experts,
    latent: Option<Latent<B>>,
    buffer: usize,
}

/// The projections around experts that are narrower than the residual stream.
struct Latent<B: Backend> {
    down: B::Matrix,
    up: B::Matrix,
    identity: Norm<B>,
    buffer: usize,
}

/// One expert in host memory.
struct MappedExpert {
    gate: Option<Mapped>,
    up: Mapped,
    down: Mapped,
    /// Those of all three matrices, or none.
    biases: Vec<Vec<f32>>,
}

/// Whether the `shared` MLP can run as the last of the experts: it has a gate of its own, and their shape and types.
pub(super) fn can_join_experts(
    files: &Weights,
    spec: &ExpertsSpec,
    tensors: &ExpertTensors,
    shared: &MlpTensors,
) -> crate::Result<bool> {
    let Some(shared_gate) = &tensors.shared_gate else { return Ok(false) };
    // Scales, biases, projections and norms belong to the routed experts alone.
    let is_plain = spec.scoring == RouterScoring::Softmax
        && spec.routed_scale == 1.0
        && spec.latent_size.is_none()
        && !(spec.biases || spec.expert_scales || spec.separate_norms);
    let fits = spec.shared_size == Some(spec.intermediate_size)
        && spec.count < ExpertShape::MAX_COUNT
        && spec.top_k < ExpertShape::MAX_TOP_K;
    let types = |router: &Linear, MlpTensors { gate, up, down }: &MlpTensors| -> crate::Result<Vec<_>> {
        let matrices = gate.iter().chain([up, down, router]);
        matrices.map(|linear| Ok(files.loaded_encoding(&linear.weight)?.quant())).collect()
    };
    Ok(is_plain && fits && types(shared_gate, shared)? == types(&tensors.router, &tensors.experts[0])?)
}

impl<B: Backend> Experts<B> {
    /// `shared` is an MLP that [can join](can_join_experts) them.
    pub fn load(
        loader: &mut Loader<B>,
        spec: &ExpertsSpec,
        tensors: &ExpertTensors,
        shared: Option<&MlpTensors>,
        gating: Gating,
    ) -> crate::Result<Self> {
        let ExpertsSpec { count, top_k, intermediate_size, renormalize, routed_scale, .. } = *spec;
        let (files, hidden_size) = (loader.weights, spec.latent_size.unwrap_or(loader.spec.hidden_size));
        let last_is_shared = shared.is_some();
        let [count, top_k] = [count, top_k].map(|routed| routed + usize::from(last_is_shared));
        let routers = [&tensors.router].into_iter().chain(shared.and(tensors.shared_gate.as_ref()));
        let routers = routers.map(|linear| loader.map(linear)).collect::<crate::Result<Vec<_>>>()?;
        let shape = ExpertShape { count, top_k, hidden_size, intermediate_size };

        let mapped = tensors.experts.iter().chain(shared).map(|expert| MappedExpert::new(files, expert));
        let mapped = mapped.collect::<crate::Result<Vec<_>>>()?;
        let experts = Vec::from_iter(mapped.iter().map(MappedExpert::expert));
        let values = |name: &Option<String>| name.as_ref().map(|name| files.values(name)).transpose();
        let mut scales = values(&tensors.scales)?;
        if routed_scale != 1.0 {
            scales.get_or_insert_with(|| vec![1.0; count]).iter_mut().for_each(|scale| *scale *= routed_scale);
        }
        let choice_bias = values(&tensors.choice_bias)?;
        let scoring = match spec.scoring {
            RouterScoring::Softmax => Scoring::Softmax,
            RouterScoring::Sigmoid { epsilon, .. } => Scoring::Sigmoid { choice_bias: choice_bias.as_deref(), epsilon },
        };
        let scales = scales.as_deref();
        let layer = ExpertLayer { shape, experts: &experts, gating, scoring, renormalize, scales, last_is_shared };

        let Loader { backend, ffn_rows: rows, scratch, .. } = loader;
        let buffers = || Ok((backend.floats(*rows, count)?, backend.expert_scratch(*rows, shape)?));
        Ok(Self {
            buffer: scratch.ffn.experts.routed.reserve(shape, buffers)?,
            weights: loader.backend.experts(layer)?,
            router: loader.stack(&routers)?,
            latent: tensors.latent.as_ref().map(|tensors| Latent::load(loader, tensors, hidden_size)).transpose()?,
        })
    }

    /// Computes the router's logits for `x`, which the next [`apply`](Self::apply) goes by.
    pub fn route(&self, backend: &mut B, x: &B::Operand, scratch: &mut ExpertBuffers<B>) -> Result<()> {
        backend.project(x, &self.router, &mut scratch.routed.get(self.buffer).0)
    }

    /// Writes the chosen experts' weighted output for `x` to `out`, or adds it if `accumulate` is set.
    pub fn apply(
        &self,
        backend: &mut B,
        x: &B::Operand,
        scratch: &mut ExpertBuffers<B>,
        accumulate: bool,
        out: &mut B::Floats,
    ) -> Result<()> {
        let (logits, expert_scratch) = scratch.routed.get(self.buffer);
        let Some(Latent { down, up, identity, buffer }) = &self.latent else {
            return backend.apply_experts(x, logits, &self.weights, expert_scratch, accumulate, out);
        };
        let (floats, operand) = scratch.latent.get(*buffer);
        backend.project(x, down, floats)?;
        backend.rms_norm(floats, identity, operand)?;
        backend.apply_experts(operand, logits, &self.weights, expert_scratch, false, floats)?;
        backend.rms_norm(floats, identity, operand)?;
        if accumulate { backend.project_add(operand, up, out) } else { backend.project(operand, up, out) }
    }
}

impl<B: Backend> Latent<B> {
    fn load(loader: &mut Loader<B>, [down, up]: &[Linear; 2], width: usize) -> crate::Result<Self> {
        let (down, up) = (loader.linear(down)?, loader.linear(up)?);
        let Loader { backend, ffn_rows: rows, scratch, .. } = loader;
        let buffers = || Ok((backend.floats(*rows, width)?, backend.operand(*rows, width)?));
        let buffer = scratch.ffn.experts.latent.reserve(width, buffers)?;
        Ok(Self { down, up, identity: Norm::identity(*backend, width)?, buffer })
    }
}

impl MappedExpert {
    fn new(files: &Weights, MlpTensors { gate, up, down }: &MlpTensors) -> crate::Result<Self> {
        let biases = gate.iter().chain([up, down]).filter_map(|linear| linear.bias.as_ref());
        Ok(Self {
            gate: gate.as_ref().map(|gate| files.map(&gate.weight)).transpose()?,
            up: files.map(&up.weight)?,
            down: files.map(&down.weight)?,
            biases: biases.map(|name| files.values(name)).collect::<crate::Result<_>>()?,
        })
    }

    fn expert(&self) -> Expert<'_> {
        let biases = self.biases.first_chunk().map(|[gate, up, down]| ExpertBiases { gate, up, down });
        Expert { gate: self.gate.as_ref().map(Mapped::tensor), up: self.up.tensor(), down: self.down.tensor(), biases }
    }
}
