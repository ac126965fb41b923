"""Requests to Anthropic's Messages."""

import json
from typing import Any

import httpx2
from anthropic.types import Message

from harness.server import Server

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "input_schema": CITY}


def body(**fields: Any) -> dict[str, Any]:
    """A greedy request that asks `QUESTION`, unless `fields` say otherwise."""
    return {"model": "any", "max_tokens": 200, "temperature": 0, "messages": QUESTION} | fields


def whole_and_streamed(server: Server, **fields: Any) -> list[Message]:
    """A whole message, and the one that Anthropic's client puts together from a stream."""
    options: dict[str, Any] = {"model": "any", "max_tokens": 1, "messages": [], "extra_body": body(**fields)}
    whole = server.anthropic.messages.create(**options)
    Message.model_validate(whole.to_dict())
    with server.anthropic.messages.stream(**options) as stream:
        return [whole, stream.get_final_message()]


def events(server: Server, **fields: Any) -> list[Any]:
    """The data of a stream's events, each of which must be named after its type."""
    text = server.http.post("/v1/messages", json=body(stream=True, **fields)).raise_for_status().text
    named = [dict(line.split(": ", 1) for line in event.split("\n")) for event in text.strip().split("\n\n")]
    data = [json.loads(event["data"]) for event in named]
    assert [event["event"] for event in named] == [event["type"] for event in data]
    return data


def prompt_tokens(usage: Any) -> int:
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def error_message(response: httpx2.Response, status: int = 400, kind: str = "invalid_request_error") -> str:
    """The message of an error that has this status and type, and Anthropic's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert (response.json()["type"], error["type"], set(error)) == ("error", kind, {"type", "message", "details"})
    return error["message"]
