"""Writes tests/fixtures/gguf with llama.cpp's converter and quantizer, and what transformers computes from it.

Needs `pip install torch transformers gguf sentencepiece`, and a llama.cpp folder in which llama-quantize is built.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from make_fixtures import FIXTURES, Fixture, expected, fixtures, write_checkpoint, write_json
from transformers import AutoModelForCausalLM

OUT = FIXTURES / "gguf"
BLOCK_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
BLOCK_TYPES += ["IQ4_NL", "IQ4_XS", "MXFP4", "Q3_K", "Q2_K", "IQ3_S"]

# The converter knows a tokenizer by the tokens of a sample text, and these tiny ones are not on its list. It also takes
# a dense Nemotron-H for one with experts, unless it reads config.json without the defaults that transformers adds.
CONVERTER = """
import json, pathlib, runpy, sys
sys.path.insert(0, sys.argv.pop(1))
from conversion.base import ModelBase, TextModel
pre = sys.argv.pop(1)
TextModel.get_vocab_base_pre = lambda *_: pre
if sys.argv.pop(1) == "unmerged":
    from conversion.qwen import Qwen3_5TextModel
    Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
config = json.loads(pathlib.Path(sys.argv[1], "config.json").read_text())
if config["model_type"] == "nemotron_h" and "n_routed_experts" not in config:
    ModelBase.load_hparams = staticmethod(lambda *_, **__: dict(config))
runpy.run_path(sys.path[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def convert(llama_cpp: Path, folder: Path, pre: str, kind: str, out: Path, unmerged: bool = False) -> None:
    options = ["unmerged" if unmerged else "merged", str(folder)]
    options += ["--outtype", kind, "--outfile", str(out), "--model-name", "fixture"]
    subprocess.run([sys.executable, "-c", CONVERTER, str(llama_cpp), pre, *options], check=True)


def quantize(llama_cpp: Path, source: Path, kind: str, others: dict[str, str], out: Path) -> None:
    options = [part for name, other in others.items() for part in ("--tensor-type", f"{name}={other}")]
    subprocess.run([llama_cpp / "build/bin/llama-quantize", *options, source, out, kind], check=True)


def write_expected(folder: Path, file: Path) -> None:
    """Gives the checkpoint in `folder` the weights that the gguf package reads from `file`."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, model.config.num_hidden_layers)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name, weight in model.named_parameters():
        tensor = tensors[str(names.get_name(name, try_suffixes=(".weight", ".bias")))]
        weight.data = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).reshape(weight.shape)
    with tempfile.TemporaryDirectory() as restored:
        shutil.copytree(folder, restored, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*"))
        model.save_pretrained(restored)
        found = expected(restored)
    write_json(file.with_suffix(".json"), {key: found[key] for key in ("tokens", "logprobs")})


def write_blocks() -> None:
    """Random bytes reach codes and factors that no quantizer chose."""
    rng, blocks = np.random.default_rng(0), {}
    for name in BLOCK_TYPES:
        kind = gguf.GGMLQuantizationType[name]
        size, length = gguf.GGML_QUANT_SIZES[kind]
        while True:
            stored = rng.integers(0, 256, length * max(1, 64 // size), dtype=np.uint8)
            if np.isfinite(values := gguf.dequantize(stored, kind)).all():
                break
        blocks[name] = {"id": kind.value, "bytes": stored.tolist(), "bits": values.view(np.uint32).tolist()}

    # What random bytes miss: every exponent of MXFP4, and every point of IQ3_S's grid. Hashes keep the file small.
    exponents = np.array([[exponent, *range(0, 256, 17)] for exponent in range(256)], dtype=np.uint8)
    points = np.zeros((8, 110), dtype=np.uint8)
    points[:, 1] = 0x3C  # A scale of 1.
    points[:, 2:66] = (np.arange(512) % 256).reshape(8, 64)
    points[4:, 66:74] = 0xFF
    for name, stored in [("MXFP4", exponents), ("IQ3_S", points)]:
        with np.errstate(over="ignore"):
            values = gguf.dequantize(stored, gguf.GGMLQuantizationType[name])
        blocks[name]["sweep"] = {"bytes": stored.ravel().tolist(), "sha256": hashlib.sha256(values.data).hexdigest()}
    write_json(OUT / "blocks.json", blocks)


def wide_qwen3() -> Fixture:
    """The K types need rows of 256."""
    fixture = next(fixture for fixture in fixtures() if fixture.family == "qwen3")
    fixture.config |= {"hidden_size": 256, "head_dim": 64, "intermediate_size": 64, "tie_word_embeddings": True}
    return fixture


def write_files(llama_cpp: Path, work: Path) -> None:
    convert(llama_cpp, FIXTURES / "llama", "llama-bpe", "bf16", OUT / "llama-BF16.gguf")

    # Without a tokenizer.model, the converter takes only the tokens that this file lists as special.
    mistral = Path(shutil.copytree(FIXTURES / "mistral", work / "mistral"))
    config = json.loads((mistral / "tokenizer_config.json").read_text(encoding="utf-8"))
    write_json(mistral / "tokenizer_config.json", config | {"extra_special_tokens": ["[INST]", "[/INST]"]})
    convert(llama_cpp, mistral, "default", "f32", OUT / "mistral-F32.gguf")

    write_checkpoint(wide_qwen3(), work / "qwen3")
    # Q4_K_M brings Q4_K and Q6_K itself, and Q5_0 and Q8_0 for the narrow rows.
    more_types = {"0.attn_k": "q5_k", "1.ffn_gate": "q4_1", "1.ffn_up": "q4_1", "1.attn_output": "q5_1"}
    for folder, kind, others in [
        (FIXTURES / "qwen2", "Q4_0", {"token_embd": "f16"}),
        (work / "qwen3", "Q4_K_M", more_types),
    ]:
        out = OUT / f"{folder.name}-{kind}.gguf"
        convert(llama_cpp, folder, "qwen2", "f16", work / "whole.gguf")
        quantize(llama_cpp, work / "whole.gguf", kind, others, out)
        write_expected(folder, out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    llama_cpp = parser.parse_args().llama_cpp.resolve()
    OUT.mkdir(exist_ok=True)
    write_blocks()
    with tempfile.TemporaryDirectory() as work:
        write_files(llama_cpp, Path(work))


if __name__ == "__main__":
    main()
