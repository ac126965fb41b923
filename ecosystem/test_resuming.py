"""A model with windows or recurrent layers reads a long text once, also across a restart, however it is given."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from conftest import Launcher
from harness.scripted import FIXTURES
from harness.server import Server

TEXT = "".join(f"Line {line} says that the café opens at {line * 7 % 24}.\n" for line in range(50))
# The window at the end of this prompt is of no use to another question.
LONG_QUESTION = "Is it true that " + "the café opens late, and that " * 40 + "nobody minds?"
MOST_QUESTION_TOKENS = 40

Start = Callable[[], Server]


@pytest.fixture(params=["gemma4", "mistral-window", "qwen3_5", "lfm2"])
def start(request: pytest.FixtureRequest, launch: Launcher, tmp_path: Path) -> Start:
    folders = ("--context-dir", str(tmp_path / "contexts"), "--cache-dir", str(tmp_path))
    return lambda: launch(FIXTURES / "families" / request.param, "--threads", "1", *folders, "--cache-always-load")


def tokens_read(server: Server, messages: str | list[Any], **fields: str) -> int:
    usage = server.chat(messages, max_tokens=2, extra_body=fields).usage
    return int(usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens)


def restarted(server: Server, start: Start) -> Server:
    assert server.stop() == 0
    return start()


def test_a_document(start: Start) -> None:
    server = start()
    assert tokens_read(server, LONG_QUESTION, document=TEXT) > 1000
    assert tokens_read(restarted(server, start), "Why?", document=TEXT) < MOST_QUESTION_TOKENS


def test_a_text_before_a_short_question(start: Start) -> None:
    server = start()
    assert tokens_read(server, f"{TEXT}\nWhen does it open on the day of line 7?") > 1000
    server = restarted(server, start)
    has_state = server.http.get("/status").json()["pages"]["state_bytes"] > 0
    assert tokens_read(server, f"{TEXT}\nWhy?") < (256 if has_state else MOST_QUESTION_TOKENS)
    assert tokens_read(restarted(server, start), f"{TEXT}\nHow?") < MOST_QUESTION_TOKENS


def test_a_system_prompt(start: Start) -> None:
    def asking(question: str) -> list[Any]:
        return [{"role": "system", "content": TEXT}, {"role": "user", "content": question}]

    server = start()
    assert tokens_read(server, asking(LONG_QUESTION)) > 1000
    assert tokens_read(restarted(server, start), asking("Why?")) < MOST_QUESTION_TOKENS


@pytest.mark.parametrize("recipe", [{}, {"keep": 0.5}, {"method": "text"}])
def test_a_named_context_until_it_is_erased(start: Start, tmp_path: Path, recipe: dict[str, Any]) -> None:
    server = start()
    context = server.post("/v1/contexts", text=TEXT, **recipe)["id"]
    tokens_read(server, LONG_QUESTION, context=context)
    server = restarted(server, start)
    assert tokens_read(server, "Why?", context=context) < MOST_QUESTION_TOKENS

    server.http.delete(f"/v1/contexts/{context}").raise_for_status()
    assert not list(tmp_path.glob("kv/**/*.rkv"))


def test_an_extended_context_reads_only_its_new_messages(start: Start) -> None:
    server = start()
    context = server.post("/v1/contexts", text=TEXT)["id"]
    server = restarted(server, start)
    server.post("/reset_prefix_cache?reset_external=true")
    turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "At noon."}]
    extended = server.post("/v1/contexts", context=context, messages=turns)["id"]
    metrics = server.metrics()
    assert metrics("prefix_cache_queries_total") - metrics("prompt_tokens_cached_total") < 100
    assert tokens_read(server, "Why?", context=extended) < MOST_QUESTION_TOKENS
