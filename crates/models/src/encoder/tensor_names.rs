//! Where each family keeps its tensors, and which a checkpoint must hold.

use super::{EncoderConfig, EncoderFamily, QuestionType};

/// The names of the modules that one type of question passes. Lists of layers are followed by an index.
pub(super) struct Route {
    pub embeddings: &'static str,
    pub layers: String,
    pub final_norm: String,
    pub type_embedding: &'static str,
    pub type_row: usize,
    pub head_layers: String,
    pub scorer: String,
}

impl Route {
    pub fn new(family: &EncoderFamily, kind: QuestionType) -> Self {
        let name = kind.name();
        match family {
            EncoderFamily::Decision => {
                // The plain ModernBERT serves noul.
                let own = kind != QuestionType::Noul;
                Self {
                    embeddings: "embeddings",
                    layers: if own { format!("{name}_blocks") } else { "layers".into() },
                    final_norm: if own { format!("{name}_final_norm") } else { "final_norm".into() },
                    type_embedding: "type_embedding",
                    type_row: kind as usize,
                    head_layers: format!("heads.{name}"),
                    scorer: format!("scorers.{name}"),
                }
            }
            EncoderFamily::Laya(_) => Self {
                embeddings: "encoder.embeddings",
                layers: "encoder.layers".into(),
                final_norm: "encoder.final_norm".into(),
                type_embedding: "type_emb",
                type_row: laya_index(kind),
                head_layers: "head.layers".into(),
                scorer: "scorer".into(),
            },
        }
    }

    /// Every tensor's name and shape.
    pub fn tensors(&self, config: &EncoderConfig) -> Vec<(String, Vec<usize>)> {
        let (hidden, mlp, wide) = (config.hidden_size, config.mlp_size, config.head_mlp_size());
        let mut tensors = Vec::new();
        let mut add = |module: String, shape: &[usize], biased: bool| {
            tensors.push((format!("{module}weight"), shape.to_vec()));
            tensors.extend(biased.then(|| (format!("{module}bias"), vec![shape[0]])));
        };
        add(format!("{}.tok_embeddings.", self.embeddings), &[config.vocab_size, hidden], false);
        add(format!("{}.norm.", self.embeddings), &[hidden], false);
        add(format!("{}.", self.final_norm), &[hidden], false);
        add(format!("{}.", self.type_embedding), &[QuestionType::ALL.len(), hidden], false);

        let layer: [(_, &[usize]); _] = [
            ("attn_norm.", &[hidden]),
            ("attn.Wqkv.", &[3 * hidden, hidden]),
            ("attn.Wo.", &[hidden, hidden]),
            ("mlp_norm.", &[hidden]),
            ("mlp.Wi.", &[2 * mlp, hidden]),
            ("mlp.Wo.", &[hidden, mlp]),
        ];
        for index in 0..config.layers.len() {
            for (module, shape) in &layer[usize::from(index == 0)..] {
                add(format!("{}.{index}.{module}", self.layers), shape, false);
            }
        }
        let head_layer: [(_, &[usize]); _] = [
            ("norm1.", &[hidden]),
            ("self_attn.in_proj_", &[3 * hidden, hidden]),
            ("self_attn.out_proj.", &[hidden, hidden]),
            ("norm2.", &[hidden]),
            ("linear1.", &[wide, hidden]),
            ("linear2.", &[hidden, wide]),
        ];
        for index in 0..config.head_layers {
            for (module, shape) in head_layer {
                add(format!("{}.{index}.{module}", self.head_layers), shape, true);
            }
        }
        add(format!("{}.0.", self.scorer), &[hidden], true);
        add(format!("{}.1.", self.scorer), &[hidden, hidden], true);
        add(format!("{}.3.", self.scorer), &[1, hidden], true);
        tensors
    }
}

/// Laya counts the types in another order.
pub(super) fn laya_index(kind: QuestionType) -> usize {
    match kind {
        QuestionType::Choice => 0,
        QuestionType::Score => 1,
        QuestionType::Noul => 2,
    }
}

/// Whether a tensor that no answer depends on may be there all the same.
pub(super) fn is_unused(name: &str) -> bool {
    name == "temperature" || name.starts_with("act_head.") || name.ends_with("inv_freq")
}
