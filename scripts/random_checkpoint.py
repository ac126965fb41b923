"""Writes a checkpoint of Llama-3.2-3B's shape with random weights, for measuring speed where nothing can be downloaded.

Needs `pip install torch safetensors`. The weights are drawn on the GPU if there is one.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

FIXTURE = Path(__file__).parent.parent / "tests" / "fixtures" / "llama"
WIDTH, MLP, VOCABULARY = 3072, 8192, 128_256
QUERY_HEADS, KV_HEADS, HEAD_DIM = 24, 8, 128


def read_json(name: str) -> Any:
    return json.loads((FIXTURE / name).read_text(encoding="utf-8"))


def config(layers: int) -> Any:
    small = read_json("config.json")
    return small | {
        "attention_bias": False,
        "head_dim": HEAD_DIM,
        "hidden_size": WIDTH,
        "intermediate_size": MLP,
        "max_position_embeddings": 131_072,
        "num_attention_heads": QUERY_HEADS,
        "num_hidden_layers": layers,
        "num_key_value_heads": KV_HEADS,
        "rope_scaling": small["rope_scaling"] | {"factor": 32.0, "original_max_position_embeddings": 8192},
        "vocab_size": VOCABULARY,
    }


def tokenizer() -> Any:
    """The tests' small tokenizer, with a made-up word for each further id, so that any reply can be spelled."""
    pipeline = read_json("tokenizer.json")
    vocabulary = pipeline["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in pipeline["added_tokens"]}
    vocabulary |= {f"Ġw{token}": token for token in range(len(vocabulary), VOCABULARY)}
    return pipeline


def shapes(layers: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "embed_tokens", (VOCABULARY, WIDTH)
    yield "norm", (WIDTH,)
    modules = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (QUERY_HEADS * HEAD_DIM, WIDTH),
        "self_attn.k_proj": (KV_HEADS * HEAD_DIM, WIDTH),
        "self_attn.v_proj": (KV_HEADS * HEAD_DIM, WIDTH),
        "self_attn.o_proj": (WIDTH, QUERY_HEADS * HEAD_DIM),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (MLP, WIDTH),
        "mlp.up_proj": (MLP, WIDTH),
        "mlp.down_proj": (WIDTH, MLP),
    }
    for layer in range(layers):
        for module, shape in modules.items():
            yield f"layers.{layer}.{module}", shape


def write_drafter(folder: Path, target_layers: int) -> None:
    """A DSpark drafter for it in DeepSpec's layout, with the sizes of the published ones."""
    layers, rank = 5, 256
    own = {"architectures": ["Qwen3DSparkModel"], "block_size": 7, "mask_token_id": 0, "markov_rank": rank}
    own |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    own |= {"target_layer_ids": [tap * target_layers // layers - 1 for tap in range(layers)]}
    modules = {name: shape for name, shape in shapes(layers) if name != "embed_tokens"}
    modules |= {f"layers.{layer}.self_attn.{head}_norm": (HEAD_DIM,) for layer in range(layers) for head in "qk"}
    modules |= {f"markov_head.markov_w{half}": (VOCABULARY, rank) for half in [1, 2]}
    modules |= {"fc": (WIDTH, layers * WIDTH), "hidden_norm": (WIDTH,), "confidence_head.proj": (1, WIDTH + rank)}
    tensors = {f"{name}.weight": weight(shape) for name, shape in modules.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config(layers) | own, indent=2), encoding="utf-8")
    save_file(tensors | {"confidence_head.proj.bias": weight((1,))}, folder / "model.safetensors")


def weight(shape: tuple[int, ...]) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=0.02).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write it; it takes 6.4 GB")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--drafter", type=Path, help="where to write a drafter for it, which takes 1.2 GB")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "config.json").write_text(json.dumps(config(args.layers), indent=2), encoding="utf-8")
    (args.folder / "tokenizer.json").write_text(json.dumps(tokenizer()), encoding="utf-8")
    for name in ["tokenizer_config.json", "generation_config.json"]:
        shutil.copyfile(FIXTURE / name, args.folder / name)
    torch.manual_seed(0)
    tensors = {f"model.{name}.weight": weight(shape) for name, shape in shapes(args.layers)}
    save_file(tensors, args.folder / "model.safetensors", metadata={"format": "pt"})
    if args.drafter:
        write_drafter(args.drafter, args.layers)


if __name__ == "__main__":
    main()
