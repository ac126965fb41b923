"""Writes a GGUF file of a published model's shape with random weights, so that engines can be timed on one file.

Needs `pip install numpy`. Each layer adds little to a token's embedding, so that the routers tell tokens apart to the
last layer and spread them over all experts. The tokenizer is the tests' small one, with made-up words for further ids.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf_writer
from random_shapes import SHAPES, Model

TOKENIZER = Path(__file__).parent.parent / "tests" / "fixtures" / "qwen3"
FILE_TYPES = {"BF16": 32, "Q8_0": 7, "Q4_K_M": 15, "MXFP4": 38}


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
    settings = model.settings | {"block_count": model.layers + model.mtp_layers}
    return (
        {f"general.{key}": value for key, value in general.items()}
        | {f"{model.architecture}.{key}": value for key, value in settings.items()}
        | tokenizer(model.tensors[0].shape[0])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("file", type=Path, help="where to write it")
    parser.add_argument(
        "--type", choices=FILE_TYPES, help="default: Q4_K_M for Gemma, MXFP4 for gpt-oss, BF16 for Llama, else Q8_0"
    )
    parser.add_argument("--layers", type=int, help="default: as published")
    parser.add_argument("--mtp", action="store_true", help="add Qwen3.5's multi-token head, whose drafts are random")
    args = parser.parse_args()
    build, layers, file_types = SHAPES[args.shape]
    if args.type and args.type not in file_types:
        parser.error(f"--type must be one of {', '.join(file_types)} for {args.shape}")
    is_qwen = args.shape.startswith("qwen")
    least_layers = 4 if is_qwen else 2
    if args.layers is not None and args.layers < least_layers:
        parser.error(f"--layers must be at least {least_layers} for {args.shape}, for a layer of each kind")
    if args.mtp and not is_qwen:
        parser.error(f"--mtp needs a shape with a multi-token head, which {args.shape} lacks")

    model = Model(args.type or file_types[0], args.layers or layers, mtp_layers=int(args.mtp))
    build(model)
    gguf_writer.write(args.file, metadata(model), model.tensors, model.given)
    print(f"{args.file}: {args.file.stat().st_size / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
