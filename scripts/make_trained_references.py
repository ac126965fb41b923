"""Writes tests/fixtures/trained: the tokens of transformers for each published model, and its f32 log-probabilities.

Needs `pip install torch transformers`, and downloads the models that the Hugging Face cache lacks.
"""

import argparse
from typing import Any

import torch
from family_checks import logprobs
from fixture_inputs import PASSAGE, TEXTS
from make_fixtures import FIXTURES, write_json
from transformers import AutoModelForCausalLM, AutoTokenizer

OUT = FIXTURES / "trained"
MODELS = ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]


def compute_in_f32(module: torch.nn.Module) -> None:
    """Widens the module's own weights only while it runs, since a whole model in f32 would take twice the memory."""
    stored = [(weight, weight.data) for weight in module.parameters(recurse=False)]

    def widen(*_: Any) -> None:
        for weight, data in stored:
            weight.data = data.float()

    def narrow(*_: Any) -> None:
        for weight, data in stored:
            weight.data = data

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(narrow)


def reference(name: str) -> dict[str, Any]:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", experts_implementation="eager")
    model.apply(compute_in_f32)
    tokens = tokenizer.encode(PASSAGE)
    return {
        "model": name,
        "parameters": model.num_parameters(),
        "tokens": tokens,
        "logprobs": [round(value, 6) for value in logprobs(model, torch.tensor(tokens)).tolist()],
        "texts": [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help="which to run (default: all)")
    torch.set_grad_enabled(False)
    OUT.mkdir(exist_ok=True)
    for name in parser.parse_args().models:
        write_json(OUT / f"{name.split('/')[-1].lower()}.json", reference(name))


if __name__ == "__main__":
    main()
