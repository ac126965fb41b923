"""Writes the tests' checkpoints, and what transformers computes from them in f32.

Needs `pip install torch transformers`. With no option it rewrites tests/fixtures.
"""

import argparse
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fixture_tokenizers
import torch
from fixture_inputs import CONVERSATIONS, DIALECT, DIALECT_VARIABLES, PASSAGE, QUESTION, TEXTS
from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

SCRIPTS = Path(__file__).parent
FIXTURES = SCRIPTS.parent / "tests" / "fixtures"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Fixture:
    family: str
    tokenizer: Any
    dtype: torch.dtype
    stop_tokens: list[str]
    config: dict[str, Any]
    shard_size: str = "1GB"
    # Whether to write the files as transformers 4 did: its config keys, and the template in tokenizer_config.json.
    old_spelling: bool = False


def fixtures() -> list[Fixture]:
    def shape(hidden: int, heads: int, kv_heads: int, mlp: int, context: int, theta: float, **rope: Any) -> Any:
        return {
            "vocab_size": 512,
            "num_hidden_layers": 2,
            "hidden_size": hidden,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "intermediate_size": mlp,
            "max_position_embeddings": context,
            "rope_parameters": {"rope_type": "default", "rope_theta": theta, **rope},
        }

    # The original context is short, so that the passage meets kept, blended and slowed frequencies.
    llama3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
    llama = shape(64, 4, 2, 128, 4096, 5e5, rope_type="llama3", **llama3)
    return [
        Fixture(
            "llama",
            fixture_tokenizers.llama(),
            torch.bfloat16,
            ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"],
            llama | {"head_dim": 64, "attention_bias": True, "tie_word_embeddings": True, "rms_norm_eps": 1e-5},
            old_spelling=True,
        ),
        Fixture(
            "qwen2",
            fixture_tokenizers.qwen([]),
            torch.float16,
            ["<|im_end|>", "<|endoftext|>"],
            shape(128, 2, 1, 64, 2048, 1e6) | {"tie_word_embeddings": True},
            shard_size="200KB",
            old_spelling=True,
        ),
        Fixture(
            "qwen3",
            fixture_tokenizers.qwen(["tool_call", "tool_response", "think"]),
            torch.bfloat16,
            ["<|im_end|>", "<|endoftext|>"],
            shape(64, 2, 1, 96, 4096, 1e6) | {"head_dim": 128, "tie_word_embeddings": False},
        ),
        Fixture(
            "mistral",
            fixture_tokenizers.mistral(),
            torch.float32,
            ["</s>"],
            shape(32, 3, 1, 64, 2048, 2e4) | {"head_dim": 64, "sliding_window": None, "tie_word_embeddings": False},
        ),
    ]


def randomize(model: Any) -> None:
    """The usual initialization gives flat attention and zero biases, under which wrong positions would pass."""
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        # Queries and keys of this size give each row a few keys that hold most of its attention.
        peak = 1.5 if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")) else 1.0
        if name == "model.norm.weight":
            # Mixed signs keep a tied head from predicting the token that it has just read.
            weight.data = 1.5 * noise
        elif "norm" in name:
            weight.data = peak * (1 + 0.2 * noise)
        elif name.endswith("bias"):
            weight.data = 0.3 * noise
        else:
            weight.data = peak * noise / weight.shape[1] ** 0.5


def respell_config(path: Path) -> None:
    config = json.loads(path.read_text(encoding="utf-8"))
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    del config["transformers_version"]
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def write_checkpoint(fixture: Fixture, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    tokenizer = fixture.tokenizer
    tokenizer.chat_template = (SCRIPTS / "templates" / f"{fixture.family}.jinja").read_text(encoding="utf-8")
    tokenizer.save_pretrained(folder, save_jinja_files=not fixture.old_spelling)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)

    torch.manual_seed(0)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(fixture.family, **fixture.config, **ends))
    randomize(model)
    model.generation_config = GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(fixture.stop_tokens))
    model.to(fixture.dtype).save_pretrained(folder, max_shard_size=fixture.shard_size)
    if fixture.old_spelling:
        respell_config(folder / "config.json")


def chat(tokenizer: Any, conversation: dict[str, Any]) -> dict[str, Any]:
    options = {
        "conversation": conversation["messages"],
        "tools": conversation.get("tools"),
        "add_generation_prompt": conversation.get("add_generation_prompt", True),
        **conversation.get("variables", {}),
    }
    try:
        text = tokenizer.apply_chat_template(**options, tokenize=False)
    except TemplateError as error:
        return {"refusal": str(error)}
    return {"text": text, "ids": tokenizer.apply_chat_template(**options, return_dict=False)}


def expected(name: str) -> dict[str, Any]:
    """Reads the checkpoint back as a user would. `logprobs[i]` is that of `tokens[i + 1]`."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    tokens = torch.tensor(tokenizer.encode(PASSAGE))
    with torch.no_grad():
        logprobs = model(tokens[None, :-1]).logits[0].double().log_softmax(-1).gather(1, tokens[1:, None])
    return {
        "tokens": tokens.tolist(),
        "logprobs": [round(value, 6) for value in logprobs.flatten().tolist()],
        "texts": [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS],
        "chats": {title: chat(tokenizer, conversation) for title, conversation in CONVERSATIONS.items()},
    }


def write_json(path: Path, fields: dict[str, Any]) -> None:
    """One line for each field, so that a diff shows which changed."""
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def write_fixtures() -> None:
    for fixture in fixtures():
        folder = FIXTURES / fixture.family
        write_checkpoint(fixture, folder)
        write_json(folder / "expected.json", expected(str(folder)))
    write_json(FIXTURES / "smollm2-135m.json", expected(SMOLLM2))
    write_json(FIXTURES / "inputs.json", {"passage": PASSAGE, "texts": TEXTS, "conversations": CONVERSATIONS})

    tokenizer = fixture_tokenizers.llama()
    rendered = {
        source: tokenizer.apply_chat_template([QUESTION], chat_template=source, tokenize=False, **DIALECT_VARIABLES)
        for source in DIALECT
    }
    write_json(FIXTURES / "jinja.json", {"messages": [QUESTION], "variables": DIALECT_VARIABLES, "rendered": rendered})


def write_cut(folder: Path, layers: int = 4, vocabulary: int = 1024) -> None:
    """Trained weights in under 30 MB, for a machine that cannot download the whole model."""
    whole: Any = AutoTokenizer.from_pretrained(SMOLLM2)
    pipeline = json.loads(whole.backend_tokenizer.to_str())
    bpe = pipeline["model"]
    # Tokens are numbered in the order of their merges, so the first ones make a whole tokenizer.
    bpe["vocab"] = {token: index for token, index in bpe["vocab"].items() if index < vocabulary}
    bpe["merges"] = [pair for pair in bpe["merges"] if {*pair, "".join(pair)} <= bpe["vocab"].keys()]
    backend = Tokenizer.from_str(json.dumps(pipeline))
    cut = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=whole.chat_template, eos_token=whole.eos_token
    )
    cut.save_pretrained(folder)

    model: Any = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    model.model.layers = model.model.layers[:layers]
    model.config.num_hidden_layers = layers
    model.resize_token_embeddings(vocabulary)
    model.save_pretrained(folder)
    write_json(folder / "expected.json", expected(str(folder)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cut", type=Path, metavar="DIR", help="write SmolLM2-135M, cut to four layers, to DIR instead"
    )
    arguments = parser.parse_args()
    if arguments.cut:
        write_cut(arguments.cut)
    else:
        write_fixtures()


if __name__ == "__main__":
    main()
