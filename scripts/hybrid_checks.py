"""The mistakes that an engine can make in a recurrent hybrid, for family_checks.py to make in the reference."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from transformers import DynamicCache

# Where the tests' first and third chunk of the passage end.
EARLY, LATE = 100, 300
# Its sigmoid is 1.
WIDE_OPEN = 30.0
# Its SiLU is 1.
SILU_OF_ONE = 1.2785

Mistake = AbstractContextManager[Any]


@contextmanager
def changed_output(module: Any, change: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """`change` takes the module's input and output."""

    def hook(_: Any, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
        return change(args[0] if args else kwargs["hidden_states"], output)

    with module.register_forward_hook(hook, with_kwargs=True):
        yield


def lost(config: Any, mixer: Any, part: str, position: int, seen_from: int) -> Mistake:
    """One layer loses a part of its state at `position`.

    Its outputs before `seen_from` stay right, so that no other layer carries the mistake there.
    """

    def change(inputs: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        def rest(factor: float) -> torch.Tensor:
            cache = DynamicCache(config=config)
            mixer.forward(inputs[:, :position], cache=cache)
            getattr(cache, f"get_{part}_state")(mixer.layer_idx, state_idx=0).mul_(factor)
            return mixer.forward(inputs[:, position:], cache=cache)[:, seen_from - position :]

        # Otherwise the cut itself could be what the check sees.
        torch.testing.assert_close(rest(1), right[:, seen_from:], atol=1e-4, rtol=0)
        return torch.cat([right[:, :seen_from], rest(0)], dim=1)

    return changed_output(mixer, change)


class TiledHeads(torch.overrides.TorchFunctionMode):
    """Value head `h` reads key head `h % key_heads`, which is right only for DeltaNet in a GGUF file."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.repeat_interleave:
            return torch.cat([args[0]] * args[1], dim=kwargs["dim"])
        return func(*args, **(kwargs or {}))


def constant(module: Any, value: float, columns: Any = slice(None)) -> Mistake:
    def change(_: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        output[..., columns] = value
        return output

    return changed_output(module, change)


def recurrent_mistakes(config: Any, mixer: Any) -> Iterator[tuple[str, Mistake]]:
    convolution = mixer.conv1d if hasattr(mixer, "conv1d") else mixer.conv
    yield "taps reversed", mock.patch.dict(convolution._parameters, weight=convolution.weight.flip(-1))
    for position in (EARLY, LATE):
        yield f"convolution history lost at {position}", lost(config, mixer, "conv", position, position)
    if not hasattr(mixer, "A_log"):
        yield "no gate", constant(mixer.in_proj, 1.0, slice(config.hidden_size, 2 * config.hidden_size))
        return
    yield f"state lost at {EARLY}, seen from {LATE}", lost(config, mixer, "recurrent", EARLY, LATE)
    yield "no epsilon", mock.patch.object(mixer.norm, "variance_epsilon", 0.0)
    if hasattr(mixer, "in_proj_z"):
        yield "no gate", constant(mixer.in_proj_z, SILU_OF_ONE)
        yield "no beta", constant(mixer.in_proj_b, WIDE_OPEN)
        yield "constant step", constant(mixer.in_proj_a, 0.0)
        return
    yield "no gate", constant(mixer.in_proj, SILU_OF_ONE, slice(mixer.intermediate_size))
    yield "constant step", constant(mixer.in_proj, 0.0, slice(-mixer.num_heads, None))
    yield "a norm for each head", mock.patch.object(mixer.norm, "group_size", mixer.head_dim)
    if mixer.n_groups > 1:
        yield "one norm for all groups", mock.patch.object(mixer.norm, "group_size", mixer.intermediate_size)


def mistakes(model: Any) -> Iterator[tuple[str, Mistake]]:
    """Each holds inside a `with` block. There are none for a model without recurrent layers."""
    config = model.config
    for name, module in model.named_modules():
        if hasattr(module, "conv_kernel_size"):
            yield from ((f"{name}: {what}", mistake) for what, mistake in recurrent_mistakes(config, module))
        elif name.endswith("shared_expert_gate"):
            yield f"{name}: no gate", constant(module, WIDE_OPEN)
        elif name.endswith("q_proj") and config.model_type.startswith("qwen3_5"):
            is_gate = torch.arange(module.out_features) // config.head_dim % 2 == 1
            yield f"{name}: no gate", constant(module, WIDE_OPEN, is_gate)
    if getattr(config, "linear_num_key_heads", getattr(config, "n_groups", 1)) > 1:
        yield "head order", TiledHeads()
