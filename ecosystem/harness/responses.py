"""Calls to the Responses API whose replies are checked against the types of OpenAI's SDK and the order of events."""

import json
import re
import uuid
from typing import Any

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from harness.server import Server

EVENT: TypeAdapter[Any] = TypeAdapter(ResponseStreamEvent)
# For each type of item: the name of its `delta` and `done` events, and the field that has the whole text.
TOPICS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


def create(server: Server, input: Any = "Hi", **fields: Any) -> Response:
    """A greedy response through OpenAI's client."""
    raw = server.client.responses.with_raw_response.create(model="any", input=input, temperature=0, extra_body=fields)
    return Response.model_validate_json(raw.http_response.content, strict=True)


def events(server: Server, input: Any = "Hi", **fields: Any) -> list[Any]:
    """The JSON of each event of a greedy stream."""
    body = {"input": input, "temperature": 0, "stream": True} | fields
    # Line ends in the request's JSON must not reach an event that repeats its tools.
    answer = server.http.post("/v1/responses", content=json.dumps(body, indent=1)).raise_for_status()
    blocks = answer.text.removesuffix("\n\n").split("\n\n")
    found = []
    for block in blocks:
        name, data = block.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    return found


def streamed(server: Server, input: Any = "Hi", **fields: Any) -> Response:
    """The last response of a stream whose events add up to it."""
    created, *middle, last = stream = events(server, input, **fields)
    response = [EVENT.validate_json(json.dumps(event), strict=True) for event in stream][-1].response
    assert (created["type"], created["response"]["output"]) == ("response.created", [])
    assert (middle[0]["type"], last["type"]) == ("response.in_progress", f"response.{response.status}")
    of_items = [event for event in middle if event["type"] != "response.in_progress"]
    assert [event["output_index"] for event in of_items] == sorted(event["output_index"] for event in of_items)
    assert {event["output_index"] for event in of_items} == set(range(len(response.output)))
    for index, item in enumerate(last["response"]["output"]):
        _check_item([event for event in of_items if event["output_index"] == index], item)
    return response


def _check_item(stream: list[Any], item: Any) -> None:
    topic, field = TOPICS[item["type"]]
    expected = rf"({topic}\.delta )*{topic}\.done "
    if "content" in item:
        expected = rf"content_part\.added {expected}content_part\.done "
    names = " ".join(event["type"].removeprefix("response.") for event in stream)
    assert re.fullmatch(rf"output_item\.added {expected}output_item\.done", names), names
    added, *inner, done = stream
    assert (added["item"]["id"], added["item"]["status"], done["item"]) == (item["id"], "in_progress", item)
    assert not added["item"]["content" if "content" in item else field]
    assert {event["item_id"] for event in inner} == {item["id"]}
    whole = item["content"][0]["text"] if "content" in item else item[field]
    assert "".join(event.get("delta", "") for event in inner) == whole
    assert [event[field] for event in inner if field in event] == [whole]


def assert_same_prompt(server: Server, request: dict[str, Any], chat: dict[str, Any], salt: str | None = None) -> None:
    """Under a new salt, a response finds as much of a chat completion's prompt cached as a repeat of that one does."""
    shared = {"cache_salt": salt or uuid.uuid4().hex, "temperature": 0}
    _, repeat = (server.post("/v1/chat/completions", max_tokens=1, **shared, **chat)["usage"] for _ in range(2))
    usage = server.post("/v1/responses", max_output_tokens=1, **shared, **request)["usage"]
    assert usage["input_tokens"] == repeat["prompt_tokens"]
    assert usage["input_tokens_details"]["cached_tokens"] == repeat["prompt_tokens_details"]["cached_tokens"] > 0
