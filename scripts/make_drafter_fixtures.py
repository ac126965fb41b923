"""Writes small random drafters for the tests' Qwen3, and what their reference packages compute from them in f32.

Needs `pip install speculators==0.9.0` and `pip install --no-deps dflash==0.1.0`. It rewrites tests/fixtures/drafters.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import drafter_reference as reference
import torch
from dflash.model import DFlashDraftModel, extract_context_feature
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3Config

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
FOLDER = FIXTURES / "drafters"
# The block straddles two pages.
ANCHOR = 62
MASK = 509
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
LAYERS |= {"intermediate_size": 48, "max_position_embeddings": 4096}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}


def randomize(drafter: Any) -> Any:
    """Gives it weights that are exact in bf16, and large enough for every part to matter."""
    for name, weight in drafter.named_parameters():
        if weight.requires_grad:
            values = torch.randn(weight.shape)
            scaled = 1 + 0.2 * values if "norm" in name else values * weight.shape[-1] ** -0.5
            weight.data = (4 * scaled if "markov_w1" in name else scaled).bfloat16().float()
    return drafter.eval()


def expect(name: str, tokens: torch.Tensor, logits: torch.Tensor, draft: list[int], confidences: list[float]) -> None:
    # Every fourth column shows an error as well as all would.
    rounded = [[round(logit, 5) for logit in row] for row in logits[:, ::4].tolist()]
    expected = {"tokens": tokens[: ANCHOR + 1].tolist(), "logits": rounded, "draft": draft, "confidences": confidences}
    (FOLDER / name / "expected.json").write_text(json.dumps(expected), encoding="utf-8")


def with_speculators(name: str, drafter: Any, target: Any, tokens: torch.Tensor) -> None:
    states = reference.features(randomize(drafter), target, tokens)
    hidden, logits = reference.blocks(drafter, tokens, states, range(ANCHOR, ANCHOR + 1))
    draft = reference.chain(drafter, int(tokens[ANCHOR]), hidden[0], logits[0])
    drafter.bfloat16().save_pretrained(FOLDER / name)
    expect(name, tokens, logits[0], *draft)


def as_deepspec(name: str, drafter: Any) -> None:
    """DeepSpec has no package. Its modules are those of speculators, under another config and with the target's copies."""
    config = drafter.config.transformer_layer_config.to_diff_dict() | {
        "architectures": ["Qwen3DSparkModel"],
        "num_target_layers": 2,
        "target_layer_ids": [layer - 1 for layer in drafter.target_layer_ids],
    }
    own = ["block_size", "mask_token_id", "markov_rank", "markov_head_type"]
    config |= {
        key: getattr(drafter.config, key) for key in [*own, "enable_confidence_head", "confidence_head_with_markov"]
    }
    (FOLDER / name / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    tensors = {key: value for key, value in drafter.state_dict().items() if not key.startswith("verifier")}
    save_file(tensors, FOLDER / name / "model.safetensors")


def with_dflash(name: str, target: Any, tokens: torch.Tensor) -> None:
    own = {"target_layer_ids": [-1, 0], "mask_token_id": MASK}
    sizes = {"vocab_size": target.config.vocab_size, "hidden_size": target.config.hidden_size, "sliding_window": 20}
    config = Qwen3Config(block_size=8, num_target_layers=2, dflash_config=own, **sizes, **LAYERS, **MIXED)
    drafter = randomize(DFlashDraftModel(config))
    states = target(tokens[None, :ANCHOR], output_hidden_states=True).hidden_states
    block = torch.tensor([[tokens[ANCHOR]] + [MASK] * (drafter.block_size - 1)])
    hidden = drafter(
        position_ids=torch.arange(ANCHOR + drafter.block_size)[None],
        noise_embedding=target.get_input_embeddings()(block),
        target_hidden=extract_context_feature(states, drafter.target_layer_ids),
    )
    logits = drafter.compute_logits(hidden, target.lm_head)[0]
    drafter.bfloat16().save_pretrained(FOLDER / name)
    expect(name, tokens, logits, logits[1:].argmax(-1).tolist(), [])


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    target = AutoModelForCausalLM.from_pretrained(FIXTURES / "qwen3", dtype=torch.float32)
    tokens = torch.randint(10, 400, (ANCHOR + 20,))
    common = {"block_size": 5, "mask_token_id": MASK}

    vocabulary = torch.randperm(target.config.vocab_size)[:300].sort().values
    windowed = LAYERS | MIXED | {"sliding_window": 128}
    dspark = reference.build(
        "dspark", target, windowed, vocabulary, aux_hidden_state_layer_ids=[0, 1], markov_rank=12, **common
    )
    with_speculators("speculators-dspark", dspark, target, tokens)
    dflash = reference.build(
        "dflash", target, LAYERS | {"attention_bias": True}, aux_hidden_state_layer_ids=[1], **common
    )
    with_speculators("speculators-dflash", dflash, target, tokens)
    deepspec = reference.build("dspark", target, LAYERS, aux_hidden_state_layer_ids=[1], markov_rank=16, **common)
    with_speculators("deepspec", deepspec, target, tokens)
    as_deepspec("deepspec", deepspec)
    with_dflash("z-lab", target, tokens)
    for code in FOLDER.glob("*/*.py"):
        code.unlink()


if __name__ == "__main__":
    main()
