//! Each tensor of a decoder, with its usual names and its shape. This and `recurrent` are the only list of them.

use super::list::{Linear, Name, TensorList};
use super::recurrent::RecurrentTensors;
use crate::spec::{AttentionSpec, ExpertsSpec, LayerSpec, Mixer, ModelSpec, RouterScoring};
use crate::weights::Role;

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// The loader's names for a model's tensors.
pub(crate) struct ModelTensors {
    pub embedding: String,
    pub final_norm: String,
    /// `None` if the embedding serves as the head.
    pub head: Option<String>,
    pub per_layer: Option<PerLayerTensors>,
    pub layers: Vec<LayerTensors>,
    pub list: TensorList,
}

/// What makes the per-layer embeddings of all layers. The matrices hold one layer's part after another.
pub(crate) struct PerLayerTensors {
    pub table: String,
    pub projection: String,
    pub norm: String,
}

pub(crate) struct LayerTensors {
    /// The mixer's input norm, and the mixer.
    pub mixer: Option<(String, MixerTensors)>,
    pub ffn: Option<FfnTensors>,
    /// After the mixer, and after the feed-forward network.
    pub post_norms: [Option<String>; 2],
    /// The gate, the projection and the norm of the branch that takes in the per-layer embedding.
    pub per_layer_input: Option<(Linear, Linear, String)>,
    pub output_scale: Option<String>,
}

pub(crate) enum MixerTensors {
    Attention(AttentionTensors),
    Recurrent(RecurrentTensors),
}

pub(crate) struct AttentionTensors {
    /// The queries', and then the keys' and the values' if the layer has its own.
    pub qkv: Vec<Linear>,
    pub output: Linear,
    pub query_norm: Option<String>,
    pub key_norm: Option<String>,
    pub sinks: Option<String>,
}

pub(crate) struct FfnTensors {
    pub norm: String,
    pub mlp: Option<MlpTensors>,
    pub experts: Option<ExpertTensors>,
}

pub(crate) struct MlpTensors {
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
}

pub(crate) struct ExpertTensors {
    pub router: Linear,
    pub experts: Vec<MlpTensors>,
    pub scales: Option<String>,
    pub choice_bias: Option<String>,
    pub shared_gate: Option<Linear>,
    /// The projections to the experts' width, and back.
    pub latent: Option<[Linear; 2]>,
    /// The router's input, the experts' input, the shared MLP's output and the experts' output.
    pub separate_norms: Option<[String; 4]>,
}

impl ModelTensors {
    pub fn of(spec: &ModelSpec) -> Self {
        let (mut list, hidden) = (TensorList::default(), spec.hidden_size);
        let table_shape = [spec.vocab_size, hidden];
        let embedding = list.tensor(Name(EMBEDDING, "token_embd.weight"), &table_shape, Role::Embedding);
        let final_norm = list.norm(Name("model.norm", "output_norm"), hidden);
        let head = (!spec.head.tied).then(|| list.tensor(Name(HEAD, "output.weight"), &table_shape, Role::Head));
        // A tied head's copy.
        list.allow_unused(Name("lm_head", "output"));

        let per_layer = spec.per_layer_embedding.map(|width| {
            let all_layers = spec.layers.len() * width;
            let table = Name("model.embed_tokens_per_layer", "per_layer_token_embd");
            let projection = Name("model.per_layer_model_projection", "per_layer_model_proj");
            PerLayerTensors {
                table: list.weight(table, &[spec.vocab_size, all_layers], Role::Embedding),
                projection: list.weight(projection, &[all_layers, hidden], Role::Matrix),
                norm: list.norm(Name("model.per_layer_projection_norm", "per_layer_proj_norm"), width),
            }
        });
        let layers = list.layers("model.", spec);
        Self { embedding, final_norm, head, per_layer, layers, list }
    }
}

impl TensorList {
    /// Adds the tensors of all layers, whose names start with `parent`.
    pub fn layers(&mut self, parent: &str, spec: &ModelSpec) -> Vec<LayerTensors> {
        let layer = |index| self.layer([format!("{parent}layers.{index}."), format!("blk.{index}.")], spec, index);
        (0..spec.layers.len()).map(layer).collect()
    }

    /// Adds the tensors of the layer at `index`, whose names start with `prefixes` in safetensors and in GGUF.
    pub fn layer(&mut self, prefixes: [String; 2], spec: &ModelSpec, index: usize) -> LayerTensors {
        self.prefixes = prefixes;
        let (layer, hidden) = (&spec.layers[index], spec.hidden_size);
        let post_norms = [
            Name("post_attention_layernorm", "post_attention_norm"),
            Name("post_feedforward_layernorm", "post_ffw_norm"),
        ];
        LayerTensors {
            mixer: layer.mixer.as_ref().map(|mixer| {
                let norm = self.norm(Name("input_layernorm", "attn_norm"), hidden);
                match mixer {
                    Mixer::Attention(attention) => (norm, MixerTensors::Attention(self.attention(attention, hidden))),
                    Mixer::Recurrent(recurrent) => (norm, MixerTensors::Recurrent(self.recurrent(recurrent, hidden))),
                }
            }),
            ffn: layer.ffn.is_some().then(|| self.ffn(layer, hidden)),
            post_norms: post_norms.map(|name| layer.post_norms.then(|| self.norm(name, hidden))),
            per_layer_input: spec.per_layer_embedding.map(|width| {
                (
                    self.linear(Name("per_layer_input_gate", "inp_gate"), [width, hidden], Role::Matrix, false),
                    self.linear(Name("per_layer_projection", "proj"), [hidden, width], Role::Matrix, false),
                    self.norm(Name("post_per_layer_input_norm", "post_norm"), hidden),
                )
            }),
            output_scale: layer
                .output_scale
                .then(|| self.tensor(Name("layer_scalar", "layer_output_scale.weight"), &[1], Role::Vector)),
        }
    }

    fn attention(&mut self, spec: &AttentionSpec, hidden: usize) -> AttentionTensors {
        let (key, value) = (Name("self_attn.k_proj", "attn_k"), Name("self_attn.v_proj", "attn_v"));
        let (query_norm, key_norm) = (Name("self_attn.q_norm", "attn_q_norm"), Name("self_attn.k_norm", "attn_k_norm"));
        let projection =
            |list: &mut Self, name, outputs| list.linear(name, [outputs, hidden], Role::Matrix, spec.qkv_bias);
        let head_norm = |list: &mut Self, name| list.rotated(spec, false, |list| list.norm(name, spec.head_dim));
        let stores_kv = spec.kv_from.is_none();

        let (query, query_rows) = (Name("self_attn.q_proj", "attn_q"), spec.query_width() + spec.gate_width());
        let mut qkv = vec![self.rotated(spec, spec.output_gate, |list| projection(list, query, query_rows))];
        if stores_kv {
            qkv.push(self.rotated(spec, false, |list| projection(list, key, spec.kv_width())));
            qkv.push(if spec.values_from_keys { qkv[1].clone() } else { projection(self, value, spec.kv_width()) });
        } else {
            [key, value, key_norm].into_iter().for_each(|name| self.allow_unused(name));
        }
        let output_shape = [hidden, spec.query_width()];
        let sinks = Name("self_attn.sinks", "attn_sinks.weight");
        AttentionTensors {
            qkv,
            output: self.linear(Name("self_attn.o_proj", "attn_output"), output_shape, Role::Matrix, spec.output_bias),
            query_norm: spec.qk_norms.then(|| head_norm(self, query_norm)),
            key_norm: (spec.qk_norms && stores_kv).then(|| head_norm(self, key_norm)),
            sinks: spec.sinks.then(|| self.tensor(sinks, &[spec.query_heads], Role::Vector)),
        }
    }

    fn ffn(&mut self, layer: &LayerSpec, hidden: usize) -> FfnTensors {
        // Llama's "post-attention" norm is the MLP's input norm. Where outputs are normed, the name means what it says.
        let norm = if layer.post_norms { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        let dense =
            [Name("mlp.gate_proj", "ffn_gate"), Name("mlp.up_proj", "ffn_up"), Name("mlp.down_proj", "ffn_down")];
        FfnTensors {
            norm: self.norm(Name(norm, "ffn_norm"), hidden),
            mlp: layer.dense_size().map(|size| self.mlp(layer, dense, [size, hidden], Role::Matrix, false)),
            experts: layer.experts().map(|experts| self.experts(layer, experts, hidden)),
        }
    }

    fn mlp(
        &mut self,
        layer: &LayerSpec,
        [gate, up, down]: [Name; 3],
        [size, width]: [usize; 2],
        role: Role,
        biased: bool,
    ) -> MlpTensors {
        MlpTensors {
            gate: layer.gate_projection.then(|| self.linear(gate, [size, width], role, biased)),
            up: self.linear(up, [size, width], role, biased),
            down: self.linear(down, [width, size], role, biased),
        }
    }

    fn experts(&mut self, layer: &LayerSpec, spec: &ExpertsSpec, hidden: usize) -> ExpertTensors {
        let width = spec.latent_size.unwrap_or(hidden);
        let expert = |index| {
            let [gate, up, down] = ["gate", "up", "down"].map(|part| format!("mlp.experts.{index}.{part}_proj"));
            let names = [Name(&gate, "ffn_gate_exps"), Name(&up, "ffn_up_exps"), Name(&down, "ffn_down_exps")];
            self.expert = Some((index, spec.count));
            self.mlp(layer, names, [spec.intermediate_size, width], Role::Expert, spec.biases)
        };
        let experts = (0..spec.count).map(expert).collect();
        self.expert = None;

        let choice_bias = Name("mlp.gate.e_score_correction_bias", "exp_probs_b.bias");
        let has_choice_bias = matches!(spec.scoring, RouterScoring::Sigmoid { choice_bias: true, .. });
        let shared_gate = Name("mlp.shared_expert_gate", "ffn_gate_inp_shexp");
        let latent = [
            (Name("mlp.fc1_latent_proj", "ffn_latent_down"), [width, hidden]),
            (Name("mlp.fc2_latent_proj", "ffn_latent_up"), [hidden, width]),
        ];
        let scales = Name("router.per_expert_scale", "ffn_down_exps.scale");
        let separate_norms = [
            Name("router.scale", "ffn_gate_inp.scale"),
            Name("pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"),
            Name("post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"),
            Name("post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"),
        ];
        ExpertTensors {
            router: self.linear(Name("mlp.gate", "ffn_gate_inp"), [spec.count, hidden], Role::Router, spec.biases),
            experts,
            scales: spec.expert_scales.then(|| self.tensor(scales, &[spec.count], Role::Vector)),
            choice_bias: has_choice_bias.then(|| self.tensor(choice_bias, &[spec.count], Role::Vector)),
            shared_gate: spec.shared_gate.then(|| self.linear(shared_gate, [1, hidden], Role::Router, false)),
            latent: spec.latent_size.map(|_| latent.map(|(name, shape)| self.linear(name, shape, Role::Matrix, false))),
            separate_norms: spec
                .separate_norms
                .then(|| separate_norms.map(|name| self.tensor(name, &[hidden], Role::Vector))),
        }
    }
}
