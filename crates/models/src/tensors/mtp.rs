//! The tensors of Qwen3.5's multi-token head. In GGUF it is one more block after the model's own.

use super::list::{Name, TensorList};
use super::model::LayerTensors;
use crate::spec::ModelSpec;
use crate::weights::{MTP, Role};

const PROJECTION: Name = Name("fc.weight", "nextn.eh_proj.weight");

pub(crate) struct MtpTensors {
    pub embedding_norm: String,
    pub hidden_norm: String,
    /// Its inputs are the normed embedding, and then the normed hidden state.
    pub projection: String,
    pub layer: LayerTensors,
    pub final_norm: String,
    pub list: TensorList,
}

impl MtpTensors {
    /// `head` has the head's layer alone.
    pub fn of(head: &ModelSpec, model: &ModelSpec) -> Self {
        let (mut list, hidden) = (TensorList { prefixes: prefixes(model), ..TensorList::default() }, head.hidden_size);
        Self {
            embedding_norm: list.norm(Name("pre_fc_norm_embedding", "nextn.enorm"), hidden),
            hidden_norm: list.norm(Name("pre_fc_norm_hidden", "nextn.hnorm"), hidden),
            projection: list.tensor(PROJECTION, &[hidden, 2 * hidden], Role::Matrix),
            final_norm: list.norm(Name("norm", "nextn.shared_head_norm"), hidden),
            layer: list.layer(layer_prefixes(model, 0), head, 0),
            list,
        }
    }

    /// A tensor that every head has, by its names in safetensors and in GGUF.
    pub fn projection_names(model: &ModelSpec) -> [String; 2] {
        let [prefix, gguf_prefix] = prefixes(model);
        [prefix + PROJECTION.0, gguf_prefix + PROJECTION.1]
    }

    /// The same for one that only a head of several layers has.
    pub fn second_layer_names(model: &ModelSpec) -> [String; 2] {
        let [prefix, gguf_prefix] = layer_prefixes(model, 1);
        [prefix + "input_layernorm.weight", gguf_prefix + "attn_norm.weight"]
    }
}

fn prefixes(model: &ModelSpec) -> [String; 2] {
    [MTP.to_owned(), format!("blk.{}.", model.layers.len())]
}

fn layer_prefixes(model: &ModelSpec, index: usize) -> [String; 2] {
    [format!("{MTP}layers.{index}."), format!("blk.{}.", model.layers.len() + index)]
}
