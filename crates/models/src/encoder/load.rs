//! Moves an encoder's tensors from the files to the device.

use rekindle_kernels::{EncoderBackend, LayerNorm, Rotary, Tensor};

use super::config::Reach;
use super::tensor_names::Route;
use super::weights::{Layer, Network, Stack};
use super::{EncoderCheckpoint, EncoderFamily, QuestionType};
use crate::Result;
use crate::weights::Mapped;

/// PyTorch's default, which the heads of both families keep.
const HEAD_NORM_EPSILON: f32 = 1e-5;

/// A `module` is a tensor's name up to `weight` or `bias`.
pub(super) struct Loader<'a, B> {
    pub backend: &'a mut B,
    pub checkpoint: &'a EncoderCheckpoint,
}

impl<B: EncoderBackend> Loader<'_, B> {
    pub fn network(mut self) -> Result<Network<B>> {
        let EncoderCheckpoint { family, config, .. } = self.checkpoint;
        let routes = QuestionType::ALL.map(|kind| Route::new(family, kind));
        let distinct = if *family == EncoderFamily::Decision { &routes[..] } else { &routes[..1] };
        let embeddings = routes[0].embeddings;
        let rotaries = config.rotaries.iter().map(|rotary| Rotary::plain(self.backend, &rotary.frequencies));
        Ok(Network {
            rotaries: rotaries.collect::<Result<_, _>>()?,
            embedding: self.linear(&format!("{embeddings}.tok_embeddings."))?,
            embedding_norm: self.plain_norm(&format!("{embeddings}.norm."))?,
            stacks: distinct.iter().map(|route| self.stack(route)).collect::<Result<_>>()?,
            final_norms: routes.iter().map(|route| self.final_norm(route)).collect::<Result<_>>()?,
        })
    }

    fn stack(&mut self, route: &Route) -> Result<Stack<B>> {
        let (config, scorer) = (&self.checkpoint.config, &route.scorer);
        Ok(Stack {
            layers: (0..config.layers.len()).map(|index| self.layer(route, index)).collect::<Result<_>>()?,
            head_layers: (0..config.head_layers).map(|index| self.head_layer(route, index)).collect::<Result<_>>()?,
            scorer_norm: self.head_norm(&format!("{scorer}.0."))?,
            scorer: [self.linear(&format!("{scorer}.1."))?, self.linear(&format!("{scorer}.3."))?],
        })
    }

    fn layer(&mut self, route: &Route, index: usize) -> Result<Layer<B, B::GatedMatrix>> {
        let (config, module) = (&self.checkpoint.config, |name| format!("{}.{index}.{name}.", route.layers));
        let (qkv, gate_up) = (self.weight(&module("attn.Wqkv"))?, self.weight(&module("mlp.Wi"))?);
        let ([queries, keys_and_values], [gate, up]) =
            (split(qkv.tensor(), config.hidden_size), split(gate_up.tensor(), config.mlp_size));
        // YaRN scales queries and keys alike, which comes to scaling the queries' weights twice.
        let reach = config.layers[index];
        let gain = config.rotaries[reach as usize].gain.powi(2);
        let queries: Vec<f32> = queries.values().map(|weight| weight * gain).collect();
        Ok(Layer {
            reach,
            attention_norm: (index > 0).then(|| self.plain_norm(&module("attn_norm"))).transpose()?,
            qkv: self.backend.matrix(&[Tensor::from_f32(&queries, config.hidden_size), keys_and_values], None)?,
            output: self.linear(&module("attn.Wo"))?,
            mlp_norm: self.plain_norm(&module("mlp_norm"))?,
            up: self.backend.gated_matrix(gate, up)?,
            down: self.linear(&module("mlp.Wo"))?,
        })
    }

    fn head_layer(&mut self, route: &Route, index: usize) -> Result<Layer<B, B::Matrix>> {
        let module = |name| format!("{}.{index}.{name}", route.head_layers);
        Ok(Layer {
            reach: Reach::Head,
            attention_norm: Some(self.head_norm(&module("norm1."))?),
            qkv: self.linear(&module("self_attn.in_proj_"))?,
            output: self.linear(&module("self_attn.out_proj."))?,
            mlp_norm: self.head_norm(&module("norm2."))?,
            up: self.linear(&module("linear1."))?,
            down: self.linear(&module("linear2."))?,
        })
    }

    fn linear(&mut self, module: &str) -> Result<B::Matrix> {
        let bias = format!("{module}bias");
        let bias = self.checkpoint.weights.contains(&bias).then(|| self.values(&bias)).transpose()?;
        Ok(self.backend.matrix(&[self.weight(module)?.tensor()], bias.as_deref())?)
    }

    fn plain_norm(&mut self, module: &str) -> Result<LayerNorm<B>> {
        let config = &self.checkpoint.config;
        self.norm(module, &vec![0.0; config.hidden_size], config.norm_epsilon)
    }

    fn final_norm(&mut self, route: &Route) -> Result<LayerNorm<B>> {
        let (config, types) = (&self.checkpoint.config, self.values(&format!("{}.weight", route.type_embedding))?);
        let bias = &types[route.type_row * config.hidden_size..][..config.hidden_size];
        self.norm(&format!("{}.", route.final_norm), bias, config.norm_epsilon)
    }

    fn head_norm(&mut self, module: &str) -> Result<LayerNorm<B>> {
        self.norm(module, &self.values(&format!("{module}bias"))?, HEAD_NORM_EPSILON)
    }

    fn norm(&mut self, module: &str, bias: &[f32], epsilon: f32) -> Result<LayerNorm<B>> {
        let gain = self.values(&format!("{module}weight"))?;
        Ok(LayerNorm { gain: self.backend.vector(&gain)?, bias: self.backend.vector(bias)?, epsilon })
    }

    fn weight(&self, module: &str) -> Result<Mapped> {
        self.checkpoint.weights.map(&format!("{module}weight"))
    }

    fn values(&self, tensor: &str) -> Result<Vec<f32>> {
        self.checkpoint.weights.values(tensor)
    }
}

/// The first `rows` rows, and the others.
fn split(tensor: Tensor, rows: usize) -> [Tensor; 2] {
    [tensor.slice(0..rows), tensor.slice(rows..tensor.rows)]
}
