"""Counts the prompt tokens that a server computes in an agent's tool loop, beside those that had changed.

python scripts/tool_loop.py rekindle serve -m MODEL.gguf --cache-dir FOLDER
python scripts/tool_loop.py llama-server -m MODEL.gguf -c 32768

It starts the server on a free loopback port, and restarts it midway. A user asks a question every few turns, after which
the chat template drops the earlier reasoning. The model is made to reason in digits, which come back as the same tokens
whatever its weights are, and the script adds the calls and their results.
"""

import argparse
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

TURNS = 30
TURNS_PER_QUESTION = 6
REASONING_TOKENS = 150
START_SECONDS = 300
SYSTEM = " ".join(f"Rule {rule}: read file {rule * 7} before you change it." for rule in range(100))
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "read", "description": "Reads a file", "parameters": PARAMETERS}}]


class Server:
    def __init__(self, port: int, is_llama: bool) -> None:
        self.url, self.is_llama = f"http://127.0.0.1:{port}", is_llama

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as response:
            return json.loads(response.read() or "null")

    def wait_until_healthy(self) -> None:
        for _ in range(10 * START_SECONDS):
            try:
                self.call("/health")
                return
            except OSError:
                time.sleep(0.1)
        raise TimeoutError("the server did not start")

    def tokens(self, text: str) -> list[int]:
        body = {"content": text} if self.is_llama else {"prompt": text, "add_special_tokens": False}
        return list(self.call("/tokenize", body)["tokens"])

    def prompt_tokens(self, chat: dict[str, Any]) -> list[int]:
        if self.is_llama:
            return self.tokens(self.call("/apply-template", chat)["prompt"])
        return list(self.call("/tokenize", chat)["tokens"])

    def reason(self, chat: dict[str, Any], settings: dict[str, Any]) -> tuple[str, Any]:
        """Returns the model's reasoning, and the request's usage."""
        reply = self.call("/v1/chat/completions", chat | settings)
        return reply["choices"][0]["message"]["reasoning_content"], reply["usage"]


@contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command + address, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(port, is_llama="llama-server" in command[0])
            server.wait_until_healthy()
            yield server
        finally:
            process.terminate()


class Agent:
    def __init__(self, returns_reasoning: bool) -> None:
        self.returns_reasoning = returns_reasoning
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": SYSTEM}]
        self.seen: list[list[int]] = [[]]

    def turn(self, server: Server, number: int) -> tuple[int, int, int]:
        """Returns the prompt's tokens, those that differ from every earlier turn, and those that were computed."""
        if number % TURNS_PER_QUESTION == 0:
            self.messages.append({"role": "user", "content": f"Find out why test {number} fails."})
        chat = {"messages": self.messages, "tools": TOOLS}
        prompt = server.prompt_tokens(chat)
        only_digits = {str(token): 100 for token in server.tokens("0123456789")}
        settings = {"max_tokens": REASONING_TOKENS, "logit_bias": only_digits, "temperature": 1, "seed": number}
        reasoning, usage = server.reason(chat, settings)
        if usage["prompt_tokens"] != len(prompt):
            raise RuntimeError("the server tokenizes a chat otherwise than it answers one")

        unchanged = max(len(os.path.commonprefix([prompt, earlier])) for earlier in self.seen)
        self.seen.append(prompt + server.tokens(reasoning))
        self.add_reply(number, reasoning)
        return len(prompt), len(prompt) - unchanged, len(prompt) - usage["prompt_tokens_details"]["cached_tokens"]

    def add_reply(self, number: int, reasoning: str) -> None:
        reply: dict[str, Any] = {"role": "assistant", "content": ""}
        if self.returns_reasoning:
            reply["reasoning_content"] = reasoning
        if (number + 1) % TURNS_PER_QUESTION == 0:
            self.messages.append(reply | {"content": "It reads a file that another test removes."})
            return
        call = {"name": "read", "arguments": json.dumps({"path": f"src/file{number}.py"})}
        result = "".join(f"def step_{line}(): return {line * number}\n" for line in range(5 + number * 7 % 30))
        self.messages.append(reply | {"tool_calls": [{"id": f"call{number}", "type": "function", "function": call}]})
        self.messages.append({"role": "tool", "tool_call_id": f"call{number}", "content": result})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--no-reasoning", action="store_true", help="never send reasoning back, as many clients do")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    agent, counts = Agent(returns_reasoning=not arguments.no_reasoning), []
    # llama-server keeps nothing across a restart, unless it has a folder for it and is told to save and restore.
    saves_slot = "--slot-save-path" in arguments.command
    for numbers in (range(TURNS // 2), range(TURNS // 2, TURNS)):
        with serving(arguments.command) as server:
            if saves_slot and numbers.start > 0:
                server.call("/slots/0?action=restore", {"filename": "slot"})
            counts += [agent.turn(server, number) for number in numbers]
            if saves_slot:
                server.call("/slots/0?action=save", {"filename": "slot"})
    for number, (tokens, changed, computed) in enumerate(counts):
        print(f"turn {number + 1}: {tokens} tokens, {changed} changed, {computed} computed")
    tokens, changed, computed = map(sum, zip(*counts, strict=True))
    most = max(computed - changed for _, changed, computed in counts)
    print(f"all: {tokens} tokens, {changed} changed, {computed} computed; at most {most} more than changed in a turn")


if __name__ == "__main__":
    main()
