"""Writes decision encoders with random weights, and what their references compute from them in f32.

Needs `pip install torch transformers laya`. With no option it rewrites the two in tests/fixtures.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import decision_oracle
import fixture_tokenizers
import torch
from fixture_inputs import PASSAGE
from safetensors.torch import save_file
from transformers import AutoTokenizer, ModernBertConfig, ModernBertModel, PreTrainedTokenizerFast

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
MODERNBERT = "answerdotai/ModernBERT-base"
# Laya sizes its action head by these, which no answer depends on.
ACT_COSTS = {"ask": 1}

QUESTIONS: dict[str, dict[str, Any]] = {
    "team": {
        "type": "choice",
        "instructions": "Which team should take it?",
        "criteria": {"sales": None, "billing": "Refunds, invoices", "tech": {"zone": "café", "any": [1.0, 1e-7, 2]}},
    },
    "urgent": {"type": "noul", "instructions": "Is it urgent?"},
    "spam": {"type": "noul", "instructions": ["Is it", "spam?"], "criteria": {"true": "Unasked advertising"}},
    "anger": {"type": "score", "instructions": "How angry?", "criteria": ["calm", {"b": 1, "a": None}, "furious"]},
    "digit": {"type": "choice", "instructions": "Which digit?", "criteria": dict.fromkeys("9876543210")},
}
# The last one spans several pages and segments of keys.
STATES = ["I was charged twice.", {"to": "Zoë", "from": ["a", True], "paid": 12.50}, PASSAGE[:700]]


def randomize(model: torch.nn.Module) -> None:
    """At the usual scales attention is nearly flat and all norms are alike, which would hide wrong positions."""
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.normal_(0.0 if name.endswith("bias") else 1.0, 0.2)
        else:
            gain = 1.5 if "Wqkv" in name or "in_proj" in name else 0.5 if "Wo" in name else 1.0
            weight.normal_(0.0, gain / weight.shape[1] ** 0.5)


def write_expected(folder: Path, cases: list[dict[str, Any]]) -> None:
    (folder / "expected.json").write_text(json.dumps({"questions": QUESTIONS, "cases": cases}) + "\n")


def decision(folder: Path, shape: dict[str, int], original_context: int) -> tuple[decision_oracle.Decision, Any]:
    """With the config keys of transformers 4, as the published ones have them."""
    tokenizer = fixture_tokenizers.mistral()
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": original_context}
    settings = {"model_type": "modernbert", "max_position_embeddings": 4 * original_context, "pad_token_id": 0}
    settings |= {"global_attn_every_n_layers": 3, "global_rope_theta": 160000.0, "local_rope_theta": 160000.0}
    model = decision_oracle.Decision(settings | {"rope_scaling": yarn} | shape)
    randomize(model)
    model.save(folder, tokenizer)
    return model, tokenizer


def small_decision(folder: Path) -> None:
    shape = {"vocab_size": 520, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 40}
    model, tokenizer = decision(folder, shape | {"num_hidden_layers": 4, "local_attention": 24}, 256)

    def answer(state: Any, question: dict[str, Any]) -> dict[str, Any]:
        tokens, markers = decision_oracle.row(tokenizer, state, question)
        ids = torch.tensor([tokens])
        logits = model(question["type"], ids, torch.ones_like(ids), torch.tensor([markers]))[0]
        return {"tokens": tokens, "logits": logits.tolist(), "probabilities": logits.softmax(-1).tolist()}

    write_expected(folder, [{"state": s, "rows": [answer(s, q) for q in QUESTIONS.values()]} for s in STATES])


def laya_checkpoint(folder: Path, model: Any, tokenizer: Any, dtype: torch.dtype) -> None:
    """Saves it as `laya` does, and takes what is expected from that package's own runtime."""
    import laya

    tokenizer.save_pretrained(folder / "tokenizer")
    model.encoder.config.save_pretrained(folder / "encoder")
    save_file({name: value.to(dtype) for name, value in model.state_dict().items()}, folder / "model.safetensors")
    settings = {"encoder": MODERNBERT, "head_layers": 2, "max_len": 768, "head_max_len": 192, "act_costs": ACT_COSTS}
    settings |= {"temperature": [1.5, 0.75, 2.0], "temperature_by_options": {"choice:6-10": 0.1}}
    (folder / "rl_agent_config.json").write_text(json.dumps(settings, indent=2) + "\n")

    agent = laya.Agent(str(folder), device="cpu")

    def answer(state: Any, question: dict[str, Any]) -> dict[str, Any]:
        (item,) = agent._encode_state(state, ["q"], {"q": agent._to_internal(question)})
        batch = laya.common.collate_items([[item]], tokenizer.pad_token_id)
        logits, _ = agent.model(
            *(batch[key] for key in ("input_ids", "attention_mask", "marker_pos", "marker_mask", "qtype"))
        )
        said = agent.system_one(state, {"q": question})["answers"]["q"]
        probabilities = [1 - said["noul"], said["noul"]] if "noul" in said else list(said["probabilities"].values())
        return {"tokens": item["ids"], "logits": logits[0].tolist(), "probabilities": probabilities}

    write_expected(folder, [{"state": s, "rows": [answer(s, q) for q in QUESTIONS.values()]} for s in STATES])


def small_laya(folder: Path) -> None:
    from laya.common import DecisionModel

    pieces = fixture_tokenizers.byte_level(508, r"\p{N}{1,3}")
    names = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "sep", "pad", "mask")}
    pieces.add_special_tokens(list(names.values()))
    ids = {"cls_token_id": 508, "bos_token_id": 508, "sep_token_id": 509, "eos_token_id": 509, "pad_token_id": 510}
    shape = {"vocab_size": 512, "hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 48}
    config = ModernBertConfig.from_dict(shape | ids | {"num_hidden_layers": 4, "local_attention": 128})
    model = DecisionModel(ModernBertModel(config))
    randomize(model)
    laya_checkpoint(folder, model, PreTrainedTokenizerFast(tokenizer_object=pieces, **names), torch.float16)


def base_laya(folder: Path) -> None:
    from laya.common import build_model

    laya_checkpoint(
        folder,
        build_model({"encoder": MODERNBERT, "act_costs": ACT_COSTS}),
        AutoTokenizer.from_pretrained(MODERNBERT),
        torch.float32,
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lex", type=Path, metavar="FOLDER", help="write one of Decision-1.0-Lex's shape (2.3 GB)")
    parser.add_argument("--laya", type=Path, metavar="FOLDER", help="write ModernBERT-base under a random Laya head")
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.lex:
        shape = {"vocab_size": 256000, "hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 1152}
        decision(args.lex, shape | {"num_hidden_layers": 22, "local_attention": 128}, 8192)
    if args.laya:
        base_laya(args.laya)
    if not args.lex and not args.laya:
        for name, write in [("decision", small_decision), ("laya", small_laya)]:
            shutil.rmtree(FIXTURES / name, ignore_errors=True)
            write(FIXTURES / name)


if __name__ == "__main__":
    main()
