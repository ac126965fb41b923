"""The checkpoints in tests/fixtures/families. To add one, add an entry and run `make_family_fixtures.py NAME`.

Configs are spelled as the published ones are. Heads are at least 64 wide, since the GPU runs no narrower ones. Windows
lie on both sides of a page of 64 tokens, and none is a multiple of it.
"""

from typing import Any

from family_entry import TIED, UNTIED, Config, Family, Quantized, Wrapper, shape


def layer_types(pattern: str) -> Config:
    """`w` is a layer with a window, `f` one with full attention."""
    return {"layer_types": [{"w": "sliding_attention", "f": "full_attention"}[letter] for letter in pattern]}


def yarn(factor: float, **fields: Any) -> Config:
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": int(4096 / factor), **fields}


TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


def gemma3_wrapper(hidden: int) -> Wrapper:
    vision = TOWER | {"model_type": "siglip_vision_model", "image_size": 28, "patch_size": 14, "vision_use_head": False}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "vision_config": vision}
    others: dict[str, tuple[int, ...]] = {
        "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj.weight": (32, 32),
        "vision_tower.vision_model.post_layernorm.bias": (32,),
        "multi_modal_projector.mm_input_projection_weight": (32, hidden),
    }
    return Wrapper(config | {"mm_tokens_per_image": 4}, "language_model.model.", "language_model.lm_head.", others)


def gemma4_wrapper(hidden: int, audio: bool = False) -> Wrapper:
    vision = TOWER | {"model_type": "gemma4_vision", "num_key_value_heads": 1, "head_dim": 32}
    config: Config = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"}
    config |= {"vision_config": vision}
    config |= {"audio_config": TOWER | {"model_type": "gemma4_audio", "output_proj_dims": 32} if audio else None}
    others: dict[str, tuple[int, ...]] = {
        "model.vision_tower.encoder.layers.0.self_attn.q_proj.linear.weight": (32, 32),
        "model.embed_vision.embedding_projection.weight": (hidden, 32),
    }
    if audio:
        others["model.audio_tower.layers.0.self_attn.q_proj.input_max"] = ()
        others["model.embed_audio.embedding_projection.weight"] = (hidden, 32)
    return Wrapper(config | TIED, "model.language_model.", "lm_head.", others)


def gemma4_unified_wrapper(hidden: int) -> Wrapper:
    config = {
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "model_type": "gemma4_unified",
        "vision_config": {"model_type": "gemma4_unified_vision", "mm_embed_dim": 32, "output_proj_dims": 32},
        "audio_config": {"model_type": "gemma4_unified_audio", "audio_embed_dim": 32},
    }
    others: dict[str, tuple[int, ...]] = {
        "model.vision_embedder.pos_norm.weight": (32,),
        "model.embed_vision.embedding_projection.weight": (hidden, 32),
        "model.embed_audio.embedding_projection.weight": (hidden, 32),
    }
    return Wrapper(config | TIED, "model.language_model.", "lm_head.", others)


def mistral3_wrapper(hidden: int) -> Wrapper:
    vision = TOWER | {"model_type": "pixtral", "head_dim": 32, "image_size": 28, "patch_size": 14}
    config = {"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3", "vision_config": vision}
    others: dict[str, tuple[int, ...]] = {
        "vision_tower.transformer.layers.0.attention.q_proj.weight": (32, 32),
        "vision_tower.ln_pre.weight": (32,),
        "multi_modal_projector.linear_1.weight": (hidden, 32),
    }
    # No token of the passage may stand for an image.
    return Wrapper(config | {"image_token_index": 511}, "language_model.model.", "language_model.lm_head.", others)


GRANITE = {"embedding_multiplier": 12.0, "attention_multiplier": 0.015625, "residual_multiplier": 0.4}
GRANITE |= {"logits_scaling": 6.0, "rope_theta": 1.5e6} | TIED
GRANITE_4: Config = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 16}
GRANITE_4 |= {"mamba_d_head": 16, "mamba_d_conv": 4, "mamba_d_state": 16, "mamba_expand": 2, "mamba_n_groups": 1}

QWEN3_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "rope_theta": 1e6}

GEMMA_3 = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "hidden_activation": "gelu_pytorch_tanh"}
GEMMA_4: Config = {
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 10.0,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 512,
    "num_kv_shared_layers": 0,
    "use_bidirectional_attention": "vision",
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
} | TIED
GEMMA_4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}
GEMMA_4_E2B: Config = {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA_4_E2B |= {"attention_k_eq_v": False, "num_global_key_value_heads": None, "use_bidirectional_attention": None}

GPT_OSS: Config = {"num_local_experts": 6, "num_experts_per_tok": 2, "experts_per_token": 2, "swiglu_limit": 7.0}
GPT_OSS |= {"rope_theta": 150000, "rope_scaling": yarn(4.0, beta_fast=32.0, beta_slow=1.0, truncate=False)}
GPT_OSS |= {"attention_bias": True} | layer_types("wf") | UNTIED

# The passage is several times the original length, at each multiple of which the queries grow.
MINISTRAL_3 = yarn(32.0, type="yarn", beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)
MINISTRAL_3 |= {"llama_4_scaling_beta": 0.1, "rope_theta": 1e6}

LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1 + pair / 32 for pair in range(24)],
    "long_factor": [1 + pair * pair / 16 for pair in range(24)],
}

NO_WINDOW = "the converter drops this architecture's window"

FAMILIES = {
    "smollm3": Family(
        "smollm3",
        shape(4, 32, 4, 2, 64, head_dim=64) | {"no_rope_layers": [1, 1, 1, 0], "rope_theta": 5e6} | TIED,
        tokenizer="llama",
    ),
    "granite": Family("granite", shape(2, 128, 2, 1, 32) | GRANITE),
    "granitemoe": Family(
        "granitemoe", shape(1, 128, 2, 1, 32) | GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3}
    ),
    "granitemoehybrid": Family(
        "granitemoehybrid",
        shape(2, 128, 2, 1, 32)
        | GRANITE
        | GRANITE_4
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 32},
    ),
    "granitemoehybrid-experts": Family(
        "granitemoehybrid",
        shape(1, 128, 2, 1, 32)
        | GRANITE
        | GRANITE_4
        | {"layer_types": ["attention"], "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"shared_intermediate_size": 64},
    ),
    "granitemoehybrid-nope": Family(
        "granitemoehybrid",
        shape(2, 64, 1, 1, 32)
        | {key: value for key, value in GRANITE.items() if key != "rope_theta"}
        | GRANITE_4
        | {"position_embedding_type": "nope", "mamba_d_head": 8}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 64},
        no_gguf="the converter turns rope on wherever there is no Mamba layer",
    ),
    "qwen3_moe": Family(
        "qwen3_moe",
        shape(2, 32, 4, 2, 64, head_dim=64) | QWEN3_MOE | {"norm_topk_prob": True, "rope_scaling": yarn(4.0)} | UNTIED,
    ),
    "qwen3_moe-dense-layers": Family(
        "qwen3_moe",
        shape(4, 32, 2, 1, 64, head_dim=64)
        | QWEN3_MOE
        | {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | TIED,
        no_gguf="llama.cpp gives every layer experts, and always renormalizes their weights",
    ),
    "qwen3_moe-fp8": Family(
        "qwen3_moe",
        shape(1, 256, 4, 1, 64, head_dim=64) | QWEN3_MOE | {"num_experts": 4, "norm_topk_prob": True} | TIED,
        quantization={"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        | {"weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"]},
        no_gguf="the converter rounds the scaled weights",
    ),
    "gemma3": Family(
        "gemma3_text",
        shape(7, 32, 2, 1, 64, head_dim=64)
        | GEMMA_3
        | {"query_pre_attn_scalar": 64, "sliding_window": 83, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        tokenizer="llama",
        wrapper=gemma3_wrapper(32),
    ),
    "gemma3_text": Family(
        "gemma3_text",
        shape(3, 64, 2, 1, 64, head_dim=64)
        | GEMMA_3
        | {"query_pre_attn_scalar": 40, "sliding_window": 23, "sliding_window_pattern": 2},
        tokenizer="llama",
        no_gguf="GGUF does not store query_pre_attn_scalar",
    ),
    "gemma4": Family(
        "gemma4_text",
        shape(3, 32, 4, 2, 64, head_dim=64) | GEMMA_4 | layer_types("wwf") | {"sliding_window": 83},
        tokenizer="gemma4",
        wrapper=gemma4_wrapper(32),
    ),
    "gemma4-experts": Family(
        "gemma4_text",
        shape(2, 32, 4, 2, 64, head_dim=64) | GEMMA_4 | GEMMA_4_EXPERTS | layer_types("wf") | {"sliding_window": 37},
        tokenizer="gemma4",
        wrapper=gemma4_wrapper(32),
    ),
    # Layers 3 and 4 read the KV of layers 1 and 2.
    "gemma4-e2b": Family(
        "gemma4_text",
        shape(5, 64, 2, 1, 32, head_dim=64) | GEMMA_4 | GEMMA_4_E2B | layer_types("wwfwf") | {"sliding_window": 45},
        tokenizer="gemma4",
        wrapper=gemma4_wrapper(64, audio=True),
        unused={
            "model.layers.3.self_attn.k_proj.weight": (64, 64),
            "model.layers.3.self_attn.v_proj.weight": (64, 64),
            "model.layers.3.self_attn.k_norm.weight": (64,),
        },
    ),
    # The published widths of the heads.
    "gemma4_unified": Family(
        "gemma4_unified_text",
        shape(2, 32, 2, 2, 64, head_dim=256)
        | GEMMA_4
        | layer_types("wf")
        | {"global_head_dim": 512, "sliding_window": 150},
        tokenizer="gemma4",
        wrapper=gemma4_unified_wrapper(32),
    ),
    "gpt_oss": Family("gpt_oss", shape(2, 32, 4, 2, 64, head_dim=64) | GPT_OSS | {"sliding_window": 37}),
    "gpt_oss-mxfp4": Family(
        "gpt_oss",
        shape(2, 64, 2, 1, 96, head_dim=64) | GPT_OSS | {"sliding_window": 83},
        quantization={
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                *("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")
            ],
        },
    ),
    "ministral3": Family(
        "ministral3",
        shape(2, 32, 4, 2, 64, head_dim=64) | {"rope_parameters": MINISTRAL_3, "sliding_window": None} | TIED,
        tokenizer="llama",
        wrapper=mistral3_wrapper(32),
    ),
    "ministral3-fp8": Family(
        "ministral3",
        shape(2, 32, 4, 2, 64, head_dim=64) | {"rope_parameters": MINISTRAL_3, "sliding_window": None} | UNTIED,
        tokenizer="llama",
        wrapper=mistral3_wrapper(32),
        quantization={"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
        | {"modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"]},
        no_gguf="the converter rounds the scaled weights",
    ),
    # As in Mistral Small 3.1, no config says that the head is a tensor of its own.
    "mistral3": Family(
        "mistral",
        shape(2, 32, 2, 1, 64, head_dim=64) | {"rope_theta": 1e9, "sliding_window": None},
        tokenizer="llama",
        wrapper=mistral3_wrapper(32),
    ),
    "mistral-window": Family(
        "mistral",
        shape(2, 32, 4, 2, 64, head_dim=64)
        | {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 2.0}, "sliding_window": 150}
        | UNTIED,
        tokenizer="llama",
        no_gguf=NO_WINDOW,
    ),
    "phi4": Family(
        "phi3",
        shape(1, 128, 2, 1, 64)
        | {"original_max_position_embeddings": 4096, "rope_theta": 250000, "sliding_window": None}
        | UNTIED,
    ),
    "phi4-mini": Family(
        "phi3",
        shape(2, 128, 2, 1, 32)
        | {"original_max_position_embeddings": 256, "partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE}
        | {"rope_theta": 1e4, "sliding_window": 262144}
        | TIED,
    ),
    "qwen2-window": Family(
        "qwen2",
        shape(2, 64, 1, 1, 64)
        | {"use_sliding_window": True, "sliding_window": 23, "max_window_layers": 1, "rope_theta": 1e6}
        | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}}
        | TIED,
        no_gguf=NO_WINDOW,
    ),
    "qwen3-window": Family(
        "qwen3",
        shape(3, 32, 2, 1, 64, head_dim=128)
        | layer_types("wfw")
        | {"use_sliding_window": True, "sliding_window": 70}
        | {"rope_parameters": yarn(4.0, rope_theta=1e6, beta_fast=16.0, beta_slow=2.0, attention_factor=1.05)}
        | TIED,
        no_gguf=NO_WINDOW,
    ),
}

# The K types need rows of 256.
WIDE = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4} | TIED

QUANTIZED = [
    Quantized("granitemoe", "Q8_0"),
    Quantized("gemma4-e2b", "Q4_0"),
    Quantized("gemma4-experts", "Q4_K_M", WIDE),
    Quantized("gpt_oss-mxfp4", "MXFP4_MOE"),
    # As in unsloth's dynamic files, matrices that are multiplied together differ in type.
    Quantized(
        "qwen3_moe",
        "Q4_K_M",
        WIDE,
        {"0.ffn_gate_exps": "iq4_xs", "0.ffn_up_exps": "q5_k", "0.ffn_down_exps": "iq4_nl", "0.attn_k": "iq3_s"}
        | {"1.ffn_gate_exps": "q3_k", "1.ffn_up_exps": "q3_k", "1.attn_q": "iq4_xs", "1.attn_v": "q2_k"},
    ),
]
