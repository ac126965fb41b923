"""The line that the server logs for each request, and `RUST_LOG`."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Timer
from typing import Any

import httpx2
import pytest
from conftest import Launcher
from harness.server import WAIT_SECONDS, Server, environment, wait_for

REQUEST_LINE = re.compile(
    r"^ ?(?P<level>INFO|DEBUG) (?P<request>[A-Z]+ \S+ \d{3}) (?P<fields>.*total_ms=.*)\n", re.MULTILINE
)
HELLO = [{"role": "user", "content": "Hello. " * 20}]


class RequestLines:
    """Reads the request lines of a server's log in order."""

    def __init__(self, server: Server) -> None:
        self.server, self._position = server, 0

    def next(self, request: str, level: str = "INFO") -> dict[str, str]:
        """The fields of the next line, which must be that of `request`."""
        line = wait_for(lambda: REQUEST_LINE.search(self.server.log(), self._position), f"the line of {request}")
        self._position = line.end()
        assert (line["level"], line["request"]) == (level, request)
        return dict(field.split("=") for field in line["fields"].split())


def counts(fields: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in fields.items() if not name.endswith("_ms")}


def test_a_line_has_the_tokens_of_the_response_and_their_sources(launch: Launcher) -> None:
    lines = RequestLines(server := launch.scripted())
    for is_warm in [False, True]:
        usage = server.chat(HELLO, n=2).usage
        fields = lines.next("POST /v1/chat/completions 200")
        cached = usage.prompt_tokens_details.cached_tokens
        assert (cached > 0) == is_warm
        assert counts(fields) == {
            "prompt_tokens": str(usage.prompt_tokens),
            "completion_tokens": str(usage.completion_tokens),
            "cached_tokens": str(cached),
        } | ({"cached_from": f"device:{cached}"} if is_warm else {})
        assert float(fields["queue_ms"]) <= float(fields["first_token_ms"]) <= float(fields["total_ms"])

    # One reply to the same prompt, through each of the other routes that generate.
    expected = counts(fields) | {"completion_tokens": str(usage.completion_tokens // 2)}
    tokens = server.post("/tokenize", messages=HELLO)["tokens"]
    assert counts(lines.next("POST /tokenize 200")) == {}
    bodies: dict[str, Any] = {
        "/v1/completions": {"prompt": tokens},
        "/v1/messages": {"messages": HELLO},
        "/v1/responses": {"input": HELLO},
    }
    for route, body in bodies.items():
        for stream in [False, True]:
            server.http.post(route, json=body | {"stream": stream, "temperature": 0})
            assert counts(lines.next(f"POST {route} 200")) == expected


def test_decisions_and_contexts_log_their_tokens(launch: Launcher) -> None:
    lines = RequestLines(server := launch.scripted())
    questions = {"late": {"type": "noul", "instructions": "Is it late?"}}
    usage = server.post("/v1/systemone", state="It is noon.", questions=questions)["usage"]
    assert counts(lines.next("POST /v1/systemone 200")) == {"prompt_tokens": str(usage["input_tokens"])}

    context = server.post("/v1/contexts", text="A handbook. " * 20)
    assert counts(lines.next("POST /v1/contexts 200")) == {"prompt_tokens": str(context["tokens"])}
    file = server.http.get(f"/v1/contexts/{context['id']}/file").content
    assert counts(lines.next("GET /v1/contexts/{id}/file 200")) == {}
    server.http.post("/v1/contexts/import", content=file)
    assert counts(lines.next("POST /v1/contexts/import 200")) == {"prompt_tokens": str(context["tokens"])}

    reply = server.post("/v1/chat/completions", messages=HELLO, context=context["id"], cache_salt="cold")
    from_file = reply["cached_tokens_by_source"]["context"]
    assert from_file > 0 and lines.next("POST /v1/chat/completions 200")["cached_from"] == f"context:{from_file}"


def test_a_request_whose_client_leaves_is_logged_when_it_ends(launch: Launcher) -> None:
    lines = RequestLines(server := launch.scripted())
    endless = {"prompt": "Hi", "max_tokens": -1, "allowed_token_ids": server.post("/tokenize", prompt="x")["tokens"]}
    lines.next("POST /tokenize 200")
    with server.http.stream("POST", "/v1/completions", json=endless | {"stream": True}) as response:
        events = response.iter_lines()
        next(events)
        assert "/v1/completions" not in server.log()
    fields = lines.next("POST /v1/completions 200")
    assert (fields["error"], fields["prompt_tokens"]) == ("disconnected", "2") and int(fields["completion_tokens"]) > 0

    server.wait_until_idle()
    with server.unread(**endless):
        server.wait_for_metrics(lambda metrics: metrics("num_requests_running") == 1, "the reply to start")
    assert lines.next("POST /v1/completions 499")["error"] == "disconnected"


def test_even_trace_shows_nothing_that_a_client_wrote(launch: Launcher) -> None:
    server = launch.scripted("--api-key", "secret-key", script=["secret reply"], env={"RUST_LOG": "trace,hyper=trace"})
    lines, messages = RequestLines(server), [{"role": "user", "content": "secret"}]
    server.http.headers["x-api-key"] = "secret-key"
    body = {"model": "secret", "messages": messages, "max_tokens": 9, "cache_salt": "secret", "temperature": 0}
    assert "secret reply" in json.dumps(server.post("/v1/messages?secret", **body))
    lines.next("POST /v1/messages 200")
    for method, path, headers, request, error in [
        ("GET", "/v1/models/secret", {}, "GET /v1/models/{*name} 200", None),
        ("HEAD", "/v1/models", {}, "HEAD /v1/models 200", None),
        ("GET", "/v1/contexts/secret", {}, "GET /v1/contexts/{id} 404", "context_not_found"),
        ("GET", "/secret", {}, "GET (unknown) 404", "unknown_url"),
        ("SECRET", "/health", {}, "OTHER /health 405", "method_not_allowed"),
        ("POST", "/tokenize", {}, "POST /tokenize 400", "invalid_json"),
        ("GET", "/status", {"x-api-key": "secret-guess"}, "GET /status 401", "invalid_api_key"),
        ("GET", "/", {"origin": "https://secret.example"}, "GET / 403", "origin_not_allowed"),
    ]:
        server.http.request(method, path, headers=headers)
        assert lines.next(request).get("error") == error
    for path in ["/health", "/metrics", "/status", "/", "/page/main.js"]:
        server.http.get(path)
        assert counts(lines.next(f"GET {path} 200", "DEBUG")) == {}
    assert server.stop() == 0
    assert "secret" not in server.log().lower()


@pytest.mark.parametrize(
    ("setting", "logs_requests", "warning"),
    [
        ("rekindle::requests=off", False, None),
        ("verbose", True, 'ignoring RUST_LOG="verbose": verbose is not off, error, warn, info, debug or trace'),
        ("rekindle=loud", True, 'ignoring RUST_LOG="rekindle=loud"'),
    ],
)
def test_rust_log(launch: Launcher, setting: str, logs_requests: bool, warning: str | None) -> None:
    server = launch.scripted(env={"RUST_LOG": setting})
    for path in ["/health", "/v1/models"]:
        server.http.get(path).raise_for_status()
    assert server.stop() == 0
    assert [line["request"] for line in REQUEST_LINE.finditer(server.log())] == ["GET /v1/models 200"] * logs_requests
    assert warning in server.log() if warning else "RUST_LOG" not in server.log()


@contextmanager
def logging_to_a_pipe(model: str, folder: Path, requests: int) -> Iterator[subprocess.Popen[str]]:
    """A server that has answered `requests` while nobody read its standard error, which holds about 100 lines."""
    command = [os.environ["REKINDLE_BIN"], "serve", "--model", model, "--threads", "1"]
    with subprocess.Popen(command, env=environment(folder), stderr=subprocess.PIPE, text=True, pipesize=4096) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if "listening on" in line)
            with httpx2.Client(base_url=url, trust_env=False, timeout=WAIT_SECONDS) as http:
                for _ in range(requests):
                    http.get("/v1/models").raise_for_status()
            yield server
        finally:
            server.kill()


def test_a_standard_error_that_nobody_reads_holds_up_neither_requests_nor_the_exit(
    greeter: Server, tmp_path: Path
) -> None:
    with logging_to_a_pipe(greeter.model, tmp_path, 300) as server:
        server.terminate()
        assert server.wait(WAIT_SECONDS) == 0


def test_lines_that_do_not_fit_the_queue_are_counted(greeter: Server, tmp_path: Path) -> None:
    requests, written, dropped = 4400, 0, 0
    with logging_to_a_pipe(greeter.model, tmp_path, requests) as server:
        watchdog = Timer(WAIT_SECONDS, server.kill)
        watchdog.start()
        while written + dropped < requests and (line := server.stderr.readline()):
            written += "GET /v1/models 200" in line
            dropped += sum(map(int, re.findall(r"(\d+) log lines were dropped", line)))
        watchdog.cancel()
    assert dropped > 0 and written + dropped == requests
