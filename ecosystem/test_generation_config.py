"""What a checkpoint's generation_config.json changes."""

import json
import shutil
from pathlib import Path
from typing import Any

from conftest import Launcher
from harness.scripted import FIXTURES, GREETING, GREETING_PIECES, QWEN, write_model
from harness.server import Server

DEFAULTS = {"temperature": 0.5, "top_k": 9, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.5}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
CHAT = ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]})
TEXT = ("/v1/completions", {"prompt": "Hello"})


def configured(model: Path, **fields: Any) -> Path:
    (model / "generation_config.json").write_text(json.dumps(fields))
    return model


def drawn(server: Server, route: tuple[str, dict[str, Any]], **fields: Any) -> list[list[int]]:
    options = {"seed": 1, "n": 4, "ignore_eos": True, "return_token_ids": True, **route[1], **fields}
    return [choice["token_ids"] for choice in server.post(route[0], **options)["choices"]]


def test_a_request_defaults_to_the_checkpoint_s_sampling_settings(launch: Launcher, tmp_path: Path) -> None:
    model = configured(shutil.copytree(FIXTURES / "qwen3", tmp_path / "model"), **DEFAULTS, max_new_tokens=30)
    server, plain = launch(model), launch(model, "--generation-config", "none")
    assert "temperature 0.5, top_k 9" in server.log()
    for route in (CHAT, TEXT):
        expected = drawn(plain, route, max_tokens=40, **DEFAULTS)
        assert drawn(server, route, max_tokens=40) == expected != drawn(plain, route, max_tokens=40)
        assert drawn(server, route, max_tokens=40, **NEUTRAL) == drawn(plain, route, max_tokens=40)
        one_changed = drawn(plain, route, max_tokens=40, **DEFAULTS | {"temperature": 2})
        assert drawn(server, route, max_tokens=40, temperature=2) == one_changed
    lengths = [drawn(server, CHAT), drawn(server, CHAT, min_tokens=35), drawn(server, TEXT)]
    assert [len(replies[0]) for replies in lengths] == [30, 35, 16]


def test_a_setting_out_of_range_is_named_and_left_out(launch: Launcher, tmp_path: Path) -> None:
    server = launch(configured(write_model(tmp_path, QWEN, GREETING_PIECES), temperature=-1, top_p="high", top_k=1))
    assert "ignoring temperature = -1" in server.log() and 'ignoring top_p = "high"' in server.log()
    assert server.post(CHAT[0], **CHAT[1])["choices"][0]["message"]["content"] == GREETING


def test_a_suppressed_token_is_never_generated(launch: Launcher, tmp_path: Path) -> None:
    model = shutil.copytree(FIXTURES / "qwen3", tmp_path / "model")
    favourites = sorted(set(drawn(launch(model), TEXT, temperature=0)[0]))
    server = launch(configured(model, suppress_tokens=favourites), "--generation-config", "none")
    for fields in [{"temperature": 0}, {"logit_bias": dict.fromkeys(favourites, 100), "presence_penalty": -2}]:
        assert set(favourites).isdisjoint(token for reply in drawn(server, TEXT, **fields) for token in reply)
