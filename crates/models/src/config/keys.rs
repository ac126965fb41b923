//! The hyperparameters that many families have.

/// A hyperparameter's name in `config.json`, and in a GGUF file after the architecture's. Empty where there is none.
#[derive(Debug, Clone, Copy)]
pub struct Key(pub &'static str, pub &'static str);

impl Key {
    pub const fn json(name: &'static str) -> Self {
        Self(name, "")
    }

    pub const fn gguf(name: &'static str) -> Self {
        Self("", name)
    }
}

pub const VOCAB_SIZE: Key = Key("vocab_size", "vocab_size");
pub const CONTEXT_LENGTH: Key = Key("max_position_embeddings", "context_length");
pub const HIDDEN_SIZE: Key = Key("hidden_size", "embedding_length");
pub const INTERMEDIATE_SIZE: Key = Key("intermediate_size", "feed_forward_length");
pub const LAYERS: Key = Key("num_hidden_layers", "block_count");
pub const QUERY_HEADS: Key = Key("num_attention_heads", "attention.head_count");
pub const KV_HEADS: Key = Key("num_key_value_heads", "attention.head_count_kv");
pub const HEAD_DIM: Key = Key("head_dim", "attention.key_length");
pub const NORM_EPSILON: Key = Key("rms_norm_eps", "attention.layer_norm_rms_epsilon");
pub const WINDOW: Key = Key("sliding_window", "attention.sliding_window");
/// A list of booleans, or the period after which a layer has full attention.
pub const WINDOW_PATTERN: Key = Key("sliding_window_pattern", "attention.sliding_window_pattern");
pub const LAYER_TYPES: Key = Key::json("layer_types");
pub const RECURRENT_LAYERS: Key = Key::gguf("attention.recurrent_layers");
pub const SOFT_CAP: Key = Key("final_logit_softcapping", "final_logit_softcapping");
pub const EXPERTS: Key = Key("num_local_experts", "expert_count");
pub const TOP_K: Key = Key("num_experts_per_tok", "expert_used_count");
pub const EXPERT_SIZE: Key = Key("moe_intermediate_size", "expert_feed_forward_length");
pub const RENORMALIZE: Key = Key("norm_topk_prob", "expert_weights_norm");
pub const ROUTED_SCALE: Key = Key("routed_scaling_factor", "expert_weights_scale");
/// The layers of a multi-token prediction head, which a GGUF file counts among the model's.
pub const MTP_LAYERS: Key = Key::gguf("nextn_predict_layers");
pub const ORIGINAL_CONTEXT: Key =
    Key("rope_parameters.original_max_position_embeddings", "rope.scaling.original_context_length");
pub const ROPE_THETA: Key = Key("rope_parameters.rope_theta", "rope.freq_base");
pub const LOCAL_ROPE_THETA: Key = Key("rope_parameters.sliding_attention.rope_theta", "rope.freq_base_swa");
pub const ROPE_TYPE: Key = Key("rope_parameters.rope_type", "rope.scaling.type");
pub const ROPE_FACTOR: Key = Key("rope_parameters.factor", "rope.scaling.factor");
pub const YARN_BETA_FAST: Key = Key("rope_parameters.beta_fast", "rope.scaling.yarn_beta_fast");
pub const YARN_BETA_SLOW: Key = Key("rope_parameters.beta_slow", "rope.scaling.yarn_beta_slow");
pub const YARN_TRUNCATE: Key = Key("rope_parameters.truncate", "rope.scaling.yarn_truncate");
pub const YARN_MSCALE_ALL_DIM: Key = Key("rope_parameters.mscale_all_dim", "rope.scaling.yarn_log_multiplier");
