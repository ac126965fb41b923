//! ModernBERT's `config.json`, in the spellings of transformers 4 and 5.

use rekindle_kernels::AttentionShape;

use super::yarn::Rotary;
use crate::json::Settings;
use crate::{Error, Result};

/// Which tokens of its row a layer sees, and how it rotates them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    Global,
    Local,
    /// The whole row, without positions.
    Head,
}

#[derive(Debug, Clone, PartialEq)]
pub struct EncoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// Of one layer, since no keys or values outlive theirs.
    pub attention: AttentionShape,
    /// The most tokens in a row.
    pub row_length: usize,
    pub(super) mlp_size: usize,
    pub(super) layers: Vec<Reach>,
    pub(super) head_layers: usize,
    /// How far a local layer sees to either side.
    pub(super) window: u32,
    /// By [`Reach`].
    pub(super) rotaries: [Rotary; 3],
    pub(super) norm_epsilon: f32,
}

/// What a checkpoint's own settings add to ModernBERT's.
pub(super) struct HeadConfig {
    pub layers: usize,
    /// `None` for heads of width 64.
    pub heads: Option<usize>,
    pub row_length: usize,
}

impl EncoderConfig {
    pub(super) fn read(config: &Settings, head: HeadConfig) -> Result<Self> {
        if config.require::<&str>("model_type")? != "modernbert" {
            return Err(config.unsupported("model_type", "a decision model whose encoder is ModernBERT"));
        }
        for key in ["norm_bias", "attention_bias", "mlp_bias"] {
            if config.get(key)? == Some(true) {
                return Err(config.unsupported(key, "an encoder without biases"));
            }
        }
        if !matches!(config.get("hidden_activation")?, None | Some("gelu")) {
            return Err(config.unsupported("hidden_activation", "an encoder whose activation is gelu"));
        }
        let hidden_size = config.size("hidden_size", None, 1 << 14)?;
        let heads = config.size("num_attention_heads", None, 1 << 10)?;
        if !hidden_size.is_multiple_of(2 * heads) {
            return Err(config.damaged("hidden_size does not divide into heads of an even width".into()));
        }
        if head.heads.unwrap_or((hidden_size / 64).max(1)) != heads {
            let what = "a decision head with other attention heads than its encoder".into();
            return Err(Error::Unsupported { what, instead: "a model with heads of width 64 throughout" });
        }
        let (head_dim, positions) = (hidden_size / heads, config.size("max_position_embeddings", None, 1 << 24)?);

        let rotary = |kind, theta: f32| {
            let own = config.section("rope_parameters")?.unwrap_or_default().section(kind)?.unwrap_or_default();
            let theta = own.positive("rope_theta")?.unwrap_or(theta);
            Rotary::read(&config.section("rope_scaling")?.unwrap_or(own), theta, head_dim, positions)
        };
        let global_theta = config.positive("global_rope_theta")?.unwrap_or(160_000.0);
        // Null stands for the global one, and absence for the default.
        let usual_local_theta = if config.mentions("local_rope_theta") { global_theta } else { 10_000.0 };
        let local_theta = config.positive("local_rope_theta")?.unwrap_or(usual_local_theta);
        let still = Rotary { frequencies: vec![0.0; head_dim / 2], gain: 1.0 };
        Ok(Self {
            vocab_size: config.size("vocab_size", None, 1 << 22)?,
            hidden_size,
            attention: AttentionShape { layers: 1, query_heads: heads, kv_heads: heads, head_dim },
            row_length: head.row_length.min(positions),
            mlp_size: config.size("intermediate_size", None, 1 << 20)?,
            layers: read_layers(config)?,
            head_layers: head.layers,
            window: (config.size("local_attention", Some(128), 1 << 24)? / 2) as u32,
            rotaries: [rotary("full_attention", global_theta)?, rotary("sliding_attention", local_theta)?, still],
            norm_epsilon: config.positive("norm_eps")?.unwrap_or(1e-5),
        })
    }

    /// The multiplications in a row of this many tokens, less the few that only its markers take.
    pub fn multiplications(&self, tokens: usize) -> usize {
        let (hidden, window) = (self.hidden_size, self.window as usize);
        let local_keys: usize = (0..tokens).map(|slot| slot.min(window) + (tokens - slot).min(window + 1)).sum();
        let keys = |reach: &Reach| if *reach == Reach::Local { local_keys } else { tokens * tokens };
        let keys = self.layers.iter().map(keys).sum::<usize>() + self.head_layers * tokens * tokens;
        let (layer, head_layer) = (4 * hidden + 3 * self.mlp_size, 4 * hidden + 2 * self.head_mlp_size());
        let outputs = self.layers.len() * layer + (self.head_layers - 1) * head_layer + 3 * hidden;
        (tokens * outputs + 2 * keys) * hidden
    }

    /// The width of the MLP in the head's layers.
    pub(super) fn head_mlp_size(&self) -> usize {
        4 * self.hidden_size
    }
}

fn read_layers(config: &Settings) -> Result<Vec<Reach>> {
    let count = config.size("num_hidden_layers", None, 1 << 10)?;
    let Some(kinds) = config.get::<Vec<&str>>("layer_types")? else {
        let period = config.size("global_attn_every_n_layers", Some(3), 1 << 10)?;
        return Ok((0..count).map(|index| if index % period == 0 { Reach::Global } else { Reach::Local }).collect());
    };
    if kinds.len() != count {
        return Err(config.damaged(format!("layer_types has {} entries for {count} layers", kinds.len())));
    }
    let reach = |kind| match kind {
        "full_attention" => Ok(Reach::Global),
        "sliding_attention" => Ok(Reach::Local),
        _ => Err(config.unsupported("layer_types", "an encoder with full and sliding attention")),
    };
    kinds.into_iter().map(reach).collect()
}
