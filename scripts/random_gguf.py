"""Writes a GGUF file of a published model's shape with random weights, so that engines can be timed on one file.

Needs `pip install numpy`. Each layer adds little to a token's embedding, so that the routers tell tokens apart to the
last layer and spread them over all experts. The tokenizer is the tests' small one, with made-up words for further ids.
"""

import argparse
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf_writer
from gguf_writer import Tensor

TOKENIZER = Path(__file__).parent.parent / "tests" / "fixtures" / "qwen3"
FILE_TYPES = {"BF16": 32, "Q8_0": 7, "Q4_K_M": 15, "MXFP4": 38}
# The size of what a branch adds, beside an embedding of size 1.
BRANCH = 0.1


@dataclass
class Model:
    file_type: str
    layers: int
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


# For each: what lists its tensors, its layers, and its file types.
SHAPES = {
    "gemma-4-26b-a4b": (gemma_4_26b_a4b, 30, ["Q4_K_M", "Q8_0", "BF16"]),
    "gpt-oss-20b": (gpt_oss_20b, 24, ["MXFP4", "BF16"]),
}


def tokenizer(size: int) -> dict[str, Any]:
    normal, control, user_defined = 1, 3, 4
    pipeline = json.loads((TOKENIZER / "tokenizer.json").read_text(encoding="utf-8"))
    ids = pipeline["model"]["vocab"]
    tokens = dict.fromkeys(sorted(ids, key=ids.get), normal)
    tokens |= {token["content"]: control if token["special"] else user_defined for token in pipeline["added_tokens"]}
    tokens |= {f"Ġw{token}": normal for token in range(len(tokens), size)}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": list(tokens),
        "tokenizer.ggml.token_type": list(tokens.values()),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in pipeline["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": list(tokens).index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": (TOKENIZER / "chat_template.jinja").read_text(encoding="utf-8"),
    }


def metadata(model: Model) -> dict[str, Any]:
    general = {"architecture": model.architecture, "file_type": FILE_TYPES[model.file_type], "quantization_version": 2}
    settings = model.settings | {"block_count": model.layers}
    return (
        {f"general.{key}": value for key, value in general.items()}
        | {f"{model.architecture}.{key}": value for key, value in settings.items()}
        | tokenizer(model.tensors[0].shape[0])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("file", type=Path, help="where to write it")
    parser.add_argument("--type", choices=FILE_TYPES, help="default: Q4_K_M for Gemma 4, MXFP4 for gpt-oss")
    parser.add_argument("--layers", type=int, help="default: as published")
    args = parser.parse_args()
    build, layers, file_types = SHAPES[args.shape]
    if args.type and args.type not in file_types:
        parser.error(f"--type must be one of {', '.join(file_types)} for {args.shape}")
    if args.layers is not None and args.layers < 2:
        parser.error("--layers must be at least 2, for a layer with a window and one without")

    model = Model(args.type or file_types[0], args.layers or layers)
    build(model)
    gguf_writer.write(args.file, metadata(model), model.tensors, model.given)
    print(f"{args.file}: {args.file.stat().st_size / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
