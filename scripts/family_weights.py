"""Random weights under which every part of a model matters, and the quantized forms in which models are published."""

import re
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]

# Scores of this spread give each row a few keys that hold most of its attention.
SCORE_SPREAD = 2.0
LOGIT_SPREAD = 1.5
# The magnitudes that four bits stand for. The highest bit is the sign.
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3_LARGEST = 448
FINAL_NORMS = ["norm", "norm_f", "embedding_norm"]


def randomize(model: Any) -> None:
    """The usual initialization gives flat attention, equal gains and zero biases, under which mistakes would pass."""
    config, attention = model.config, next(module for module in model.modules() if hasattr(module, "scaling"))
    final_norm = next(f"model.{name}.weight" for name in FINAL_NORMS if hasattr(model.model, name))
    embedding_scale = float(
        getattr(model.get_input_embeddings(), "embed_scale", getattr(config, "embedding_multiplier", 1))
    )
    head_std = 1 / embedding_scale if config.tie_word_embeddings else config.hidden_size**-0.5
    final_gain = LOGIT_SPREAD * getattr(config, "logits_scaling", 1) / (head_std * config.hidden_size**0.5)
    peak = (SCORE_SPREAD / (attention.scaling * attention.head_dim**0.5)) ** 0.5
    # Gemma 3 and Qwen3.5 store a gain less one, and so start their norms at zero.
    gain_offset = 1 - model.get_parameter(final_norm)[0].item()
    has_qk_norms = hasattr(attention, "q_norm") or hasattr(attention, "q_layernorm")
    clamped = hasattr(config, "swiglu_limit")

    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        noise = torch.randn_like(weight)
        if name == final_norm:
            # Mixed signs keep a tied head from predicting the token that it has just read.
            value = final_gain * noise - gain_offset
        elif re.search("embed_tokens|embeddings", name):
            value = noise / embedding_scale
        elif name.endswith("sinks"):
            value = 4 + noise
        elif name.endswith("bias"):
            value = 0.3 * noise
        elif name.endswith("layer_scalar"):
            value = 0.6 + 0.3 * torch.rand_like(weight)
        elif weight.dim() == 1:
            ends_branch = hasattr(model.model.layers[0], "post_feedforward_layernorm") and "post_" in name
            gain = peak if re.search("[qk]_(layer)?norm", name) else 0.5 if ends_branch else 1
            value = gain * (1 + 0.2 * noise) - gain_offset
        elif clamped and "experts" in name:
            # Some gates must reach the limit. These matrices are stored with their inputs first.
            value = (3.5 if "gate_up" in name else 0.08) * noise / weight.shape[1] ** 0.5
        elif name.endswith("router.proj.weight"):
            # Gemma 4 divides the router's input by the root of its width.
            value = 2 * noise
        elif re.search(r"router|mlp\.gate\.", name):
            value = 2 * noise / weight.shape[-1] ** 0.5
        else:
            is_query_or_key = re.search("(q|k|qkv)_proj", name) and not has_qk_norms
            value = (peak if is_query_or_key else 1) * noise / weight.shape[-1] ** 0.5
        weight.copy_(value)


def mxfp4(name: str, weight: torch.Tensor) -> Tensors:
    """Blocks of 32 inputs, two to a byte with the first in the low bits, and a power of two for each block."""
    blocks = weight.float().transpose(1, 2).unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / E2M1[-1]).log2().round()
    scaled = blocks / exponents.exp2()[..., None]
    codes = ((scaled.abs()[..., None] - E2M1).abs().argmin(-1) + 8 * (scaled < 0)).to(torch.uint8)
    return {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": (exponents + 127).byte()}


def fp8(name: str, weight: torch.Tensor, block: list[int] | None) -> Tensors:
    """One scale for each block, or for the whole matrix. Scales are set apart, so that a wrong one fails the check."""
    rows, columns = block or weight.shape
    largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = (largest / E4M3_LARGEST * (1.1 + 3 * torch.rand_like(largest))).to(
        torch.float32 if block else weight.dtype
    )
    each = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    stored = {name: (weight.float() / each).to(torch.float8_e4m3fn)}
    if block:
        return stored | {f"{name}_scale_inv": scales}
    activations = torch.tensor(0.02, dtype=weight.dtype)
    return stored | {f"{name}_scale_inv": scales.squeeze(), name.replace(".weight", ".activation_scale"): activations}


def quantize(tensors: Tensors, config: dict[str, Any]) -> Tensors:
    """`config` is the checkpoint's `quantization_config`."""
    stored: Tensors = {}
    for name, weight in tensors.items():
        if config["quant_method"] == "mxfp4" and re.search(r"experts\.\w+_proj$", name):
            stored |= mxfp4(name, weight)
        elif config["quant_method"] == "fp8" and re.search(r"_proj(_qkv|_z)?\.weight$", name):
            stored |= fp8(name, weight, config["weight_block_size"])
        else:
            stored[name] = weight
    return stored
