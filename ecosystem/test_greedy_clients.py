"""One client's requests must not lock the others out, nor take the server's memory."""

import json
import re
import resource
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx2
from harness.scripted import CONTEXT, GREETING
from harness.server import WAIT_SECONDS, wait_for

ENDLESS = {"prompt": "Hi", "max_tokens": CONTEXT - 8, "ignore_eos": True, "logprobs": 20}
# So that a slow machine cannot turn a test of a reader that is behind into one of a reader that is dropped.
PATIENT = {"REKINDLE_SEND_TIMEOUT": "6000"}


def load(server):
    requests = server.http.get("/status").json()["requests"]
    return requests["running"], requests["waiting"]


def steps_of_one_token(server):
    response = server.http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 1}, timeout=30)
    assert response.status_code == 200, response.text
    return int(response.headers["x-rekindle-steps"])


def test_finished_streams_that_are_never_read_hold_no_places(launch):
    server = launch.scripted(env=PATIENT)
    with ExitStack() as connections:
        for _ in range(8):
            connections.enter_context(server.unread(**ENDLESS | {"n": 128, "max_tokens": 50, "stream": True}))
        server.wait_for_metrics(lambda m: m("generation_tokens_total") == 8 * 128 * 50, "every reply")
        assert len(server.chat("Hi", n=128).choices) == 128


def test_endless_streams_that_fill_the_queue_keep_nobody_out(launch):
    server = launch.scripted(env=PATIENT)
    with ExitStack() as connections:
        for _ in range(8):
            connections.enter_context(server.unread(**ENDLESS, n=128, stream=True))
        wait_for(lambda: sum(load(server)) == 1024, "a full queue")
        assert max(steps_of_one_token(server) for _ in range(5)) <= 2


def test_a_wide_request_shares_the_step(launch):
    server = launch.scripted()
    with server.unread(**ENDLESS | {"n": 64, "logprobs": None}):
        wait_for(lambda: load(server) == (64, 0), "a full batch")
        assert steps_of_one_token(server) <= 2
        assert server.chat("Hi").choices[0].message.content == GREETING


def test_a_slow_reader_pauses_its_reply_and_loses_nothing(launch):
    server = launch.scripted(env=PATIENT)
    stream = server.complete("Hi", max_tokens=6000, logprobs=20, stream=True, extra_body={"ignore_eos": True})
    wait_for(lambda: load(server) == (0, 1) and server.metrics()("generation_tokens_total") > 0, "the pause")
    paused = server.metrics()
    assert paused("generation_tokens_total") < 6000
    lines = [line for line in stream.response.iter_lines() if line.startswith("data: {")]
    assert "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines) == GREETING * 1000


def test_a_stalled_reader_is_dropped(launch):
    server = launch.scripted("--send-timeout", "1")
    with server.unread(**ENDLESS, n=2, stream=True):
        server.wait_for_metrics(lambda m: m("request_success_total", finished_reason="abort") == 2, "the aborts")
        assert server.wait_until_idle()("generation_tokens_total") < 20_000


def test_a_stalled_reader_is_dropped_sooner_when_the_queue_is_crowded(launch):
    # Without the crowd, this would outlast the wait.
    server = launch.scripted("--send-timeout", str(WAIT_SECONDS + 20), "--max-queue", "3")
    with server.unread(**ENDLESS, n=2, stream=True):
        server.wait_for_metrics(lambda m: m("request_success_total", finished_reason="abort") == 2, "the aborts")


def test_a_prompt_is_scored_and_held_once_for_all_its_choices(launch):
    server = launch.scripted()
    request = {"prompt": "x" * 1000, "echo": True, "logprobs": 20, "max_tokens": 1, "temperature": 0}
    [alone] = server.post("/v1/completions", **request)["choices"]

    def peak_memory():
        return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10

    before = peak_memory()
    response = server.http.post("/v1/completions", json=request | {"n": 128})
    assert [choice | {"index": 0} for choice in response.json()["choices"]] == [alone] * 128
    assert peak_memory() - before < len(response.content) / 2
    # The first choice scores the prompt, and each other one computes only its last token.
    assert server.metrics()("prompt_tokens_by_source_total", source="local_compute") == 2 * 1000 + 127


def test_the_limit_on_open_files_is_raised_and_then_named(launch, monkeypatch):
    def limited(*arguments, **options):
        return popen(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 200)), **options)

    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", limited)
    server = launch.scripted()
    assert server.http.get("/health").status_code == 200
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (200, 200)

    def health():
        return httpx2.get(f"{server.url}/health", trust_env=False, timeout=30)

    with ExitStack() as idle:
        for _ in range(220):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=30))
        refused = health()
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "too_many_connections")
        assert "200 open files" in refused.text and "200 open files" in server.log()
        # A client that was already connected can still make the server open files.
        assert server.post("/v1/contexts", text="The cat is called Pickle.")["id"]
    wait_for(lambda: health().status_code == 200, "free connections")


def test_a_file_that_cannot_be_opened_for_want_of_descriptors_says_so(launch):
    server = launch.scripted()
    context = server.post("/v1/contexts", text="The cat is called Pickle.")
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, 3))
    response = server.http.get(f"/v1/contexts/{context['id']}/file")
    assert response.status_code == 500 and "Too many open files" in response.text
