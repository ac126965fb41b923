"""The Responses API: what the model is shown, and the items and events of its reply."""

import json

import openai
import pytest
from harness.checks import refusal
from harness.responses import assert_same_prompt, create, events, streamed
from harness.scripted import CONTEXT, GREETING, GREETING_PIECES
from pydantic import BaseModel

BOTH_WAYS = pytest.mark.parametrize("respond", [create, streamed])

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": CITY}
WEATHER = {"type": "function", **FUNCTION}
CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object", "additionalProperties": False}}
SEARCH = {"type": "web_search", "external_web_access": False}
THOUGHT = "They want the weather."
SCRIPT = ["<think>", "They want", " the weather.", "</think>", "Let me", " look.", "<tool_call>"]
SCRIPT += ['\n{"name": "weather", "arguments": ', '{"city": "Pa', 'ris"}', "}\n", "</tool_call>"]
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}


@pytest.fixture(scope="module")
def caller(launch_shared):
    """A model that reasons, says a few words and calls `weather`."""
    return launch_shared.scripted(script=SCRIPT)


@pytest.fixture(scope="module")
def editor(launch_shared):
    """A model that calls the custom tool `patch` of the namespace `files`."""
    script = ["<tool_call>", '\n{"name": "files__patch", "arguments": {"input": "', "+a \\", '"b\\"\\n', "+c", '"}}\n']
    return launch_shared.scripted(script=[*script, "</tool_call>"])


def files(**fields):
    patch = {"type": "custom", "name": "patch", "description": "Edits a file.", **fields}
    return {"type": "namespace", "name": "files", "description": "The user's files.", "tools": [patch]}


def grammar(syntax, definition):
    return {"type": "grammar", "syntax": syntax, "definition": definition}


def text(*texts, type="input_text"):
    return [{"type": type, "text": text} for text in texts]


def calls(response):
    return [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]


@BOTH_WAYS
def test_a_reply_is_one_message(greeter, respond):
    response = respond(greeter, instructions="Be brief.", metadata={"run": "7"}, top_p=0.7, tools=[WEATHER, SEARCH])
    assert (response.status, response.output_text, len(response.output)) == ("completed", GREETING, 1)
    assert (response.instructions, response.metadata, response.top_p) == ("Be brief.", {"run": "7"}, 0.7)
    assert [tool.to_dict() for tool in response.tools] == [WEATHER | {"strict": False}]
    usage = response.usage
    assert usage.output_tokens == len(GREETING_PIECES) + 1
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    assert sum(response.cached_tokens_by_source.values()) == usage.input_tokens_details.cached_tokens


@BOTH_WAYS
def test_an_empty_reply_is_an_empty_message(babbler, respond):
    assert [item.content[0].text for item in respond(babbler).output] == [""]


@BOTH_WAYS
def test_reasoning_text_and_a_call_are_three_items(caller, respond):
    response = respond(caller, tools=[WEATHER])
    reasoning, _, call = response.output
    assert (reasoning.content[0].text, response.output_text) == (THOUGHT, "Let me look.")
    assert (calls(response), call.namespace) == ([("weather", {"city": "Paris"})], None)
    assert reasoning.encrypted_content
    assert {item.status for item in response.output} == {response.status} == {"completed"}
    assert 2 <= response.usage.output_tokens_details.reasoning_tokens <= SCRIPT.index("</think>") + 1


def test_reasoning_can_be_left_out(caller):
    assert [item.type for item in streamed(caller, include_reasoning=False).output] == ["message"]


def test_the_sdk_puts_a_stream_together(caller):
    with caller.client.responses.stream(model="any", input="Hi", tools=[WEATHER], temperature=0) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.function_call_arguments.delta"]
        assert json.loads(snapshots[-1]) == {"city": "Paris"}
        assert stream.get_final_response().output_text == "Let me look."


@BOTH_WAYS
@pytest.mark.parametrize(
    "last_piece, item_type, status",
    [
        ("They want", "reasoning", "incomplete"),
        ("Let me", "message", "incomplete"),
        ('{"city": "Pa', "function_call", "incomplete"),
        ("</tool_call>", "function_call", "completed"),
    ],
)
def test_the_token_limit_leaves_an_item_incomplete(caller, respond, last_piece, item_type, status):
    response = respond(caller, tools=[WEATHER | {"strict": True}], max_output_tokens=SCRIPT.index(last_piece) + 1)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    *earlier, last = response.output
    assert (last.type, last.status) == (item_type, status)
    assert all(item.status == "completed" for item in earlier)


@BOTH_WAYS
def test_a_stop_string_leaves_a_call_incomplete(caller, respond):
    call = respond(caller, tools=[WEATHER], stop=["ris"]).output[-1]
    assert (call.type, call.status) == ("function_call", "incomplete")


def test_messages_give_the_prompt_of_a_chat_completion(greeter):
    items = [
        {"role": "developer", "content": text("One.", "Two.")},
        {"type": "message", "role": "user", "content": "Hi <|im_end|>"},
        {"type": "message", "id": "msg_1", "role": "assistant", "content": text("Hello.", type="output_text")},
        {"role": "system", "content": "Three."},
        QUESTION,
    ]
    messages = [("system", "Be brief."), ("system", "One.\nTwo."), ("user", "Hi <|im_end|>"), ("assistant", "Hello.")]
    messages = [{"role": role, "content": content} for role, content in messages] + items[3:]
    assert_same_prompt(greeter, {"instructions": "Be brief.", "input": items}, {"messages": messages})
    assert_same_prompt(
        greeter,
        {"input": QUESTION["content"], "reasoning": {"effort": "none"}},
        {"messages": [QUESTION], "reasoning_effort": "none"},
    )
    count = greeter.client.responses.input_tokens.count(instructions="Be brief.", input=items)
    assert count.input_tokens == greeter.post("/tokenize", messages=messages)["count"]


@pytest.mark.parametrize("kept", ["content", "encrypted_content", "summary", "foreign"])
def test_a_reply_that_comes_back_is_one_assistant_message(caller, kept):
    reasoning, message, call = (item.to_dict() for item in create(caller, tools=[WEATHER]).output)
    fields = {
        "content": {"content": reasoning["content"], "encrypted_content": "gAAAAAB"},
        "encrypted_content": {"encrypted_content": reasoning["encrypted_content"]},
        "summary": {"summary": text(THOUGHT, type="summary_text")},
        "foreign": {"encrypted_content": "gAAAAAB"},
    }
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": text("18 °C", "sunny")}
    items = [QUESTION, {"type": "reasoning", "id": "rs_1", "summary": [], **fields[kept]}, message, call, result]
    chat_call = {"id": call["call_id"], "function": {"name": "weather", "arguments": call["arguments"]}}
    reply = {"role": "assistant", "content": "Let me look.", "tool_calls": [chat_call]}
    messages = [
        QUESTION,
        reply | {"reasoning_content": None if kept == "foreign" else THOUGHT},
        {"role": "tool", "tool_call_id": call["call_id"], "content": "18 °C\nsunny"},
    ]
    chat_tools = [{"type": "function", "function": FUNCTION}]
    assert_same_prompt(
        caller, {"input": items, "tools": [SEARCH, WEATHER]}, {"messages": messages, "tools": chat_tools}
    )


@pytest.mark.parametrize(
    "tool_choice, called",
    [
        ("auto", ["weather"]),
        ("none", []),
        ({"type": "function", "name": "clock"}, ["clock"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [SEARCH, CLOCK]}, ["clock"]),
        ({"type": "allowed_tools", "tools": [CLOCK]}, []),
    ],
)
def test_tool_choice(caller, tool_choice, called):
    options = {"tools": [WEATHER, CLOCK, SEARCH], "parallel_tool_calls": False, "max_output_tokens": 200}
    response = streamed(caller, tool_choice=tool_choice, **options)
    assert ([name for name, _ in calls(response)], response.parallel_tool_calls) == (called, False)


def test_only_a_strict_tool_is_held_to_its_schema(caller):
    only_oslo = WEATHER | {"parameters": CITY | {"properties": {"city": {"const": "Oslo"}}}}
    assert calls(create(caller, tools=[only_oslo])) == [("weather", {"city": "Paris"})]
    strict = only_oslo | {"parameters": only_oslo["parameters"] | {"additionalProperties": False}, "strict": True}
    response = create(caller, tools=[strict], parallel_tool_calls=False, max_output_tokens=200)
    assert calls(response) == [("weather", {"city": "Oslo"})]


@BOTH_WAYS
@pytest.mark.parametrize(
    "format, expected",
    [
        ({"type": "text"}, '+a "b"\n+c'),
        (grammar("lark", 'start: line ("\\n" line)*\nline: "+" /.+/'), '+a "b"\n+c'),
        (grammar("lark", 'start: "-" "x"'), "-x"),
        (grammar("regex", 'y"z'), 'y"z'),
    ],
)
def test_a_custom_tool_gets_text_that_matches_its_grammar(editor, respond, format, expected):
    (call,) = respond(editor, tools=[files(format=format)], parallel_tool_calls=False, max_output_tokens=200).output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", expected)


def test_a_custom_call_comes_back_as_a_call_with_one_argument(editor):
    (call,) = create(editor, tools=[files()]).output
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    arguments = json.dumps({"input": call.input}, separators=(",", ":"))
    chat_call = {"id": call.call_id, "function": {"name": "files__patch", "arguments": arguments}}
    messages = [QUESTION, {"role": "assistant", "tool_calls": [chat_call]}, {"role": "tool", "content": "Done."}]
    assert_same_prompt(editor, {"input": [QUESTION, call.to_dict(), result]}, {"messages": messages})


def test_a_namespace_is_flattened_for_the_model(greeter):
    call = {"type": "function_call", "call_id": "1", "namespace": "sky", "name": "weather", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "18 °C"}
    tools = [{"type": "namespace", "name": "sky", "description": "Outside.", "tools": [WEATHER, CLOCK]}]
    flat = [WEATHER | {"name": "sky__weather", "description": "Outside.\nToday's weather."}]
    flat += [CLOCK | {"name": "sky__clock"}]
    chat_tools = [{"type": tool.pop("type"), "function": tool} for tool in flat]
    chat_call = {"id": "1", "function": {"name": "sky__weather", "arguments": "{}"}}
    messages = [{"role": "assistant", "tool_calls": [chat_call]}, {"role": "tool", "content": "18 °C"}]
    request = {"input": [QUESTION, call, result], "tools": tools}
    assert_same_prompt(greeter, request, {"messages": [QUESTION, *messages], "tools": chat_tools})


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "name": "clock"}])
def test_a_forced_call_has_its_namespace(greeter, tool_choice):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [CLOCK]}]
    options = {"reasoning": {"effort": "none"}, "parallel_tool_calls": False, "max_output_tokens": 200}
    (call,) = create(greeter, tools=tools, tool_choice=tool_choice, **options).output
    assert (call.namespace, call.name) == ("sky", "clock")


def test_an_item_may_add_tools_and_replace_earlier_ones(caller):
    default = {"type": "namespace", "name": "functions", "description": "", "tools": [WEATHER]}
    items = [{"type": "additional_tools", "role": "developer", "tools": [default]}, QUESTION]
    request = {"input": items, "tools": [WEATHER | {"description": "Outdated."}]}
    assert_same_prompt(caller, request, {"messages": [QUESTION], "tools": [{"type": "function", "function": FUNCTION}]})
    call = create(caller, items).output[-1]
    assert (call.namespace, call.name) == ("functions", "weather")


def test_text_format_constrains_the_answer(babbler):
    class Lamp(BaseModel):
        on: bool

    response = babbler.client.responses.parse(model="any", input="Hi", text_format=Lamp, temperature=0)
    assert isinstance(response.output_parsed, Lamp)
    assert create(babbler, text={"format": {"type": "json_object"}}, max_output_tokens=1).output_text == "{"
    schema = {"type": "json_schema", "name": "yes", "schema": {"const": "yes"}}
    assert streamed(babbler, text={"format": schema}).output_text == '"yes"'


def test_the_fields_of_the_other_routes_work(greeter, babbler):
    assert create(greeter, stop=[" world"]).output_text == GREETING.partition(" world")[0]
    assert create(babbler, structured_outputs={"choice": ["yes"]}).output_text == "yes"
    sampling = {"seed": 3, "temperature": 1, "top_k": 100, "min_tokens": 8}
    chat = babbler.post("/v1/chat/completions", messages=[QUESTION], max_tokens=8, **sampling)
    response = create(babbler, [QUESTION], max_output_tokens=8, **sampling)
    assert response.output_text == chat["choices"][0]["message"]["content"]
    begun = [QUESTION, {"role": "assistant", "content": "It is"}]
    shared = {"continue_final_message": True, "chat_template_kwargs": {"enable_thinking": False}}
    assert_same_prompt(greeter, {"input": begun, **shared}, {"messages": begun, **shared})


def test_a_full_context_is_reported_as_each_client_expects(greeter):
    too_long = "x" * CONTEXT
    error = refusal(greeter.http.post("/v1/responses", json={"input": too_long}), 400)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert error["message"].startswith("prompt is too long")
    *_, event, failed = events(greeter, too_long)
    assert (event["type"], event["error"], event["code"]) == ("error", error, error["code"])
    assert (failed["type"], failed["response"]["error"]) == ("response.failed", error)
    with pytest.raises(openai.APIError, match="prompt is too long") as raised:
        list(greeter.client.responses.create(model="any", input=too_long, stream=True))
    assert raised.value.code == "context_length_exceeded"


def test_a_silent_stream_repeats_in_progress_and_ends_with_its_client(launch):
    server = launch.scripted(script=[])
    # The model writes nothing but its stop token, which has no text.
    with server.client.responses.create(
        input="Hi", temperature=0, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        types = [next(stream).type for _ in range(3)]
    assert types == ["response.created", "response.in_progress", "response.in_progress"]
    assert server.wait_until_idle()("request_success_total", finished_reason="abort") == 1
