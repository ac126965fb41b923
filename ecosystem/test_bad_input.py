"""A bad request gets a 4xx in OpenAI's shape that names the field, and the server goes on."""

import json
import socket

import openai
import pytest
from harness.checks import refusal
from harness.scripted import CONTEXT

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
VALID = {CHAT: {"messages": HI}, TEXT: {"prompt": "Hi"}, "/tokenize": {}, "/detokenize": {}}


def schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def tools(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


# A field of both routes, and values that it does not take.
WRONG_VALUES = {
    "temperature": [-0.1, 1e39, "hot", [1]],
    "top_p": [-1, 1.5],
    "top_k": [-2, 1.5],
    "min_p": [2],
    "presence_penalty": [2.5],
    "frequency_penalty": [-3],
    "repetition_penalty": [0],
    "n": [0, -1, 129, 2**70, "2"],
    "max_tokens": [-2, 1.5, "many"],
    "seed": [0.5, "seed", 2**70],
    "stop": [3, ["x"] * 65, "x" * 1025],
    "stream": ["yes"],
    "stream_options": [True],
    "logit_bias": [{"word": 1}, {"5": 101}, {"999999": 1}, [1]],
    "cache_salt": ["", "x" * 1025, 5],
    "response_format": ["json"],
}
BAD_FIELDS = [
    *(
        (route, {field: value}, field)
        for route in (CHAT, TEXT)
        for field in WRONG_VALUES
        for value in WRONG_VALUES[field]
    ),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": "Hi"}, "messages"),
    (CHAT, {"messages": HI * 16_385}, "messages"),
    (CHAT, {"messages": ["Hi"]}, "messages[0]"),
    (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [*HI, {"role": "robot", "content": "Hi"}]}, "messages[1].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
    (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
        "messages[0].content[0].type",
    ),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"continue_final_message": True}, "continue_final_message"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (CHAT, schema("object"), "response_format.json_schema.schema"),
    (CHAT, schema({"type": "colour"}), "response_format"),
    (CHAT, schema({"type": "string", "pattern": "("}), "response_format"),
    (CHAT, schema({"$ref": "#/$defs/absent"}), "response_format"),
    (CHAT, schema({"$ref": "#"}), "response_format"),
    (CHAT, schema({"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
    (CHAT, schema({"type": "array", "uniqueItems": True}), "response_format"),
    (TEXT, schema({"type": "colour"}), "response_format"),
    (CHAT, {"tools": [{"type": "retrieval"}]}, "tools[0].type"),
    (CHAT, {"tools": tools()["tools"] * 2}, "tools[1].function.name"),
    (CHAT, {"tools": tools()["tools"] * 513}, "tools"),
    (CHAT, tools(name='a"b'), "tools[0].function.name"),
    (CHAT, tools(parameters="none"), "tools[0].function.parameters"),
    (CHAT, tools(strict=True, parameters={"properties": {"x": {"type": "colour"}}}), "tools"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, tools() | {"tool_choice": "always"}, "tool_choice"),
    (CHAT, tools() | {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
    *((TEXT, {"prompt": prompt}, "prompt") for prompt in [None, 5, "", [], [[]], [1, "a"], [999_999], ["a"] * 257]),
    (TEXT, {"prompt": [1, -1]}, "prompt[1]"),
    (TEXT, {"prompt": [999_999], "echo": True, "logprobs": 1}, "prompt"),
    (TEXT, {"prompt": ["a"] * 3, "n": 100}, "n"),
    (TEXT, {"logprobs": 21}, "logprobs"),
    (TEXT, {"suffix": "end"}, "suffix"),
    (TEXT, {"best_of": 3}, "best_of"),
    ("/tokenize", {}, "prompt"),
    ("/detokenize", {}, "tokens"),
    ("/detokenize", {"tokens": [999_999]}, "tokens"),
]


@pytest.fixture(autouse=True)
def the_server_goes_on(greeter):
    yield
    assert greeter.post(TEXT, prompt="Hi", max_tokens=1)["choices"][0]["text"] == "Hello"


@pytest.mark.parametrize("route, fields, param", BAD_FIELDS, ids=lambda value: str(value)[:60])
def test_a_bad_field_is_named(greeter, route, fields, param):
    error = refusal(greeter.http.post(route, json=VALID[route] | fields), 400)
    assert error["param"] == param
    assert error["message"].startswith(param)


@pytest.mark.parametrize("route", VALID)
@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"prompt=Hi", b'{"x": 1', b'{"x": NaN}', b'{"x": 1,}', b"{\xff}", b'{"x": ' + b"[" * 100_000],
    ids=lambda body: str(body[:12]),
)
def test_malformed_json_is_refused(greeter, route, body):
    assert refusal(greeter.http.post(route, content=body), 400)["code"] == "invalid_json"


def test_nesting_and_the_number_of_values_are_limited(greeter):
    assert greeter.http.post(TEXT, json={"prompt": "Hi", "unknown": nested(63)}).status_code == 200
    assert "64 levels" in refusal(greeter.http.post(TEXT, json={"prompt": "Hi", "unknown": nested(64)}), 400)["message"]
    assert "values" in refusal(greeter.http.post(TEXT, json={"prompt": [1] * (1 << 20)}), 400)["message"]


def test_a_wrong_route_or_method_is_explained(greeter):
    assert "/v1" in refusal(greeter.http.post("/chat/completions", json=VALID[CHAT]), 404)["message"]
    assert refusal(greeter.http.get(CHAT), 405)["code"] == "method_not_allowed"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_refused_before_any_stream_starts(smol, stream):
    for send, param in [(smol.chat, "messages"), (smol.complete, "prompt")]:
        with pytest.raises(openai.BadRequestError) as refused:
            send("word " * 9000, stream=stream)
        assert (refused.value.code, refused.value.param) == ("context_length_exceeded", param)
        assert "8192" in refused.value.message


def test_a_reply_ends_where_the_context_does(launch):
    server = launch.scripted("--cache-device", "256KiB")
    room = server.client.models.list().data[0].max_model_len
    assert room < CONTEXT
    reply = server.complete([7] * (room - 2), max_tokens=10**6)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello there", "length")
    assert refusal(server.http.post(TEXT, json={"prompt": [7] * room}), 400)["code"] == "context_length_exceeded"


@pytest.mark.parametrize("unit", ["word ", " ", "x"])
def test_a_huge_prompt_is_refused_without_being_tokenized_whole(smol, unit):
    text = unit * (10_000_000 // len(unit))
    for route, body in [(TEXT, {"prompt": text}), (CHAT, {"messages": [{"role": "user", "content": text}]})]:
        error = refusal(smol.http.post(route, json=body), 400)
        assert error["code"] == "context_length_exceeded"
        assert int(error["message"].split("at least ")[1].split()[0]) < 50_000


def test_a_body_that_is_announced_as_too_large_is_refused_unread(greeter):
    with socket.create_connection(("127.0.0.1", greeter.port), timeout=60) as connection:
        connection.sendall(f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {10**12}\r\n\r\n".encode())
        assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 413")


def test_a_body_over_the_limit_gets_413_with_or_without_a_length(greeter, launch):
    with pytest.raises(openai.APIStatusError) as refused:
        greeter.chat("x" * 50_000_000)
    assert (refused.value.status_code, refused.value.code) == (413, "request_too_large")

    server = launch.scripted("--max-body", "1KiB")
    body = json.dumps(VALID[TEXT]).encode().ljust(1024)
    assert server.http.post(TEXT, content=iter([body])).status_code == 200
    assert "--max-body" in refusal(server.http.post(TEXT, content=iter([body, b" "])), 413)["message"]
