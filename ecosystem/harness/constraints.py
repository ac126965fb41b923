"""Ways to find out which replies a constraint allows."""

from collections.abc import Mapping
from typing import Any

import httpx2

from harness.checks import refusal
from harness.server import Server

Fields = Mapping[str, Any]


def json_format(schema: Any) -> Fields:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def ask(server: Server, fields: Fields, prefill: str | None = None) -> httpx2.Response:
    """A greedy chat request, whose reply goes on from `prefill` if there is one."""
    messages = [{"role": "user", "content": "Go"}]
    if prefill is not None:
        messages.append({"role": "assistant", "content": prefill})
    body = {"messages": messages, "continue_final_message": prefill is not None, "temperature": 0, "max_tokens": 200}
    return server.http.post("/v1/chat/completions", json={**body, **fields})


def is_whole_reply(babbler: Server, fields: Fields, text: str) -> bool:
    """Whether a reply may be exactly `text`. The babbler adds nothing to it if it may stop."""
    response = ask(babbler, {**fields, "max_tokens": 1}, text)
    if response.is_error:
        assert refusal(response, 400)["param"] == "continue_final_message", response.text
        return False
    [choice] = response.json()["choices"]
    return (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")


def samples(babbler: Server, fields: Fields, count: int = 10) -> list[str]:
    """Random replies, of which at least half must end. They favour the characters that end a value."""
    closers = babbler.post("/tokenize", prompt='"]}')["tokens"]
    options = {"n": count, "temperature": 1, "seed": 1, "max_tokens": 600, "logit_bias": dict.fromkeys(closers, 2)}
    choices = babbler.chat("Go", extra_body=fields, **options).choices
    texts = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert 2 * len(texts) >= count
    return texts
