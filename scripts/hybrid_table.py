"""The recurrent hybrids in tests/fixtures/families, under the rules of family_table.py.

Where there are several key heads, there are more value heads, so that the two orders of heads differ. A recurrent layer
follows an attention layer in most, so that a state's index is not its layer's.
"""

from family_entry import TIED, UNTIED, Config, Family, Quantized, Wrapper, shape
from family_table import GRANITE

# The tests of the cache need long sequences.
LONG = {"max_position_embeddings": 32768}


def renamed(config: Config, **names: str) -> Config:
    return {names.get(key, key): value for key, value in config.items()}


def qwen3_5(layers: int, interval: int, key_heads: int, value_heads: int, dim: int, head_dim: int = 64) -> Config:
    kinds = ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(layers)]
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
    return (
        shape(layers, 32, 2, 1, 32, head_dim)
        | LONG
        | {"layer_types": kinds, "full_attention_interval": interval, "attn_output_gate": True}
        | {"linear_num_key_heads": key_heads, "linear_key_head_dim": dim, "linear_conv_kernel_dim": 4}
        | {"linear_num_value_heads": value_heads, "linear_value_head_dim": dim, "mamba_ssm_dtype": "float32"}
        | {"rope_parameters": rope | {"mrope_section": {64: [3, 3, 2], 256: [11, 11, 10]}[head_dim]}}
        | {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "mlp_only_layers": []}
    )


def qwen3_5_moe(config: Config, experts: int, chosen: int, shared: int = 32) -> Config:
    """As published, the shared expert is by default as wide as the others."""
    config = renamed(config, intermediate_size="moe_intermediate_size")
    return config | {"num_experts": experts, "num_experts_per_tok": chosen, "shared_expert_intermediate_size": shared}


def qwen3_5_wrapper(model_type: str, architecture: str, tying: Config) -> Wrapper:
    vision = {"model_type": model_type, "depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}
    config = {"architectures": [architecture], "model_type": model_type, "vision_config": vision}
    others: dict[str, tuple[int, ...]] = {
        "model.visual.blocks.0.attn.proj.weight": (32, 32),
        "model.visual.patch_embed.proj.weight": (32, 3, 2, 2, 2),
        "model.visual.merger.norm.weight": (32,),
    }
    return Wrapper(config | tying, "model.language_model.", "lm_head.", others)


QWEN3_5_IN_F32 = ("A_log", "linear_attn.norm.weight")


def lfm2(pattern: str, mlp: int) -> Config:
    """`c` is a convolution, `f` full attention."""
    kinds = [{"c": "conv", "f": "full_attention"}[letter] for letter in pattern]
    config = renamed(shape(len(pattern), 64, 1, 1, mlp), rms_norm_eps="norm_eps")
    return config | LONG | {"layer_types": kinds, "conv_L_cache": 3, "conv_bias": False, "rope_theta": 1e6}


# The MLP is two thirds of `block_ff_dim`, rounded up to 64.
LFM2: Config = {"block_auto_adjust_ff_dim": True, "block_ff_dim": 80, "block_ffn_dim_multiplier": 1.0}
LFM2 |= {"block_multiple_of": 32, "tie_embedding": True}
LFM2_MOE: Config = {"num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LFM2_MOE |= {"use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0}


def granite_h(pattern: str, state: int, experts: int = 0, chosen: int = 0) -> Config:
    """`m` is Mamba-2, `a` attention."""
    return (
        shape(len(pattern), 64, 1, 1, 32)
        | GRANITE
        | LONG
        | {"layer_types": [{"m": "mamba", "a": "attention"}[letter] for letter in pattern]}
        | {"position_embedding_type": "nope", "rope_theta": 10000, "mamba_conv_bias": True, "mamba_proj_bias": False}
        | {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_expand": 2, "mamba_n_groups": 1, "mamba_d_state": state}
        | {"mamba_d_conv": 4, "mamba_chunk_size": 64, "shared_intermediate_size": 32}
        | {"num_local_experts": experts, "num_experts_per_tok": chosen}
    )


def nemotron_h(pattern: str, groups: int, hidden: int = 32) -> Config:
    """`M` is Mamba-2, `*` attention, `-` an MLP and `E` experts. As published, `expand` does not give Mamba's width."""
    return (
        shape(len(pattern), hidden, 2, 1, 64, head_dim=64)
        | LONG
        | UNTIED
        | {"hybrid_override_pattern": pattern, "layer_norm_epsilon": 0.01, "mlp_hidden_act": "relu2"}
        | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": groups, "ssm_state_size": 32, "expand": 2}
        | {"conv_kernel": 4, "chunk_size": 64, "use_conv_bias": True, "mamba_hidden_act": "silu"}
    )


def nemotron_h_moe(pattern: str, groups: int, hidden: int = 32) -> Config:
    """The config has a `rope_theta`, though no layer rotates."""
    return (
        renamed(nemotron_h(pattern, groups, hidden), rms_norm_eps="norm_eps")
        | {"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "intermediate_size": 32}
        | {"n_shared_experts": 1, "moe_shared_expert_intermediate_size": 64, "n_group": 1, "topk_group": 1}
        | {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "rope_theta": 10000, "partial_rotary_factor": 1}
    )


ONLY_QUANTIZED = "its quantized file has the same keys and tensors"

FAMILIES = {
    "qwen3_5": Family(
        "qwen3_5_text",
        qwen3_5(6, interval=3, key_heads=2, value_heads=6, dim=32) | TIED,
        tokenizer="qwen3_5",
        wrapper=qwen3_5_wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", TIED),
        in_f32=QWEN3_5_IN_F32,
    ),
    # As published, the multi-token head has a tensor for each expert, though the model's own are stacked.
    "qwen3_5_moe": Family(
        "qwen3_5_moe_text",
        qwen3_5_moe(qwen3_5(3, interval=2, key_heads=2, value_heads=4, dim=32), experts=5, chosen=2),
        tokenizer="qwen3_5",
        wrapper=qwen3_5_wrapper("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", UNTIED),
        in_f32=QWEN3_5_IN_F32,
        stacked_experts=True,
    ),
    # The published widths of keys and attention heads. As after fine-tuning, the config names a head that is gone.
    "qwen3_5_text": Family(
        "qwen3_5_text",
        qwen3_5(2, interval=2, key_heads=1, value_heads=2, dim=128, head_dim=256)
        | {"linear_value_head_dim": 48, "num_attention_heads": 1}
        | TIED,
        tokenizer="qwen3_5",
        no_gguf="llama.cpp takes values to be as wide as keys",
    ),
    "lfm2": Family("lfm2", lfm2("cfc", mlp=80) | LFM2, tokenizer="llama", no_gguf=ONLY_QUANTIZED),
    "lfm2_moe": Family("lfm2_moe", lfm2("fc", mlp=64) | LFM2_MOE, tokenizer="llama", in_f32=("expert_bias",)),
    "granitemoehybrid-mamba": Family("granitemoehybrid", granite_h("mam", state=32)),
    "granitemoehybrid-mamba-experts": Family("granitemoehybrid", granite_h("ma", state=16, experts=4, chosen=2)),
    "nemotron_h": Family("nemotron_h", nemotron_h("M-M*-", groups=2)),
    "nemotron_h-experts": Family(
        "nemotron_h", nemotron_h_moe("MEM*E", groups=4), in_f32=("A_log", ".D", "e_score_correction_bias")
    ),
    "nemotron_h-latent": Family(
        "nemotron_h",
        nemotron_h_moe("M*E", groups=2, hidden=64) | {"moe_latent_size": 32},
        in_f32=("e_score_correction_bias",),
        no_gguf=ONLY_QUANTIZED,
    ),
}

# Published files keep the projections with one output for each head in floats, or else quantize them with the rest.
QUANTIZED = [
    Quantized("qwen3_5", "Q8_0", qwen3_5(3, 2, key_heads=2, value_heads=6, dim=32), {"ssm_beta_alpha": "f32"}),
    # The K types need rows of 256. As in unsloth's dynamic files, the parts of one projection differ in type.
    Quantized(
        "qwen3_5",
        "Q4_K_M",
        qwen3_5(2, 2, key_heads=2, value_heads=8, dim=32) | {"hidden_size": 256},
        {"attn_qkv": "q5_k", "attn_gate": "iq4_xs", "ssm_alpha": "f32", "ssm_beta": "f32", "token_embd": "q4_k"},
        unmerged=True,
    ),
    Quantized("qwen3_5_moe", "Q8_0", qwen3_5_moe(qwen3_5(2, 2, key_heads=2, value_heads=4, dim=32), 5, 2, shared=64)),
    Quantized("lfm2", "Q4_0"),
    Quantized("nemotron_h-latent", "Q4_0"),
]
