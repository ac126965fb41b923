"""Each family's reasoning: kept out of the answer, switched on and off, and skipped where an answer is read."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
from conftest import Launcher
from harness.checks import output_of, refusal
from harness.constraints import ask, json_format
from harness.scripted import (
    AVOID_REPEATS,
    GEMMA4,
    GPT_OSS,
    MINISTRAL,
    QWEN,
    SMOLLM3,
    TAGS,
    WITHOUT_TOOLS,
    Style,
    write_model,
)
from harness.server import Server, environment
from safetensors.numpy import load

ANSWER = '{"sum": 4}'
NEXT_MESSAGE = ["<|end|>", "<|start|>", "assistant", "<|channel|>"]
ANALYSIS = ["<|channel|>", "analysis", "<|message|>", "Two and two."]
REASONERS = {
    "gpt-oss": (GPT_OSS, [*ANALYSIS, *NEXT_MESSAGE, "final", "<|message|>", ANSWER]),
    "gemma4": (GEMMA4, ["<|channel>", "thought", "\nTwo and two.\n", "<channel|>", ANSWER]),
    "ministral": (MINISTRAL, ["[THINK]", "Two and two.", "[/THINK]", ANSWER]),
    "smollm3": (SMOLLM3, ["<think>", "\nTwo and two.\n", "</think>", "\n" + ANSWER]),
}
# How a prompt ends when the reply is to start with its answer.
ANSWER_STARTS = {
    "gpt-oss": "<|start|>assistant<|channel|>final<|message|>",
    "gemma4": "<|turn>model\n<|channel>thought\n<channel|>",
    "ministral": "[/INST][THINK][/THINK]",
    "smollm3": "<|im_start|>assistant\n<think>\n\n</think>\n",
}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
QUESTION = [{"role": "user", "content": "Sum?"}]
ADD = {"type": "function", "function": {"name": "add", "description": "Adds it's numbers.", "parameters": {}}}


def prompt(server: Server, **fields: Any) -> str:
    tokens = server.post("/tokenize", **{"messages": QUESTION} | fields)["tokens"]
    return str(server.post("/detokenize", tokens=tokens)["prompt"])


@pytest.mark.parametrize("family", REASONERS)
def test_reasoning_and_answer_come_apart_without_markers(launch: Launcher, family: str) -> None:
    style, script = REASONERS[family]
    server = launch.scripted(style=style, script=script)
    schema = json_format({"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]})
    # The start of a stop string is held back, and must not slip past a marker.
    for fields in [{}, {"skip_special_tokens": False}, {"stop": ["final!", "two.!"]}, schema]:
        extra = {**THINKING, **AVOID_REPEATS, **fields}
        [choice] = server.chat(QUESTION, extra_body=extra, max_tokens=50).choices
        assert (choice.message.reasoning_content, choice.message.content) == ("Two and two.", ANSWER), fields
        deltas = [chunk.choices[0].delta for chunk in server.chat(QUESTION, extra_body=extra, stream=True)]
        assert "".join(delta.content or "" for delta in deltas) == ANSWER
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Two and two."


@pytest.mark.parametrize("family", REASONERS)
def test_the_command_line_prints_only_the_answer(tmp_path_factory: pytest.TempPathFactory, family: str) -> None:
    folder = tmp_path_factory.mktemp("run")
    model = write_model(tmp_path_factory.mktemp("model"), *REASONERS[family])
    (folder / "text.txt").write_text("Two apples and two pears.")
    options = ["-m", str(model), "--threads", "1", "--thinking", "on", "--presence-penalty", "2"]
    for command in [["chat", "Sum?"], ["ask", str(folder / "text.txt"), "Sum?"]]:
        arguments = [os.environ["REKINDLE_BIN"], *command, *options]
        assert output_of(*arguments, env=environment(folder)) == ANSWER + "\n"
        reply = json.loads(output_of(*arguments, "--json", env=environment(folder)))
        assert reply["reasoning"] == "Two and two."


@pytest.mark.parametrize("family", REASONERS)
def test_thinking_can_be_turned_off_and_a_decision_is_read_where_the_answer_starts(
    launch: Launcher, family: str
) -> None:
    style = REASONERS[family][0]
    start = ANSWER_STARTS[family]
    # It says yes only after the marker that starts its answer, and `Hm` to anything else.
    marker = max([*style.special, *style.tags], key=lambda marker: start.rfind(marker))
    server = launch.scripted(style=style, script=["Hm", "\n" if start.endswith("\n") else marker, "Y"])
    assert prompt(server, reasoning_effort="none").endswith(start)
    assert prompt(server, reasoning_effort="none") == prompt(server, chat_template_kwargs={"enable_thinking": False})
    assert not prompt(server, **THINKING).endswith(start)
    assert prompt(server).endswith(start) == (family in ("gemma4", "smollm3"))

    answer = server.post("/v1/systemone", state="Rain.", questions={"q": {"type": "noul", "instructions": "Wet?"}})
    assert answer["answers"]["q"]["label_mass"] > 0.99


def test_qwen3_thinks_unless_told_not_to(launch: Launcher) -> None:
    server = launch.scripted(style=QWEN)
    assert prompt(server) == prompt(server, **THINKING) != prompt(server, reasoning_effort="none")


def test_a_model_that_only_has_the_tags_cannot_escape_a_constraint_into_them(launch: Launcher) -> None:
    server = launch.scripted(style=replace(WITHOUT_TOOLS, tags=TAGS), script=["<think>", "Once upon a time"])
    [choice] = ask(server, {"guided_choice": ["five"]}).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("five", "stop")


def test_a_constraint_and_a_prefill_hold_in_harmony_s_final_channel(launch: Launcher) -> None:
    server = launch.scripted(style=GPT_OSS, script=REASONERS["gpt-oss"][1])
    [choice] = ask(server, {"guided_choice": ["five"], **AVOID_REPEATS}).json()["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("Two and two.", "five")
    reply = ask(server, {"guided_choice": ["five"], "return_prompt_text": True}, "fi").json()
    assert reply["prompt_text"].endswith(ANSWER_STARTS["gpt-oss"] + "fi")
    assert reply["choices"][0]["message"]["content"] == "ve"


def test_a_prefill_goes_on_from_a_block_that_the_template_opens(launch: Launcher) -> None:
    server = launch.scripted(style=replace(SMOLLM3, template="open-think"))
    for prefill, ending, field in [
        ("Sure", "<think>\n\n</think>\n\nSure", "content"),
        ("<think>\nSo", "<think>\nSo", "reasoning_content"),
        ("So.</think>Sure", "<think>\nSo.</think>Sure", "content"),
    ]:
        reply = ask(server, {"return_prompt_text": True, "max_tokens": 1}, prefill).json()
        assert reply["prompt_text"].endswith("<|im_start|>assistant\n" + ending)
        assert reply["choices"][0]["message"][field] == "Hello"


def test_a_prefill_that_the_template_puts_into_its_block_goes_on_as_reasoning(launch: Launcher, tmp_path: Path) -> None:
    (tmp_path / "inside.jinja").write_text(
        "{% set start = '<|im_start|>assistant\\n' + ('<think></think>' if enable_thinking is false else '<think>\\n') %}"
        "{% for turn in messages %}{{ start if turn.role == 'assistant' }}{{ turn.content }}<|im_end|>{% endfor %}"
        "{{ start if add_generation_prompt }}"
    )
    server = launch.scripted(style=replace(QWEN, template="inside", folder=tmp_path), script=[" on.", "</think>", "Hi"])
    reply = ask(server, {"reasoning_effort": "high", "return_prompt_text": True}, "Go").json()
    message = reply["choices"][0]["message"]
    assert reply["prompt_text"].endswith("<think>\nGo")
    assert (message["reasoning"], message["content"]) == (" on.", "Hi")
    assert ask(server, {"max_tokens": 1}, "Go").json()["choices"][0]["message"]["content"] == " on."


def test_a_harmony_message_to_a_tool_is_a_call(launch: Launcher) -> None:
    header = ["commentary to=functions.add ", "<|constrain|>", "json", "<|message|>"]
    server = launch.scripted(style=GPT_OSS, script=[*ANALYSIS, *NEXT_MESSAGE, *header, ANSWER, "<|call|>", "more"])
    assert "Adds it's numbers." in prompt(server, tools=[ADD])
    [choice] = server.chat(QUESTION, tools=[ADD], max_tokens=50, extra_body=AVOID_REPEATS).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, call.function.arguments, choice.message.content) == ("add", ANSWER, None)
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Two and two.", "tool_calls")


def test_under_the_tool_prompt_a_model_cannot_start_a_call_in_its_own_format(launch: Launcher) -> None:
    server = launch.scripted(style=GEMMA4, script=["<|tool_call>", "call:add{}"])
    assert server.chat(QUESTION, max_tokens=2).choices[0].message.content == "call:add{}"
    assert server.chat(QUESTION, tools=[ADD], max_tokens=2).choices[0].message.content != "call:add{}"


def test_a_template_that_only_describes_tools_is_shown_earlier_calls(launch: Launcher) -> None:
    server = launch.scripted(style=SMOLLM3)
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a":[2,2]}'}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "4"}]
    text = prompt(server, messages=QUESTION + turns, tools=[ADD])
    assert f"{ADD}\nCall it as" in text
    assert 'assistant\n<tool_call>\n{"name": "add", "arguments": {"a": [2, 2]}}\n</tool_call><|im_end|>' in text
    assert "user\n<tool_response>\n4\n</tool_response><|im_end|>" in text
    overriding = [{"role": "system", "content": "/system_override"}, *QUESTION]
    assert "Adds it's numbers." in prompt(server, messages=overriding, tools=[ADD])


@pytest.mark.parametrize("style", [GPT_OSS, SMOLLM3], ids=["gpt-oss", "smollm3"])
def test_no_system_message_is_dropped(launch: Launcher, style: Style) -> None:
    first, second, third = ({"role": "system", "content": word} for word in ["Aye.", "Bee.", "Sea."])
    text = prompt(launch.scripted(style=style), messages=[first, second, *QUESTION, third])
    assert text.index("Aye.\n\nBee.") < text.index("Sum?") < text.index("Sea.")


def test_later_system_messages_reach_a_template_that_refuses_them(launch: Launcher, tmp_path: Path) -> None:
    (tmp_path / "strict.jinja").write_text(
        "{% for turn in messages %}"
        "{{ raise_exception('Too late.') if turn.role == 'system' and not loop.first }}"
        "{{ turn.role }}: {{ turn.content }}<|im_end|>{% endfor %}"
    )
    first, second, third = ({"role": "system", "content": word} for word in ["Aye.", "Bee.", "Sea."])
    server = launch.scripted(style=replace(QWEN, template="strict", folder=tmp_path))
    text = prompt(server, messages=[first, second, *QUESTION, third])
    assert text == "system: Aye.\n\nBee.<|im_end|>user: Sum?\n\nSea.<|im_end|>"


@pytest.mark.parametrize("style", [GPT_OSS, SMOLLM3], ids=["gpt-oss", "smollm3"])
def test_stored_texts_have_the_same_tokens_on_any_day(launch: Launcher, style: Style) -> None:
    def tokens(zone: str) -> tuple[list[int], list[bytes]]:
        server = launch.scripted(style=style, env={"TZ": zone})
        ids = [server.post("/v1/contexts", **body)["id"] for body in [{"text": "Rain."}, {"messages": QUESTION}]]
        files = [server.http.get(f"/v1/contexts/{id}/file").content for id in ids]
        inline = server.post("/v1/chat/completions", messages=QUESTION, document="Rain.", return_token_ids=True)
        plain.add(prompt(server))
        return inline["prompt_token_ids"], [load(file)["tokens"].tobytes() for file in files]

    plain: set[str] = set()
    assert tokens("AAA+12") == tokens("BBB-13")
    assert len(plain) == 2


@pytest.mark.parametrize(("style", "switch"), [(GPT_OSS, "Effort: high"), (SMOLLM3, " /think")], ids=["oss", "smol"])
def test_a_switch_that_precedes_a_document_has_it_read_again(launch: Launcher, style: Style, switch: str) -> None:
    server, text = launch.scripted(style=style), "Rain. " * 50

    def reply(**fields: Any) -> Any:
        return server.post("/v1/chat/completions", messages=QUESTION, temperature=0, **fields)

    def reused(**fields: Any) -> int:
        return int(reply(**fields)["usage"]["prompt_tokens_details"]["cached_tokens"])

    context = server.post("/v1/contexts", text=text)
    server.forget()
    assert reused(context=context["id"], reasoning_effort="none") >= context["tokens"]
    assert reused(context=context["id"], reasoning_effort="high") < 100
    assert reused(context=context["id"], reasoning_effort="high") > 300
    assert switch in reply(document=text, reasoning_effort="high", return_prompt_text=True)["prompt_text"]
    server.http.delete(f"/v1/contexts/{context['id']}").raise_for_status()
    assert reused(document=text, reasoning_effort="medium" if style is GPT_OSS else "high") < 100

    without_text = server.post("/v1/contexts", text=text, no_text=True)["id"]
    assert reused(context=without_text) > 300
    error = refusal(ask(server, {"context": without_text, "reasoning_effort": "high"}), 400)
    assert (error["param"], "reasoning_effort" in error["message"]) == ("context", True)


def test_deleting_a_conversation_erases_the_copy_with_today_s_date(launch: Launcher) -> None:
    server, messages = launch.scripted(style=SMOLLM3), [{"role": "user", "content": "Rain. " * 50}]
    context = server.post("/v1/contexts", messages=messages)["id"]
    server.chat(messages)
    assert server.chat(messages).usage.prompt_tokens_details.cached_tokens > 300
    server.http.delete(f"/v1/contexts/{context}").raise_for_status()
    assert server.chat(messages).usage.prompt_tokens_details.cached_tokens < 100


@pytest.mark.parametrize("family", REASONERS)
def test_stop_strings_count_only_in_the_answer(launch: Launcher, family: str) -> None:
    style, script = REASONERS[family]
    server, extra = launch.scripted(style=style, script=script), {**THINKING, **AVOID_REPEATS}
    for stop, content in [(["and", "\n", "final"], ANSWER), (["Two", ": "], '{"sum"')]:
        [choice] = server.chat(QUESTION, stop=stop, extra_body=extra).choices
        assert (choice.message.reasoning, choice.message.content) == ("Two and two.", content)


def test_earlier_reasoning_is_taken_under_either_name(launch: Launcher) -> None:
    server, result = launch.scripted(style=QWEN), {"role": "tool", "content": "4"}
    reply = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}
    for name in ("reasoning", "reasoning_content"):
        assert "MY PLAN" in prompt(server, messages=[*QUESTION, reply | {name: "MY PLAN"}, result])


def test_granite_3_3_has_its_own_switch_and_wraps_its_answer(launch: Launcher, tmp_path: Path) -> None:
    (tmp_path / "wrapping.jinja").write_text(
        "{{ 'Use <think></think> and <response></response>.' if thinking }}{{ messages[-1].content }}<|im_end|>"
    )
    script = ["<think>", "Hm.", "</think><resp", "onse>1 <", " 2</res", "ponse>"]
    server = launch.scripted(style=replace(WITHOUT_TOOLS, template="wrapping", folder=tmp_path), script=script)
    assert (prompt(server)[:3], prompt(server, reasoning_effort="high")[:3]) == ("Sum", "Use")
    message = server.chat(QUESTION, reasoning_effort="high").choices[0].message
    assert (message.reasoning, message.content) == ("Hm.", "1 < 2")
