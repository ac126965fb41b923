"""The settings and tensors of published models as llama.cpp's converter and quantizer write them, for random_gguf.py."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gguf_writer import Tensor

# The size of what a branch adds, beside an embedding of size 1.
BRANCH = 0.1


@dataclass
class Model:
    file_type: str
    layers: int
    # Layers of the multi-token head, which come after the model's own.
    mtp_layers: int = 0
    architecture: str = ""
    # Without the architecture's name in front.
    settings: dict[str, Any] = field(default_factory=dict)
    tensors: list[Tensor] = field(default_factory=list)
    given: dict[str, list[float]] = field(default_factory=dict)

    def vector(self, name: str, *shape: int, mean: float = 0.0, std: float = 0.0) -> None:
        self.tensors.append(Tensor(name, shape, "F32", std, mean))

    def matrix(self, name: str, *shape: int, gain: float = 1.0, precise: bool = False) -> None:
        """Outputs are `gain` times the size of the inputs. Q4_K_M gives a `precise` matrix more bits."""
        kind = self.file_type
        if kind == "MXFP4" and len(shape) == 2:
            kind = "Q8_0"
        elif kind == "Q4_K_M":
            ordinary, more_bits = ("Q4_K", "Q6_K") if shape[-1] % 256 == 0 else ("Q5_0", "Q8_0")
            kind = more_bits if precise else ordinary
        self.tensors.append(Tensor(f"{name}.weight", shape, kind, gain / shape[-1] ** 0.5))


def gets_more_bits(index: int, count: int) -> bool:
    """Q4_K_M's choice among the value and down projections: the first and last eighth, and every third between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def llama_3_1_8b(model: Model) -> None:
    width, mlp, heads, kv_heads, head_dim, vocabulary = 4096, 14336, 32, 8, 128, 128_256
    model.architecture = "llama"
    model.settings = {
        "context_length": 131_072,
        "embedding_length": width,
        "feed_forward_length": mlp,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
        "rope.dimension_count": head_dim,
        "vocab_size": vocabulary,
    }
    model.matrix("token_embd", vocabulary, width, gain=width**0.5)
    model.vector("output_norm.weight", width, mean=1.0)
    # Logits this flat leave most of the vocabulary to top-p, which is the most work for a sampler.
    model.matrix("output", vocabulary, width, gain=1.3, precise=True)
    for layer in range(model.layers):
        block, precise = f"blk.{layer}", gets_more_bits(layer, model.layers)
        for norm in ["attn_norm", "ffn_norm"]:
            model.vector(f"{block}.{norm}.weight", width, mean=1.0)
        model.matrix(f"{block}.attn_q", heads * head_dim, width)
        model.matrix(f"{block}.attn_k", kv_heads * head_dim, width)
        model.matrix(f"{block}.attn_v", kv_heads * head_dim, width, precise=precise)
        model.matrix(f"{block}.attn_output", width, heads * head_dim, gain=BRANCH)
        model.matrix(f"{block}.ffn_gate", mlp, width)
        model.matrix(f"{block}.ffn_up", mlp, width)
        model.matrix(f"{block}.ffn_down", width, mlp, gain=BRANCH, precise=precise)


def gemma_4_26b_a4b(model: Model, width: int = 2816, vocabulary: int = 262_144, expert_width: int = 704) -> None:
    heads, mlp, experts = 16, 2112, 128
    # The last layer always attends to everything.
    windowed = [(layer + 1) % 6 != 0 and layer + 1 < model.layers for layer in range(model.layers)]
    kv_heads = [8 if has_window else 2 for has_window in windowed]
    model.architecture = "gemma4"
    model.settings = {
        "context_length": 262_144,
        "embedding_length": width,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": mlp,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": expert_width,
        "final_logit_softcapping": 30.0,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.shared_kv_layers": 0,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": windowed,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"]:
        model.settings |= {key: 512, f"{key}_swa": 256}

    model.matrix("token_embd", vocabulary, width, precise=True)
    # Mixed signs keep the tied head from predicting the token that it has just read.
    model.vector("output_norm.weight", width, std=3.0)
    model.vector("rope_freqs.weight", 256)
    model.given["rope_freqs.weight"] = [1.0] * 64 + [1e30] * 192
    for layer, has_window in enumerate(windowed):
        block, head_dim = f"blk.{layer}", 256 if has_window else 512
        for norm in ["attn_norm", "ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]:
            model.vector(f"{block}.{norm}.weight", width, mean=1.0)
        for norm in ["post_attention_norm", "post_ffw_norm"]:
            model.vector(f"{block}.{norm}.weight", width, mean=BRANCH)
        for norm in ["attn_q_norm", "attn_k_norm"]:
            # Scores are not scaled, so these gains keep their spread at 2.
            model.vector(f"{block}.{norm}.weight", head_dim, mean=(2 / head_dim**0.5) ** 0.5)
        model.vector(f"{block}.layer_output_scale.weight", 1, mean=1.0)
        model.matrix(f"{block}.attn_q", heads * head_dim, width)
        model.matrix(f"{block}.attn_k", kv_heads[layer] * head_dim, width)
        if has_window:
            precise = gets_more_bits(sum(windowed[:layer]), sum(windowed))
            model.matrix(f"{block}.attn_v", kv_heads[layer] * head_dim, width, precise=precise)
        model.matrix(f"{block}.attn_output", width, heads * head_dim)

        precise = gets_more_bits(layer, model.layers)
        model.matrix(f"{block}.ffn_gate", mlp, width)
        model.matrix(f"{block}.ffn_up", mlp, width)
        model.matrix(f"{block}.ffn_down", width, mlp, precise=precise)
        model.vector(f"{block}.ffn_gate_inp.weight", experts, width, std=1.0)
        model.vector(f"{block}.ffn_gate_inp.scale", width, mean=1.0)
        model.matrix(f"{block}.ffn_gate_up_exps", experts, 2 * expert_width, width)
        model.matrix(f"{block}.ffn_down_exps", experts, width, expert_width, precise=precise)
        model.vector(f"{block}.ffn_down_exps.scale", experts, mean=1.0)


def gpt_oss_20b(model: Model, width: int = 2880, vocabulary: int = 201_088, expert_width: int = 2880) -> None:
    heads, kv_heads, head_dim, experts = 64, 8, 64, 32
    model.architecture = "gpt-oss"
    model.settings = {
        "context_length": 131_072,
        "embedding_length": width,
        "feed_forward_length": expert_width,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": expert_width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 150_000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }

    def linear(name: str, *shape: int, gain: float = 1.0) -> None:
        model.matrix(name, *shape, gain=gain)
        model.vector(f"{name}.bias", *shape[:-1], std=0.01 * gain)

    model.matrix("token_embd", vocabulary, width, gain=width**0.5)
    model.vector("output_norm.weight", width, mean=1.0)
    model.matrix("output", vocabulary, width, gain=3.0)
    for block in (f"blk.{layer}" for layer in range(model.layers)):
        model.vector(f"{block}.attn_norm.weight", width, mean=1.0)
        linear(f"{block}.attn_q", heads * head_dim, width)
        linear(f"{block}.attn_k", kv_heads * head_dim, width)
        linear(f"{block}.attn_v", kv_heads * head_dim, width)
        linear(f"{block}.attn_output", width, heads * head_dim, gain=BRANCH)
        model.vector(f"{block}.attn_sinks.weight", heads, std=1.0)
        model.vector(f"{block}.post_attention_norm.weight", width, mean=1.0)
        model.vector(f"{block}.ffn_gate_inp.weight", experts, width, std=width**-0.5)
        model.vector(f"{block}.ffn_gate_inp.bias", experts)
        linear(f"{block}.ffn_gate_exps", experts, expert_width, width)
        linear(f"{block}.ffn_up_exps", experts, expert_width, width)
        linear(f"{block}.ffn_down_exps", experts, width, expert_width, gain=BRANCH)


def delta_net(model: Model, block: str, width: int, value_heads: int, merged: bool, precise: bool) -> None:
    values = 128 * value_heads
    channels = 2 * 16 * 128 + values
    if merged:
        model.matrix(f"{block}.attn_qkv_gate", channels + values, width, precise=precise)
        model.matrix(f"{block}.ssm_beta_alpha", 2 * value_heads, width)
    else:
        model.matrix(f"{block}.attn_qkv", channels, width, precise=precise)
        model.matrix(f"{block}.attn_gate", values, width)
        model.matrix(f"{block}.ssm_beta", value_heads, width)
        model.matrix(f"{block}.ssm_alpha", value_heads, width)
    model.vector(f"{block}.ssm_conv1d.weight", channels, 4, std=0.5)
    model.vector(f"{block}.ssm_dt.bias", value_heads, mean=-3.0, std=0.3)
    model.vector(f"{block}.ssm_a", value_heads)
    # From heads that remember thousands of tokens to heads that remember one.
    model.given[f"{block}.ssm_a"] = [-math.exp(8 * head / value_heads - 5) for head in range(value_heads)]
    model.vector(f"{block}.ssm_norm.weight", 128, mean=1.0)
    model.matrix(f"{block}.ssm_out", width, values, gain=BRANCH)


def qwen3_5_ffn(model: Model, block: str, width: int, mlp: int, experts: int, precise: bool) -> None:
    """`mlp` is the width of the dense MLP, or else of every expert and of the shared one."""
    if experts:
        model.vector(f"{block}.ffn_gate_inp.weight", experts, width, std=width**-0.5)
        model.vector(f"{block}.ffn_gate_inp_shexp.weight", width, std=width**-0.5)
    for suffix, count in [("_exps", [experts]), ("_shexp", [])] if experts else [("", [])]:
        model.matrix(f"{block}.ffn_gate{suffix}", *count, mlp, width)
        model.matrix(f"{block}.ffn_up{suffix}", *count, mlp, width)
        model.matrix(f"{block}.ffn_down{suffix}", *count, width, mlp, gain=BRANCH, precise=precise)


def qwen3_5(
    model: Model,
    width: int,
    heads: int,
    kv_heads: int,
    value_heads: int,
    mlp: int,
    experts: int = 0,
    tied: bool = False,
    vocabulary: int = 248_320,
) -> None:
    head_dim, blocks = 256, model.layers + model.mtp_layers
    model.architecture = "qwen35moe" if experts else "qwen35"
    model.settings = {
        "context_length": 262_144,
        "embedding_length": width,
        "full_attention_interval": 4,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": 128 * value_heads,
    }
    if experts:
        model.settings |= {"expert_count": experts, "expert_used_count": 8}
        model.settings |= {"expert_feed_forward_length": mlp, "expert_shared_feed_forward_length": mlp}
    else:
        model.settings["feed_forward_length"] = mlp
    if model.mtp_layers:
        model.settings["nextn_predict_layers"] = model.mtp_layers

    # Mixed signs keep a tied head from predicting the token that it has just read.
    last_norm = {"std": 3 / width**0.5} if tied else {"mean": 1.0}
    model.matrix("token_embd", vocabulary, width, gain=width**0.5, precise=tied)
    model.vector("output_norm.weight", width, **last_norm)
    if not tied:
        model.matrix("output", vocabulary, width, gain=3.0, precise=True)
    for layer in range(blocks):
        block, precise = f"blk.{layer}", gets_more_bits(layer, blocks)
        for norm in ["attn_norm", "post_attention_norm"]:
            model.vector(f"{block}.{norm}.weight", width, mean=1.0)
        if (layer + 1) % 4 and layer < model.layers:
            # llama.cpp's converter merges these projections only in the dense models.
            delta_net(model, block, width, value_heads, merged=not experts, precise=precise)
        else:
            for norm in ["attn_q_norm", "attn_k_norm"]:
                model.vector(f"{block}.{norm}.weight", head_dim, mean=2**0.5)
            model.matrix(f"{block}.attn_q", 2 * heads * head_dim, width)
            model.matrix(f"{block}.attn_k", kv_heads * head_dim, width)
            model.matrix(f"{block}.attn_v", kv_heads * head_dim, width, precise=precise)
            model.matrix(f"{block}.attn_output", width, heads * head_dim, gain=BRANCH)
        qwen3_5_ffn(model, block, width, mlp, experts, precise)
        if layer >= model.layers:
            model.matrix(f"{block}.nextn.eh_proj", width, 2 * width)
            for norm in ["enorm", "hnorm"]:
                model.vector(f"{block}.nextn.{norm}.weight", width, mean=1.0)
            model.vector(f"{block}.nextn.shared_head_norm.weight", width, **last_norm)


qwen3_5_0_8b = partial(qwen3_5, width=1024, heads=8, kv_heads=2, value_heads=16, mlp=3584, tied=True)
qwen3_5_27b = partial(qwen3_5, width=5120, heads=24, kv_heads=4, value_heads=48, mlp=17408)
qwen3_5_35b_a3b = partial(qwen3_5, width=2048, heads=16, kv_heads=2, value_heads=32, mlp=512, experts=256)

# For each: what lists its tensors, its layers, and its file types, of which the first is the default.
SHAPES: dict[str, tuple[Callable[[Model], None], int, list[str]]] = {
    "gemma-4-26b-a4b": (gemma_4_26b_a4b, 30, ["Q4_K_M", "Q8_0", "BF16"]),
    "llama-3.1-8b": (llama_3_1_8b, 32, ["BF16", "Q8_0", "Q4_K_M"]),
    "gpt-oss-20b": (gpt_oss_20b, 24, ["MXFP4", "BF16"]),
    "qwen3.5-0.8b": (qwen3_5_0_8b, 24, ["Q8_0", "Q4_K_M", "BF16"]),
    "qwen3.5-27b": (qwen3_5_27b, 64, ["Q8_0", "Q4_K_M", "BF16"]),
    "qwen3.5-35b-a3b": (qwen3_5_35b_a3b, 40, ["Q8_0", "Q4_K_M", "BF16"]),
}
