"""An agent on a model with recurrent layers does not wait for its history to be read again."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from conftest import Launcher
from harness import programs
from harness.scripted import FIXTURES, OWN_TEMPLATES
from harness.server import Server

MODEL = FIXTURES / "families" / "qwen3_5"
FLAGS = ("--threads", "1", "--chat-template", str(OWN_TEMPLATES / "open-think.jinja"), "--cache-always-load")
TEXT = "".join(f"Line {line} says that the café opens at {line * 7 % 24}.\n" for line in range(50))
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
SLACK = 64


class Agent:
    """Keeps a conversation, and all that the servers have seen of it."""

    def __init__(self, returns_reasoning: bool) -> None:
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": TEXT}]
        self.returns_reasoning = returns_reasoning
        self.seen: list[list[int]] = [[]]

    def turn(self, server: Server, number: int) -> int:
        """Takes a turn, and returns how many more tokens were computed than had changed."""
        if number % 6 == 0:
            self.messages.append({"role": "user", "content": f"What does line {number} say about the café?"})
        # Each digit is a token, so the reasoning comes back as the model wrote it.
        digits = server.post("/tokenize", prompt="0123456789", add_special_tokens=False)["tokens"]
        fields = {"return_token_ids": True, "allowed_token_ids": digits}
        reply = server.chat(self.messages, tools=TOOLS, max_tokens=90, temperature=1, seed=number, extra_body=fields)
        prompt, choice = reply.prompt_token_ids, reply.choices[0]
        unchanged = max(len(os.path.commonprefix([prompt, earlier])) for earlier in self.seen)
        self.seen.append(prompt + choice.token_ids)

        message: dict[str, Any] = {"role": "assistant", "content": "It opens at noon."}
        if self.returns_reasoning:
            message["reasoning_content"] = choice.message.reasoning_content
        self.messages.append(message)
        if number % 6 < 5:
            call = {"name": "read", "arguments": json.dumps({"line": number})}
            message["tool_calls"] = [{"id": f"call{number}", "type": "function", "function": call}]
            self.messages.append({"role": "tool", "tool_call_id": f"call{number}", "content": TEXT[: 7 * number]})
        return int(unchanged - reply.usage.prompt_tokens_details.cached_tokens)


@pytest.fixture
def start(launch: Launcher, tmp_path: Path) -> Callable[..., Server]:
    return lambda *flags: launch(MODEL, *FLAGS, "--cache-dir", str(tmp_path), *flags)


@pytest.mark.parametrize("returns_reasoning", [True, False])
def test_a_tool_loop_with_a_restart_midway(start, returns_reasoning):
    agent, server = Agent(returns_reasoning), start()
    again = [agent.turn(server, number) for number in range(15)]
    assert server.stop() == 0
    server = start()
    again += [agent.turn(server, number) for number in range(15, 30)]
    assert min(again) >= 0 and max(again) <= SLACK, again


def test_a_tool_loop_whose_device_tier_is_too_small_for_its_snapshots(start):
    agent, server = Agent(returns_reasoning=True), start()
    sizes = server.http.get("/status").json()["pages"]
    assert server.stop() == 0
    server = start("--cache-device", str(100 * sizes["bytes_each"] + 4 * sizes["state_bytes"]))
    assert max(agent.turn(server, number) for number in range(14)) <= SLACK


@pytest.mark.parametrize("start_store", [programs.redis, programs.s3])
def test_a_tool_loop_that_alternates_between_replicas(launch, tmp_path, start_store):
    with start_store(tmp_path) as store:
        flags = (*FLAGS, "--cache-remote", store.url, "--cache-disk", "0")
        agent, replicas = Agent(returns_reasoning=True), [launch(MODEL, *flags, env=store.env) for _ in range(2)]
        for number in range(8):
            assert agent.turn(replicas[number % 2], number) <= SLACK
            # This waits for the replica's writes.
            assert replicas[number % 2].post("/reset_prefix_cache")["success"]


def test_an_edit_and_a_fork_go_on_from_the_message_before(start):
    agent, server = Agent(returns_reasoning=True), start()
    for number in range(9):
        agent.turn(server, number)
    history = agent.messages
    for index in [index for index, message in enumerate(history) if message["role"] == "user"]:
        agent.messages = [*history[:index], {"role": "user", "content": "Never mind."}]
        assert agent.turn(server, 1) <= SLACK
    agent.messages = history[:-2]
    assert agent.turn(server, 1) <= SLACK


def test_a_reply_that_a_stop_string_ended_is_not_read_again(start):
    server = start()
    digits = server.post("/tokenize", prompt="0123456789", add_special_tokens=False)["tokens"]
    options = {"max_tokens": 300, "temperature": 1, "seed": 1, "extra_body": {"allowed_token_ids": digits}}
    whole = server.complete(TEXT, **options).choices[0].text
    server.forget()
    stopped = server.complete(TEXT, stop=whole[200:206], **options).choices[0].text
    assert stopped == whole[:200]
    usage = server.complete(f"{TEXT}{stopped} Go on.", max_tokens=1).usage
    assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens < 10


def test_reasoning_stays_before_a_tools_result_and_is_dropped_at_a_question(start):
    agent, server = Agent(returns_reasoning=True), start()
    for number in range(6):
        agent.turn(server, number)

    def reasonings(messages: list[Any]) -> int:
        tokens = server.post("/tokenize", messages=messages, tools=TOOLS)["tokens"]
        return int(server.post("/detokenize", tokens=tokens)["prompt"].count("</think>"))

    assert reasonings(agent.messages[:-1]) == 5
    assert reasonings([*agent.messages, {"role": "user", "content": "And then?"}]) == 0


def test_256_questions_read_their_state_once_in_a_cache_that_holds_few_sequences(start):
    server = start()
    sizes = server.http.get("/status").json()["pages"]
    assert server.stop() == 0
    budget = 60 * sizes["bytes_each"] + 8 * sizes["state_bytes"]
    server = start("--cache-device", str(budget), "--cache-disk", "0")
    questions = {f"q{line}": {"type": "noul", "instructions": f"{line}: does it open early?"} for line in range(256)}
    together = server.post("/v1/systemone", state=TEXT, questions=questions)["answers"]

    metrics, state_tokens = server.metrics(), len(server.post("/tokenize", prompt=TEXT)["tokens"])
    prompts = metrics("prefix_cache_queries_total") // state_tokens
    assert metrics("prefix_cache_queries_total") - metrics("prompt_tokens_cached_total") < state_tokens + 80 * prompts
    assert server.http.get("/status").json()["tiers"][0]["max_bytes"] <= budget
    server.forget()
    assert (
        server.post("/v1/systemone", state=TEXT, questions={"q77": questions["q77"]})["answers"]["q77"]
        == together["q77"]
    )
