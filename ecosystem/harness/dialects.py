"""Each family's way of calling tools: its tokens, a template, and one call as its models write it.

The templates are the tests' own, and those of two models that download. With `LLAMA_CPP` set to a checkout of
llama.cpp, the published ones in its `models/templates` take their place.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from .scripted import CHATML, GPT_OSS, LLAMA, OWN_TEMPLATES, QWEN, SMOLLM3, TAGS, Style

CALL_TEMPLATES = OWN_TEMPLATES / "calls"
ARGUMENTS = {"city": "Zürich", "days": 3, "units": ["°C"]}
JSON = ['{"city": "Zü', 'rich", "days": 3', ', "units": ["°C"]}']


@dataclass(frozen=True)
class Dialect:
    style: Style
    # A reply that calls `weather` with `ARGUMENTS`, a token at a time.
    call: list[str]
    published: tuple[str, ...]
    # Its templates drop earlier calls, which the server therefore writes into the content.
    drops_calls: bool = False
    # The model on the Hugging Face Hub whose own template takes the place of the style's.
    model: str | None = None


def _style(template: str, stop: str, special: str, tags: tuple[str, ...] = (), bos: str | None = None) -> Style:
    return Style(template, stop, (stop, *special.split()), tags, bos, CALL_TEMPLATES)


def _mistral(template: str) -> Style:
    pairs = [f"[{name}] [/{name}]" for name in ("INST", "SYSTEM_PROMPT", "AVAILABLE_TOOLS", "TOOL_RESULTS", "THINK")]
    return _style(template, "</s>", " ".join(["<s> [TOOL_CALLS] [CALL_ID] [ARGS] [TOOL_CONTENT]", *pairs]), bos="<s>")


_RESULT_TAGS = (*TAGS, "<tool_response>", "</tool_response>")
_HERMES = ["<tool_call>", '\n{"name": "weather", "arguments": ', *JSON, "}\n", "</tool_call>"]
_LISTED = ['[{"name": "weather", "arguments": ', *JSON]
_TAGGED = [
    "\n<parameter=city>\nZü",
    "rich\n</parameter>\n<parameter=days>\n3",
    '\n</parameter>\n<parameter=units>\n["°C"]',
]
_GRANITE = "<|start_of_role|> <|end_of_role|> <|end_of_text|>"
_LFM2 = (
    "<|startoftext|> <|im_start|> <|tool_list_start|> <|tool_list_end|> <|tool_response_start|> <|tool_response_end|>"
)
_LFM2_TAGS = ("<|tool_call_start|>", "<|tool_call_end|>", "<think>", "</think>")
_GEMMA = (
    '<bos> <|turn> <|think|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <|"|> <tool_response|>'
)

OWN = {
    "hermes": Dialect(
        replace(QWEN, special=(*CHATML, *_GRANITE.split()), tags=_RESULT_TAGS),
        _HERMES,
        (
            "Qwen-Qwen3-0.6B",
            "Qwen-Qwen2.5-7B-Instruct",
            "Qwen-QwQ-32B",
            "ibm-granite-granite-4.0",
            "ibm-granite-granite-4.1",
        ),
    ),
    "smollm3": Dialect(replace(SMOLLM3, tags=_RESULT_TAGS), _HERMES, (), drops_calls=True),
    "llama": Dialect(
        LLAMA,
        ['{"name": "weather", "parameters": ', *JSON, "}"],
        tuple(f"meta-llama-Llama-{name}-Instruct" for name in ("3.1-8B", "3.2-3B", "3.3-70B")),
    ),
    "qwen-tags": Dialect(
        _style("qwen-tags", "<|im_end|>", "<|im_start|>", _RESULT_TAGS),
        ["<tool_call>", "\n<function=weather>", *_TAGGED, "\n</parameter>\n</function>\n", "</tool_call>"],
        ("Qwen3-Coder", "Qwen3.5-4B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    ),
    "gemma4": Dialect(
        _style("gemma4", "<turn|>", f"{_GEMMA} <|tool_response>", bos="<bos>"),
        [
            "<|tool_call>",
            "call:weather{city:",
            '<|"|>',
            "Zürich",
            '<|"|>',
            ",days:3,units:[",
            '<|"|>',
            "°C",
            '<|"|>',
            "]}",
            "<tool_call|>",
        ],
        ("google-gemma-4-31B-it",),
    ),
    "harmony": Dialect(
        replace(GPT_OSS, folder=CALL_TEMPLATES),
        [" to=functions.weather", "<|channel|>", "commentary json", "<|message|>", *JSON, "<|call|>"],
        ("openai-gpt-oss-120b",),
    ),
    "mistral": Dialect(
        _mistral("mistral"),
        ["[TOOL_CALLS]", "weather", "[ARGS]", *JSON],
        ("mistralai-Ministral-3-14B-Reasoning-2512", "unsloth-mistral-Devstral-Small-2507"),
    ),
    "mistral-with-id": Dialect(
        _mistral("mistral-with-id"),
        ["[TOOL_CALLS]", "weather", "[CALL_ID]", "a1B2c3D4e", "[ARGS]", *JSON],
        ("Mistral-Small-3.2-24B-Instruct-2506",),
    ),
    "mistral-list": Dialect(
        _mistral("mistral-list"),
        ["[TOOL_CALLS]", *_LISTED, ', "id": "a1B2c3D4e"}]'],
        ("mistralai-Mistral-Nemo-Instruct-2407",),
    ),
    "lfm2": Dialect(
        _style("describes", "<|im_end|>", _LFM2, _LFM2_TAGS, "<|startoftext|>"),
        ["<|tool_call_start|>", '[weather(city="Zü', 'rich", days=3, units=["°C"])]', "<|tool_call_end|>"],
        ("LFM2-8B-A1B", "LFM2.5-Instruct"),
        drops_calls=True,
    ),
    "granite3": Dialect(
        _style("describes", "<|im_end|>", f"<|im_start|> <|tool_call|> {_GRANITE}"),
        ["<|tool_call|>", *_LISTED, "}]"],
        ("ibm-granite-granite-3.3-2B-Instruct",),
        drops_calls=True,
    ),
    "nemotron2": Dialect(
        _style("nemotron2", "<SPECIAL_12>", "<SPECIAL_10> <SPECIAL_11>"),
        ["<TOOLCALL>", *_LISTED, "}]</TOOLCALL>"],
        ("NVIDIA-Nemotron-Nano-v2",),
    ),
}


def _published(checkout: Path) -> dict[str, Dialect]:
    # This one writes its calls itself, with Python's other quotes.
    single_quoted = [piece.replace('"', "'") for piece in OWN["lfm2"].call]
    lfm25 = replace(OWN["lfm2"], call=single_quoted, published=("LFM2.5-8B-A1B",), drops_calls=False)
    return {
        name: replace(dialect, style=replace(dialect.style, template=name, folder=checkout / "models" / "templates"))
        for dialect in [*OWN.values(), lfm25]
        for name in dialect.published
    }


_DOWNLOADED = {
    "granite-4.0-350m": replace(OWN["hermes"], model="ibm-granite/granite-4.0-350m"),
    "SmolLM3-3B": replace(OWN["smollm3"], model="HuggingFaceTB/SmolLM3-3B"),
}
DIALECTS = _published(Path(os.environ["LLAMA_CPP"])) if "LLAMA_CPP" in os.environ else OWN | _DOWNLOADED
