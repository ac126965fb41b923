"""Checkpoints whose reply is chosen by the test.

No small model calls tools or reasons on cue. These are real Llama checkpoints whose one layer adds nothing, so that a
token alone decides the next: any prompt is followed by the script, piece by piece, and then by the stop token.
Where a piece occurs twice, the model needs `AVOID_REPEATS` to go on from it in another way the second time.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

REPOSITORY = Path(__file__).parents[2]
FIXTURES = REPOSITORY / "tests" / "fixtures"
TEMPLATES = REPOSITORY / "scripts" / "templates"
OWN_TEMPLATES = REPOSITORY / "ecosystem" / "templates"
AVOID_REPEATS = {"presence_penalty": 2}
WIDTH = 64
CONTEXT = 1 << 18
GREETING_PIECES = ("Hello", " there", ", wide", " world", "!!")
GREETING = "".join(GREETING_PIECES)


@dataclass(frozen=True)
class Style:
    """How a family of models marks up a conversation."""

    template: str
    stop: str
    special: tuple[str, ...]
    # Tokens of their own that are not special.
    tags: tuple[str, ...] = ()
    bos: str | None = None
    folder: Path = TEMPLATES


TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
CHATML = ("<|im_start|>", "<|im_end|>")
QWEN = Style("qwen3", "<|im_end|>", CHATML, TAGS)
# Some checkpoints mark the same tags as special, and others have no tokens for them.
QWEN_SPECIAL_TAGS = Style("qwen3", "<|im_end|>", CHATML + TAGS)
QWEN_SPELLED_TAGS = Style("qwen3", "<|im_end|>", CHATML)
LLAMA = Style(
    "llama",
    "<|eot_id|>",
    ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"),
    bos="<|begin_of_text|>",
)
WITHOUT_TOOLS = Style("qwen2", "<|im_end|>", CHATML)
SMOLLM3 = Style("system-switch", "<|im_end|>", CHATML, TAGS, folder=OWN_TEMPLATES)
GPT_OSS = Style(
    "harmony",
    "<|return|>",
    ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
    folder=OWN_TEMPLATES,
)
GEMMA4 = Style(
    "thought-channel",
    "<turn|>",
    ("<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|tool_call>"),
    folder=OWN_TEMPLATES,
)
MINISTRAL = Style(
    "told-to-think",
    "</s>",
    ("</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[THINK]", "[/THINK]"),
    folder=OWN_TEMPLATES,
)


def write_model(folder: Path, style: Style, script: Sequence[str]) -> Path:
    """Each piece of `script` becomes one token. Other text takes a token for each byte."""
    tokenizer, ids = _tokenizer(style, script)
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(_weights(tokenizer.get_vocab_size(), ids), folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": ids[-1],
    }
    (folder / "config.json").write_text(json.dumps(config))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": style.bos, "eos_token": style.stop}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    (folder / "chat_template.jinja").write_bytes((style.folder / f"{style.template}.jinja").read_bytes())
    return folder


def _tokenizer(style: Style, script: Sequence[str]) -> tuple[Tokenizer, list[int]]:
    """The tokenizer, and the ids of the script and the stop token."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spellings = [byte_level.pre_tokenize_str(piece)[0][0] for piece in script]
    words = sorted({*byte_level.alphabet(), *spellings} - {*style.special, *style.tags})
    tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, merges=[]))
    tokenizer.pre_tokenizer = byte_level
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(style.special))
    tokenizer.add_tokens(list(style.tags))
    vocabulary = tokenizer.get_vocab()
    return tokenizer, [vocabulary[spelling] for spelling in [*spellings, style.stop]]


def _weights(vocab_size: int, script: Sequence[int]) -> dict[str, np.ndarray]:
    """A token's embedding is its first place in the script, and the head names what follows, the earliest first."""
    said = np.zeros(vocab_size, int)
    for place, token in reversed(list(enumerate(script[:-1], 1))):
        said[token] = place
    head = np.zeros((vocab_size, WIDTH), np.float32)
    for state, token in zip([0, *said[script[:-1]]], script, strict=True):
        head[token, state] = head[token, state] or 4 - np.count_nonzero(head[:, state]) / 10
    layer = "model.layers.0"
    matrices = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    return (
        {"model.embed_tokens.weight": np.eye(WIDTH, dtype=np.float32)[said], "lm_head.weight": head}
        | {f"{layer}.{name}.weight": np.zeros((WIDTH, WIDTH), np.float32) for name in matrices}
        | {f"{name}.weight": np.ones(WIDTH, np.float32) for name in norms}
    )
