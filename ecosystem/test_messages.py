"""Anthropic's Messages: what the model is shown, and how its reply is sent."""

import json
from itertools import groupby
from typing import Any

import pytest
from anthropic.types import Message, ModelInfo
from conftest import Launcher
from harness.messages import CITY, QUESTION, WEATHER, body, events, prompt_tokens, whole_and_streamed
from harness.scripted import FIXTURES, GREETING
from harness.server import Server
from transformers import AutoTokenizer

THOUGHT = ["<think>", "\nThe user", " is in Paris.\n", "</think>"]
CALL = ["<tool_call>", '\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Pa', 'ris"}}\n', "</tool_call>"]
CHAT_WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Today's weather.", "parameters": CITY},
}
NO_THINKING = {"type": "disabled"}


def text(words: str) -> dict[str, str]:
    return {"type": "text", "text": words}


def user(*blocks: Any) -> dict[str, Any]:
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": list(blocks)}


def turn(role: str, content: str, **fields: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **fields}


def tool_use(id: str, city: str) -> dict[str, Any]:
    return {"type": "tool_use", "id": id, "name": "weather", "input": {"city": city}}


def tool_result(id: str, content: Any, **fields: Any) -> dict[str, Any]:
    return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}


def blocks(message: Message) -> list[tuple[str, Any]]:
    """Each block's type, and what it says."""
    said = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [(block.type, getattr(block, said[block.type])) for block in message.content]


@pytest.fixture(scope="module")
def caller(launch_shared: Launcher) -> Server:
    """A model that reasons, says a word and calls `WEATHER`."""
    return launch_shared.scripted(script=[*THOUGHT, "\n\nLooking.\n", *CALL])


@pytest.fixture(scope="module")
def random_qwen(launch_shared: Launcher) -> Server:
    """Random weights, so that any difference between two prompts shows in the replies."""
    return launch_shared(FIXTURES / "qwen3", "--threads", "1")


BILLING = text("x-anthropic-billing-header: cc_version=2.1.181; cch=1a2b3;")
DOCUMENT = {
    "type": "document",
    "title": "Notes",
    "source": {"type": "text", "media_type": "text/plain", "data": "Rain."},
}
CALLS = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in ["Zürich", "Oslo"]]
# The fields of a request, and the arguments for `apply_chat_template` that give its prompt.
PROMPTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "system string": ({"system": "Be brief."}, {"conversation": [turn("system", "Be brief."), *QUESTION]}),
    "system blocks": (
        {"system": [BILLING, text("Be brief."), text("Be kind.") | {"cache_control": {"type": "ephemeral"}}]},
        {"conversation": [turn("system", "Be brief.\nBe kind."), *QUESTION]},
    ),
    "consecutive messages": (
        {"messages": [turn("user", "A"), user(DOCUMENT), turn("assistant", "B"), assistant(text("C")), *QUESTION]},
        {"conversation": [turn("user", "A\nNotes\nRain."), turn("assistant", "B\nC"), *QUESTION]},
    ),
    "later system messages": (
        {"messages": [turn("system", "Gone.", clear_at="next_user_message"), *QUESTION, turn("system", "In French.")]},
        {"conversation": [*QUESTION, turn("system", "In French.")]},
    ),
    "tool results": (
        {
            "tools": [{"type": "web_search_20250305", "name": "web_search"}, WEATHER | {"defer_loading": True}],
            "messages": [
                *QUESTION,
                assistant(
                    {"type": "redacted_thinking", "data": "c2VjcmV0"},
                    {"type": "thinking", "thinking": "Two cities.", "signature": "of another server"},
                    text("Looking."),
                    tool_use("a", "Zürich"),
                    tool_use("b", "Oslo"),
                ),
                user(tool_result("a", [text("18 °C"), text("sunny")]), tool_result("b", "No data.", is_error=True)),
                {"role": "system", "content": [text("Be brief.")]},
            ],
        },
        {
            "tools": [CHAT_WEATHER],
            "conversation": [
                *QUESTION,
                turn("assistant", "Looking.", reasoning_content="Two cities.", tool_calls=CALLS),
                turn("tool", "18 °C\nsunny"),
                turn("tool", "Error: No data."),
                turn("system", "Be brief."),
            ],
        },
    ),
    "tool_choice none": ({"tools": [WEATHER], "tool_choice": {"type": "none"}}, {"conversation": QUESTION}),
    "thinking disabled": ({"thinking": NO_THINKING}, {"conversation": QUESTION, "enable_thinking": False}),
    "what changes nothing": (
        {
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "someone"},
            "cache_control": {"type": "ephemeral"},
            "mcp_servers": [],
        },
        {"conversation": QUESTION},
    ),
}


@pytest.mark.parametrize("name", PROMPTS)
def test_a_prompt_has_the_ids_of_apply_chat_template(random_qwen: Server, name: str) -> None:
    fields, arguments = PROMPTS[name]
    reference = AutoTokenizer.from_pretrained(random_qwen.model)
    ids = reference.apply_chat_template(**arguments, add_generation_prompt=True)["input_ids"]
    assert random_qwen.post("/v1/messages/count_tokens?beta=true", **body(**fields)) == {"input_tokens": len(ids)}

    # The cache is keyed by tokens. It supplies all of a prompt but its last token only if it has seen those very ids.
    random_qwen.post("/v1/completions", prompt=ids, max_tokens=1, cache_salt=name)
    usage = random_qwen.post("/v1/messages?beta=true", **body(**fields, max_tokens=1, cache_salt=name))["usage"]
    assert (usage["cache_read_input_tokens"], usage["input_tokens"]) == (len(ids) - 1, 1)


def test_text_and_usage(greeter: Server) -> None:
    cold, warm = whole_and_streamed(greeter, cache_salt="usage")
    expected = greeter.chat(QUESTION).usage
    for message, cached in [(cold, 0), (warm, expected.prompt_tokens - 1)]:
        assert (blocks(message), message.stop_reason, message.stop_sequence) == ([("text", GREETING)], "end_turn", None)
        assert (message.model, message.role, message.id[:4]) == (greeter.model, "assistant", "msg_")
        usage = message.usage
        assert (prompt_tokens(usage), usage.output_tokens) == (expected.prompt_tokens, expected.completion_tokens)
        assert usage.cache_read_input_tokens == cached


def test_stop_reasons(greeter: Server) -> None:
    for message in whole_and_streamed(greeter, max_tokens=2):
        assert (blocks(message), message.stop_reason) == ([("text", "Hello there")], "max_tokens")
    for message in whole_and_streamed(greeter, stop_sequences=["never", ", wi"]):
        assert (blocks(message), message.stop_reason) == ([("text", "Hello there")], "stop_sequence")
        assert message.stop_sequence == ", wi"


def test_max_tokens_of_zero_fills_the_cache(greeter: Server) -> None:
    cold, warm = whole_and_streamed(greeter, max_tokens=0, cache_salt="warming")
    assert [(message.content, message.usage.output_tokens) for message in (cold, warm)] == [([], 0)] * 2
    assert (cold.usage.cache_read_input_tokens, warm.usage.input_tokens) == (0, 1)


def test_a_final_assistant_message_is_continued(greeter: Server) -> None:
    fresh = greeter.post("/v1/messages/count_tokens", messages=QUESTION)["input_tokens"]
    for message in whole_and_streamed(greeter, messages=[*QUESTION, assistant(text("Well:"))]):
        assert (blocks(message), prompt_tokens(message.usage)) == ([("text", GREETING)], fresh + len("Well:"))


def test_thinking_text_and_a_call_are_blocks_of_their_own(caller: Server) -> None:
    for message in whole_and_streamed(caller, tools=[WEATHER], thinking={"type": "enabled", "budget_tokens": 1024}):
        said = [("thinking", "The user is in Paris."), ("text", "Looking."), ("tool_use", {"city": "Paris"})]
        assert (blocks(message), message.stop_reason) == (said, "tool_use")
        assert message.content[0].signature and message.content[2].name == "weather"
        assert 0 < message.usage.output_tokens_details.thinking_tokens <= len(THOUGHT)


def test_the_order_of_events(caller: Server) -> None:
    sent = [
        (event["type"], event.get("index"), event.get("delta", {}).get("type"))
        for event in events(caller, tools=[WEATHER])
    ]
    expected: list[Any] = [("message_start", None, None)]
    for index, deltas in enumerate([["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]]):
        expected += [("content_block_start", index, None), *(("content_block_delta", index, kind) for kind in deltas)]
        expected += [("content_block_stop", index, None)]
    expected += [("message_delta", None, None), ("message_stop", None, None)]
    assert [event for event, _ in groupby(sent)] == expected


def test_omitted_thinking_comes_back_in_its_signature(caller: Server) -> None:
    def next_prompt(message: Message) -> int:
        reply = assistant(*(block.to_dict() for block in message.content))
        messages = [*QUESTION, reply, user(tool_result(message.content[-1].id, "Sunny."))]
        return caller.post("/v1/messages/count_tokens", messages=messages, tools=[WEATHER])["input_tokens"]

    shown, _ = whole_and_streamed(caller, tools=[WEATHER])
    for omitted in whole_and_streamed(caller, tools=[WEATHER], thinking={"type": "adaptive", "display": "omitted"}):
        assert (blocks(omitted)[0], next_prompt(omitted)) == (("thinking", ""), next_prompt(shown))


def test_tool_choice_and_strict_schemas_are_enforced(greeter: Server) -> None:
    schema = {
        "type": "object",
        "properties": {"on": {"const": True}},
        "required": ["on"],
        "additionalProperties": False,
    }
    lamp = {"name": "lamp", "input_schema": schema, "strict": True}
    clock = {"name": "clock", "input_schema": {"type": "object", "additionalProperties": False}, "strict": True}
    for tools, choice, expected in [
        ([lamp, clock], {"type": "tool", "name": "clock"}, {}),
        ([lamp], {"type": "any", "disable_parallel_tool_use": True}, {"on": True}),
    ]:
        for message in whole_and_streamed(greeter, tools=tools, tool_choice=choice, thinking=NO_THINKING):
            assert (blocks(message), message.stop_reason) == ([("tool_use", expected)], "tool_use")


def test_parallel_calls_can_be_disabled(launch: Launcher) -> None:
    server = launch.scripted(script=[*CALL, '\n<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'])
    for disabled, inputs in [(False, [{"city": "Paris"}, {}]), (True, [{"city": "Paris"}])]:
        choice = {"type": "auto", "disable_parallel_tool_use": disabled}
        for message in whole_and_streamed(server, tools=[WEATHER], tool_choice=choice):
            assert blocks(message) == [("tool_use", input) for input in inputs]
            assert len({block.id for block in message.content}) == len(inputs)


def test_output_format(greeter: Server) -> None:
    format = {"type": "json_schema", "schema": {"const": {"sum": 4}}}
    for fields in [{"output_config": {"format": format}}, {"output_format": format}]:
        for message in whole_and_streamed(greeter, thinking=NO_THINKING, **fields):
            assert (json.loads(message.content[0].text), message.stop_reason) == ({"sum": 4}, "end_turn")


def test_numbers_keep_their_digits_in_both_directions(launch: Launcher) -> None:
    arguments = '{"id": 123456789012345678901234567890, "price": 1.50}'
    server = launch.scripted(
        script=["<tool_call>", f'\n{{"name": "weather", "arguments": {arguments}}}\n', "</tool_call>"]
    )
    reply = server.http.post("/v1/messages", json=body(tools=[WEATHER]))
    assert f'"input":{arguments}' in reply.text
    assert (
        "".join(event.get("delta", {}).get("partial_json", "") for event in events(server, tools=[WEATHER]))
        == arguments
    )

    def count(number: str) -> int:
        call = reply.json()["content"][0] | {"input": {"id": "NUMBER"}}
        request = json.dumps(body(messages=[*QUESTION, assistant(call), user(tool_result(call["id"], "Done."))]))
        counted = server.http.post("/v1/messages/count_tokens", content=request.replace('"NUMBER"', number))
        return counted.json()["input_tokens"]

    # Each byte is a token.
    assert [count(number) - count("1") for number in ["1.500", "1" * 40]] == [4, 39]


@pytest.mark.parametrize("limit", [{"max_tokens": len(THOUGHT) + 5}, {"stop_sequences": ["ris"]}])
def test_a_call_that_is_cut_short_is_not_offered_to_be_run(caller: Server, limit: dict[str, Any]) -> None:
    whole, streamed = whole_and_streamed(caller, tools=[WEATHER], **limit)
    assert [kind for kind, _ in blocks(whole)] == ["thinking", "text"]
    assert (whole.stop_reason, streamed.stop_reason) == ("max_tokens", "max_tokens")


def test_a_call_that_is_not_json_is_not_offered_to_be_run(launch: Launcher) -> None:
    server = launch.scripted(script=[*CALL[:3], 'ty": Paris}}\n', "</tool_call>"])
    whole = server.post("/v1/messages", **body(tools=[WEATHER]))
    assert (whole["content"], whole["stop_reason"]) == ([], "max_tokens")
    streamed = [event.get("delta", {}) for event in events(server, tools=[WEATHER])]
    assert "".join(delta.get("partial_json", "") for delta in streamed) == '{"city": Paris}'
    assert streamed[-2]["stop_reason"] == "max_tokens"


def test_a_stream_with_nothing_to_say_sends_pings(greeter: Server) -> None:
    [silent_token] = greeter.post("/tokenize", prompt="<|im_start|>")["tokens"]
    request = body(stream=True, max_tokens=-1, allowed_token_ids=[silent_token])
    with greeter.http.stream("POST", "/v1/messages", json=request) as response:
        names = (line for line in response.iter_lines() if line.startswith("event:"))
        assert [next(names), next(names)] == ["event: message_start", "event: ping"]


def test_a_document_and_a_named_context_stand_before_the_messages(greeter: Server) -> None:
    handbook = "A handbook. " * 20
    for fields in [{"document": handbook}, {"context": greeter.post("/v1/contexts", text=handbook)["id"]}]:
        expected = greeter.chat(QUESTION, extra_body=fields).usage.prompt_tokens
        assert [prompt_tokens(message.usage) for message in whole_and_streamed(greeter, **fields)] == [expected] * 2
        assert greeter.post("/v1/messages/count_tokens", **body(**fields)) == {"input_tokens": expected}


def test_the_client_lists_the_model(greeter: Server) -> None:
    [model] = greeter.anthropic.models.list()
    assert ModelInfo.model_validate(model.to_dict()) and model == greeter.anthropic.models.retrieve("any")
    assert (model.id, model.max_input_tokens) == (greeter.model, greeter.client.models.retrieve("any").max_model_len)
