"""Writes the checkpoints of family_table.py and hybrid_table.py to tests/fixtures/families.

Each comes with what transformers computes in f32.

Needs `pip install torch transformers accelerate`.
"""

import argparse
import copy
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import family_checks
import family_table
import family_weights
import fixture_tokenizers
import hybrid_table
import hybrid_weights
import torch
import transformers
from family_entry import Family
from fixture_inputs import PASSAGE
from make_fixtures import FIXTURES, SCRIPTS, write_json
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

OUT = FIXTURES / "families"
FAMILIES = family_table.FAMILIES | hybrid_table.FAMILIES
# Each has the template in templates/ that is named as it is, up to an underscore.
TOKENIZERS: dict[str, Callable[[], Any]] = {
    "qwen3": lambda: fixture_tokenizers.qwen(["tool_call", "tool_response", "think"]),
    "qwen3_5": lambda: fixture_tokenizers.qwen(["tool_call", "tool_response", "think"], marks=True),
    "llama": fixture_tokenizers.llama,
    "gemma4": fixture_tokenizers.gemma,
}
# Far above the rounding errors of f32, so that every right implementation chooses the same experts.
LEAST_ROUTER_MARGIN = 5e-4


def write_tokenizer(name: str, folder: Path) -> Any:
    tokenizer = TOKENIZERS[name]()
    tokenizer.chat_template = (SCRIPTS / "templates" / f"{name.split('_')[0]}.jinja").read_text(encoding="utf-8")
    tokenizer.save_pretrained(folder)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "generation_config.json", {"eos_token_id": tokenizer.eos_token_id})
    return tokenizer


def published_tensors(model: Any, stacked_experts: bool = False) -> family_weights.Tensors:
    """Saving turns the names and layouts that transformers uses in memory back into the published ones."""
    with tempfile.TemporaryDirectory() as folder:
        copy.deepcopy(model).save_pretrained(folder, save_original_format=not stacked_experts)
        saved = load_file(Path(folder) / "model.safetensors")
    return {name.replace("model.language_model.", "model."): tensor for name, tensor in saved.items()}


def random_model(model_type: str, config: dict[str, Any]) -> Any:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(config)))
    family_weights.randomize(model)
    hybrid_weights.adjust(model)
    return model


def multi_token_head(model_type: str, config: dict[str, Any]) -> family_weights.Tensors:
    """transformers skips Qwen's head. Its layer and last norm are those of a model with one attention layer."""
    body = random_model(model_type, config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    tensors = published_tensors(body).items()
    head = {
        name.replace("model.", "mtp."): tensor for name, tensor in tensors if ".layers." in name or ".norm." in name
    }
    return head | hybrid_weights.head_inputs(config["hidden_size"])


def filler(shapes: dict[str, tuple[int, ...]]) -> family_weights.Tensors:
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def write_model(family: Family, text_config: dict[str, Any], folder: Path) -> Any:
    """Returns the text model, with its weights as they were before rounding."""
    model = random_model(family.model_type, text_config)
    tensors = published_tensors(model, family.stacked_experts) | filler(family.unused)
    if family.wrapper and text_config.get("mtp_num_hidden_layers"):
        tensors |= multi_token_head(family.model_type, text_config)
    tensors = {name: tensor if name.endswith(family.in_f32) else tensor.bfloat16() for name, tensor in tensors.items()}
    if family.quantization:
        tensors = family_weights.quantize(tensors, family.quantization)

    config = text_config | {"model_type": family.model_type}
    if wrapper := family.wrapper:
        prefixes = {"model": wrapper.body, "lm_head": wrapper.head, "mtp": "mtp."}
        tensors = {prefixes[name.split(".")[0]] + name.split(".", 1)[1]: tensor for name, tensor in tensors.items()}
        tensors |= filler(wrapper.others)
        config = wrapper.config | {"text_config": config}
    else:
        config["architectures"] = [type(model).__name__]
    config["torch_dtype"] = "bfloat16"
    if family.quantization:
        config["quantization_config"] = family.quantization
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return model


def load(folder: Path) -> Any:
    """Reads the checkpoint back as a user would, quantization and wrapper included."""
    config = AutoConfig.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = True
    model, report = getattr(transformers, config.architectures[0]).from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    missing = [name for name in report["missing_keys"] if not re.search("vision|visual|audio|modal", name)]
    assert not missing, f"{folder.name} lacks {missing}"
    return model


def write_expected(path: Path, model: Any, tokens: torch.Tensor) -> None:
    logprobs = family_checks.logprobs(model, tokens).tolist()
    write_json(path, {"tokens": tokens.tolist(), "logprobs": [round(value, 6) for value in logprobs]})


def router_margin(model: Any, tokens: torch.Tensor) -> float:
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    with family_checks.RouterMargin(chosen) as margin:
        family_checks.logprobs(model, tokens)
    # These routers rank sigmoids, which move by at most a quarter of what their logits do.
    return margin.least * (4 if hasattr(config, "routed_scaling_factor") else 1)


def prepare(family: Family, folder: Path) -> tuple[dict[str, Any], torch.Tensor]:
    """Starts `folder` afresh with the tokenizer. Returns the text model's config, and the passage's tokens."""
    shutil.rmtree(folder, ignore_errors=True)
    tokenizer = write_tokenizer(family.tokenizer, folder)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    return family.config | ids, torch.tensor(tokenizer.encode(PASSAGE))


def write_family(family: Family, folder: Path) -> str:
    """Returns a line on how sensitive the fixture is."""
    config, tokens = prepare(family, folder)
    for seed in itertools.count():
        torch.manual_seed(seed)
        weights = write_model(family, config, folder).state_dict()
        model = load(folder)
        if (margin := router_margin(model, tokens)) >= LEAST_ROUTER_MARGIN:
            break
    write_expected(folder / "expected.json", model, tokens)
    # Fine-tuned models come with the config as transformers saves it, which spells much of it otherwise.
    AutoConfig.from_pretrained(folder).to_json_file(folder / "config-resaved.json")
    if "short_factor" in (config.get("rope_scaling") or {}):
        # LongRoPE has another table for a context that is no longer than the original one.
        write_expected(folder / "expected-short.json", model, tokens[: config["original_max_position_embeddings"]])

    effects = family_checks.effects(family.model_type, config, weights, tokens)
    unnoticed = {name: effect for name, effect in effects.items() if not effect >= family_checks.LEAST_EFFECT}
    assert not unnoticed, f"{folder.name} would pass with these wrong: {unnoticed}"
    least = min(effects, key=effects.__getitem__)
    return f"{len(effects)} mistakes, the least ({least}) off by {effects[least]:.3f}; router margin {margin:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=FAMILIES, metavar="NAME", help="the entries to write (default: all)"
    )
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    for name in parser.parse_args().names:
        print(f"{name}: {write_family(FAMILIES[name], OUT / name)}", flush=True)


if __name__ == "__main__":
    main()
