"""Checks that a fixture can tell a right implementation from a wrong one, by making the reference wrong."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import hybrid_checks
import torch
from transformers import AutoConfig, AutoModelForCausalLM

# Five times what the tests allow in f32.
LEAST_EFFECT = 5e-3
EPSILONS = {"rms_norm_eps", "norm_eps", "layer_norm_epsilon"}
SWITCHES = {"norm_topk_prob", "truncate", "use_sliding_window"}
COUNTS = {"sliding_window", "num_experts_per_tok", "top_k_experts"}


def logprobs(model: Any, tokens: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor:
    """Of each token after the first."""
    inputs = tokens[None, :-1]
    # Without a mask, transformers takes a gap in the positions for the start of another sequence.
    logits = model(input_ids=inputs, attention_mask=torch.ones_like(inputs), position_ids=positions).logits[0]
    return logits.double().log_softmax(-1).gather(1, tokens[1:, None]).flatten()


class RouterMargin(torch.overrides.TorchFunctionMode):
    """Finds the least gap between the logits of the last expert chosen and the first one left out."""

    def __init__(self, chosen: int | None) -> None:
        super().__init__()
        self.chosen, self.least = chosen, math.inf

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Nemotron also ranks groups of experts, of which it has but one.
        if func in (torch.topk, torch.Tensor.topk) and result.indices.shape[-1] == self.chosen:
            scores, chosen = args[0], result.indices.shape[-1]
            ranked = (scores.log() if scores.min() >= 0 else scores).sort(descending=True).values
            self.least = min(self.least, (ranked[..., chosen - 1] - ranked[..., chosen]).min().item())
        return result


def wrong_configs(config: dict[str, Any], passage: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each number off by a tenth, each count off by one, and each switch turned, one at a time."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{name}", config | {key: wrong}) for name, wrong in wrong_configs(value, passage))
        elif key in EPSILONS:
            yield key, config | dict.fromkeys(EPSILONS & config.keys(), 0.0)
        elif key in SWITCHES and not (key == "use_sliding_window" and "layer_types" in config):
            yield key, config | {key: not value}
        elif key in COUNTS and value and value < passage:
            yield from ((f"{key} {step:+}", config | {key: value + step}) for step in (-1, 1))
        elif isinstance(value, float) and not key.startswith(("beta_", "partial_rotary", "block_ffn")):
            # YaRN rounds what it derives from a beta, and the others set the lengths of tables and matrices.
            yield key, config | {key: 1.1 * value}


def wrong_weight(name: str, weight: torch.Tensor) -> torch.Tensor:
    """As if a sink, bias, gain or scale were left out, or each expert or row were taken for its neighbour."""
    if name.endswith("sinks"):
        return torch.full_like(weight, -1e4)
    if weight.dim() > 1:
        return weight.roll(1, 0)
    return torch.zeros_like(weight) if name.endswith("bias") else weight.mean().round().expand_as(weight)


def effects(model_type: str, config: dict[str, Any], weights: Any, tokens: torch.Tensor) -> dict[str, float]:
    """The largest change of a log-probability under each mistake."""

    def build(fields: dict[str, Any]) -> Any:
        parsed = AutoConfig.for_model(model_type, **copy.deepcopy(fields))
        model = AutoModelForCausalLM.from_config(parsed, attn_implementation="eager", experts_implementation="eager")
        model.load_state_dict(weights)
        return model.eval()

    model = build(config)
    right = logprobs(model, tokens)
    results = {name: logprobs(build(wrong), tokens) for name, wrong in wrong_configs(config, len(tokens))}
    if config.get("position_embedding_type") != "nope" and model_type != "nemotron_h":
        positions = torch.arange(len(tokens) - 1)[None]
        results["positions"] = logprobs(model, tokens, positions + (positions >= 100))
    for name, mistake in hybrid_checks.mistakes(model):
        with mistake:
            results[name] = logprobs(model, tokens)
    for name, weight in model.state_dict().items():
        if weight.dim() != 2 or name.endswith("bias"):
            weight.copy_(wrong_weight(name, weight))
            results[name] = logprobs(model, tokens)
            weight.copy_(weights[name])
    return {name: (wrong - right).abs().max().item() for name, wrong in results.items()}
