"""What the Responses API refuses, and the field that it names."""

import pytest
from harness.checks import refusal

TOOL = {"type": "function", "name": "clock"}
SEARCH = {"type": "web_search"}
CALL = {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def namespace(*tools):
    return {"type": "namespace", "name": "home", "description": "", "tools": tools}


def custom(**format):
    return {"type": "custom", "name": "patch", "format": format}


def schema(schema):
    return {"format": {"type": "json_schema", "name": "answer", "schema": schema}}


CASES = [
    ({"input": None}, "input"),
    ({"input": []}, "input"),
    ({"input": 7}, "input"),
    ({"input": ["Hi"]}, "input[0]"),
    ({"input": [{"role": "user", "content": ""}] * 16_385}, "input"),
    ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role"),
    ({"input": [{"content": "Hi"}]}, "input[0].role"),
    ({"input": [{"role": "user"}]}, "input[0].content"),
    ({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}, "input[0].content[0].text"),
    ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "input[0].type"),
    ({"input": [CALL | {"call_id": None}]}, "input[0].call_id"),
    ({"input": [CALL | {"arguments": "[" * 100}]}, "input[0].arguments"),
    ({"input": [{"type": "function_call_output", "call_id": "1"}]}, "input[0].output"),
    ({"input": [{"type": "additional_tools", "tools": [TOOL | {"name": "a b"}]}, CALL]}, "input[0].tools[0].name"),
    ({"instructions": ["Hi"]}, "instructions"),
    ({"tools": [{"type": "function", "function": {"name": "clock"}}]}, "tools[0].name"),
    ({"tools": [TOOL | {"type": "funtcion"}]}, "tools[0].type"),
    ({"tools": [SEARCH, TOOL, TOOL]}, "tools[2].name"),
    ({"tools": [SEARCH, namespace(TOOL, TOOL | {"name": 'a"b'})]}, "tools[1].tools[1].name"),
    ({"tools": [namespace(namespace(TOOL))]}, "tools[0].tools[0].type"),
    ({"tools": [namespace(*(TOOL | {"name": f"t{n}"} for n in range(513)))]}, "tools"),
    ({"tools": [TOOL | {"parameters": {"type": "string"}}]}, "tools[0].parameters"),
    ({"tools": [custom(type="grammar", syntax="peg", definition="a")]}, "tools[0].format.syntax"),
    ({"tools": [custom(type="grammar", syntax="lark")]}, "tools[0].format.definition"),
    ({"tools": [custom(type="grammar", syntax="regex", definition="(")]}, "tools"),
    ({"tools": [TOOL], "tool_choice": "always"}, "tool_choice"),
    ({"tools": [TOOL], "tool_choice": {"type": "function"}}, "tool_choice.name"),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "name": "lamp"}}, "tool_choice"),
    ({"tools": [SEARCH], "tool_choice": SEARCH}, "tool_choice.type"),
    ({"tools": [SEARCH], "tool_choice": "required"}, "tool_choice"),
    ({"text": {"format": {"type": "yaml"}}}, "text.format.type"),
    ({"text": schema(None)}, "text.format.schema"),
    ({"text": schema({"$ref": "#/nowhere"})}, "text.format"),
    ({"text": schema({}), "guided_regex": "a"}, "guided_regex"),
    ({"max_output_tokens": 0}, "max_output_tokens"),
    ({"max_output_tokens": -2}, "max_output_tokens"),
    ({"temperature": -1}, "temperature"),
    ({"reasoning": "high"}, "reasoning"),
    ({"metadata": {"run": 7}}, "metadata.run"),
    ({"cache_salt": ""}, "cache_salt"),
    ({"include": ["message.output_text.logprobs"]}, "include"),
    ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
    *(
        ({name: value}, name)
        for name, value in {
            "top_logprobs": 1,
            "background": True,
            "conversation": "conv_1",
            "prompt": {"id": "pmpt_1"},
            "truncation": "auto",
            "context_management": [{"type": "compaction"}],
            "n": 2,
            "messages": [{"role": "user", "content": "Hi"}],
            "max_tokens": 5,
            "response_format": {"type": "json_object"},
            "reasoning_effort": "low",
            "prompt_logprobs": 0,
            "use_beam_search": True,
        }.items()
    ),
]


@pytest.mark.parametrize("fields, param", CASES, ids=[param for _, param in CASES])
def test_a_refusal_names_the_field(greeter, fields, param):
    for stream in [False, True]:
        error = refusal(greeter.http.post("/v1/responses", json={"input": "Hi", "stream": stream} | fields), 400)
        assert error["param"] == param
        assert error["message"].startswith(f"{param} ")


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "1"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [{"type": "function_call_output", "call_id": "1", "output": [IMAGE]}]}, "input[0].output[0].type"),
        ({"input": "Hi", "images": ["AAAA"]}, "images"),
    ],
)
def test_media_is_refused(greeter, fields, param):
    error = refusal(greeter.http.post("/v1/responses", json=fields), 400)
    assert error["param"] == param
    assert "reads only text" in error["message"]


def test_fields_that_ask_for_nothing_are_taken(greeter):
    neutral = {"background": False, "truncation": "disabled", "top_logprobs": 0, "n": 1, "conversation": None}
    agents = {
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
    }
    assert greeter.post("/v1/responses", input="Hi", client_metadata={}, **neutral, **agents)["status"] == "completed"


def test_a_number_out_of_range_in_a_schema_is_refused(greeter):
    body = '{"input": "Hi", "tools": [{"type": "function", "name": "clock", "parameters": {"default": 1e999}}]}'
    assert refusal(greeter.http.post("/v1/responses", content=body), 400)["param"] == "tools[0].parameters"


def test_a_websocket_gets_the_status_on_which_codex_falls_back(greeter):
    handshake = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-key": "A" * 22 + "=="}
    refusal(greeter.http.get("/v1/responses", headers=handshake), 426)
    refusal(greeter.http.get("/v1/responses"), 405)


def test_other_origins_and_hosts_are_refused(greeter):
    routes = [("POST", ""), ("POST", "/input_tokens"), ("GET", "/any"), ("DELETE", "/any"), ("GET", "/any/input_items")]
    for method, path in routes:
        for header, value in [("origin", "https://app.example"), ("host", "rebound.example")]:
            response = greeter.http.request(method, f"/v1/responses{path}", headers={header: value})
            assert (response.status_code, response.json()["error"]["code"]) == (403, f"{header}_not_allowed")


def test_a_full_queue_refuses_a_response(launch):
    server = launch.scripted("--max-queue", "1", script=[])
    with server.unread(prompt="Hi", max_tokens=-1, ignore_eos=True):
        server.wait_for_metrics(lambda metrics: metrics("num_requests_running") == 1, "the reply to start")
        assert server.http.post("/v1/responses", json={"input": "Hi", "stream": True}).status_code == 429
