"""Writes tests/fixtures/gguf/families from the checkpoints' entries, with llama.cpp's converter and quantizer.

NAME.gguf has the weights of the checkpoint NAME, whose expected.json serves for both. NAME-TYPE.gguf is quantized, and
NAME-TYPE.json is what transformers computes from its weights. Needs what make_gguf_fixtures.py needs, and accelerate.
"""

import argparse
import dataclasses
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import family_table
import gguf
import hybrid_table
import make_family_fixtures as checkpoints
import torch
from family_entry import Family, Quantized
from make_family_fixtures import FAMILIES
from make_fixtures import FIXTURES, write_json
from make_gguf_fixtures import convert, quantize
from safetensors.torch import load_file, save_file

OUT = FIXTURES / "gguf" / "families"
# llama.cpp's names for the pre-tokenizers of the tiny tokenizers.
PRE_TOKENIZERS = {"qwen3": "qwen2", "qwen3_5": "qwen35", "llama": "llama-bpe", "gemma4": "gemma4"}


def convert_family(llama_cpp: Path, family: Family, folder: Path, kind: str, out: Path, unmerged: bool = False) -> None:
    with tempfile.TemporaryDirectory() as work:
        copy = Path(shutil.copytree(folder, work, dirs_exist_ok=True))
        if family.model_type == "phi3":
            # The converter tells Phi-4 from Phi-3, which has a tokenizer.model, by this class.
            config = json.loads((copy / "tokenizer_config.json").read_text(encoding="utf-8"))
            write_json(copy / "tokenizer_config.json", config | {"tokenizer_class": "GPT2Tokenizer"})
        convert(llama_cpp, copy, PRE_TOKENIZERS[family.tokenizer], kind, out, unmerged)


def restore(llama_cpp: Path, family: Family, folder: Path, file: Path, unmerged: bool) -> None:
    """Gives the checkpoint in `folder` the weights that the gguf package reads from the quantized tensors of `file`.

    The converter renames, splits, stacks and permutes. Converting a checkpoint whose every weight is its own number
    shows where each one went, whatever the family.
    """
    path, numbered = folder / "model.safetensors", folder.with_suffix(".numbered.gguf")
    stored = load_file(path)
    floats = {name: tensor for name, tensor in stored.items() if tensor.is_floating_point()}
    weights = torch.cat([tensor.float().flatten() for tensor in floats.values()])

    def save(values: torch.Tensor) -> None:
        parts = zip(floats.items(), values.split([tensor.numel() for tensor in floats.values()]), strict=True)
        save_file(stored | {name: part.reshape(tensor.shape).clone() for (name, tensor), part in parts}, path)

    save(torch.arange(len(weights), dtype=torch.float32))
    convert_family(llama_cpp, family, folder, "f32", numbered, unmerged)
    numbers = {tensor.name: tensor for tensor in gguf.GGUFReader(numbered).tensors}
    for tensor in gguf.GGUFReader(file).tensors:
        if tensor.tensor_type != numbers[tensor.name].tensor_type:
            values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            weights[torch.tensor(numbers[tensor.name].data).flatten().long()] = values.flatten()
    save(weights)


def write_quantized(llama_cpp: Path, entry: Quantized, out: Path, work: Path) -> None:
    family = dataclasses.replace(FAMILIES[entry.family], config=FAMILIES[entry.family].config | entry.config)
    if family.wrapper and entry.config:
        # The wrapper's tensors have the other width, and the converter leaves them out anyway.
        family.wrapper = dataclasses.replace(family.wrapper, others={})
    folder, whole = work / "checkpoint", work / "whole.gguf"
    config, tokens = checkpoints.prepare(family, folder)
    for seed in itertools.count():
        torch.manual_seed(seed)
        checkpoints.write_model(family, config, folder)
        convert_family(llama_cpp, family, folder, "bf16", whole, entry.unmerged)
        quantize(llama_cpp, whole, entry.preset, entry.types, out)
        restore(llama_cpp, family, folder, out, entry.unmerged)
        model = checkpoints.load(folder)
        if checkpoints.router_margin(model, tokens) >= checkpoints.LEAST_ROUTER_MARGIN:
            break
    checkpoints.write_expected(out.with_suffix(".json"), model, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("names", nargs="*", default=FAMILIES, metavar="NAME", help="which to write (default: all)")
    arguments = parser.parse_args()
    llama_cpp = arguments.llama_cpp.resolve()
    torch.set_grad_enabled(False)
    OUT.mkdir(exist_ok=True)
    for name in arguments.names:
        if not FAMILIES[name].no_gguf:
            convert_family(llama_cpp, FAMILIES[name], checkpoints.OUT / name, "bf16", OUT / f"{name}.gguf")
    for entry in family_table.QUANTIZED + hybrid_table.QUANTIZED:
        if entry.family in arguments.names:
            with tempfile.TemporaryDirectory() as work:
                write_quantized(llama_cpp, entry, OUT / f"{entry.family}-{entry.preset}.gguf", Path(work))


if __name__ == "__main__":
    main()
