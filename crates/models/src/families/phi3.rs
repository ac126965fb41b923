//! Phi-4 and Phi-4-mini, which have Phi-3's architecture: fused projections, and LongRoPE on part of a head.

use super::family::Family;
use crate::Result;
use crate::config::Config;
use crate::spec::ModelSpec;
use crate::tensors::Alias;

pub const PHI3: Family = Family {
    model_types: &["phi3"],
    classes: &["Phi3ForCausalLM"],
    gguf_architectures: &["phi3"],
    aliases: &[
        Alias::new(
            "self_attn.qkv_proj.weight",
            &["self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"],
        ),
        Alias::new("mlp.gate_up_proj.weight", &["mlp.gate_proj.weight", "mlp.up_proj.weight"]),
        Alias::new("ffn_up.weight", &["ffn_gate.weight", "ffn_up.weight"]),
    ],
    read,
    ..Family::DEFAULT
};

fn read(config: &mut Config) -> Result<ModelSpec> {
    config.json_defaults(&[("rms_norm_eps", 1e-5), ("rope_parameters.original_max_position_embeddings", 4096.0)]);
    let mut spec = config.decoder_with_rope(|head_dim| config.rope(config.partial_rotary_dim(head_dim)?))?;
    config.apply_windows(&mut spec, |_| true)?;
    Ok(spec)
}
