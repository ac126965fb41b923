"""The safe defaults: loopback, the API key, other sites' pages, tenants and logs."""

import os
import subprocess

import openai
import pytest
from harness.server import environment

KEY = "correct-horse"
GUARDED = [
    ("POST", "/v1/chat/completions"),
    ("POST", "/v1/completions"),
    ("POST", "/v1/responses"),
    ("POST", "/v1/responses/input_tokens"),
    ("GET", "/v1/responses/any"),
    ("DELETE", "/v1/responses/any"),
    ("GET", "/v1/responses/any/input_items"),
    ("POST", "/v1/contexts"),
    ("GET", "/v1/contexts"),
    ("POST", "/v1/contexts/import"),
    ("DELETE", "/v1/contexts/any"),
    ("GET", "/v1/contexts/any/file"),
    ("GET", "/v1/models"),
    ("GET", "/v1/models/any"),
    ("POST", "/tokenize"),
    ("POST", "/detokenize"),
    ("GET", "/metrics"),
    ("GET", "/status"),
    ("POST", "/reset_prefix_cache"),
    ("GET", "/no-such-route"),
]
APP = "https://app.example"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}


def test_the_server_listens_on_loopback(greeter):
    assert greeter.url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize("flags, env", [(["--api-key", KEY], {}), ([], {"REKINDLE_API_KEY": KEY})], ids=["flag", "env"])
def test_the_key_guards_every_route_but_health_and_the_page(launch, flags, env):
    server = launch.scripted(*flags, env=env)
    assert [server.http.get(path).status_code for path in ["/health", "/", "/page/main.js"]] == [200] * 3
    for method, path in GUARDED:
        for wrong in [None, "Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", f"Basic {KEY}", KEY]:
            response = server.http.request(method, path, headers={"authorization": wrong} if wrong else {})
            assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        assert server.http.request(method, path, headers={"x-api-key": KEY[:-1]}).status_code == 401
        for right in [{"authorization": f"Bearer {KEY}"}, {"x-api-key": KEY, "authorization": "Bearer unused"}]:
            assert server.http.request(method, path, headers=right).status_code != 401
    with pytest.raises(openai.AuthenticationError):
        server.chat("Hi")
    server.client.api_key = KEY
    assert server.chat("Hi").choices[0].finish_reason == "stop"
    assert KEY not in server.log()


def test_other_sites_pages_are_refused_by_default(greeter):
    for method, headers in [("OPTIONS", PREFLIGHT), ("POST", {"content-type": "text/plain"})]:
        response = greeter.http.request(method, "/reset_prefix_cache", headers={"origin": APP, **headers})
        assert (response.status_code, response.json()["error"]["code"]) == (403, "origin_not_allowed")
        assert "access-control-allow-origin" not in response.headers
    assert greeter.http.get("/v1/models", headers={"origin": greeter.url}).status_code == 200


def test_a_flag_allows_an_origin(launch):
    server = launch.scripted("--allow-origin", APP, "--api-key", KEY)
    preflight = server.http.options("/v1/chat/completions", headers={"origin": APP, **PREFLIGHT})
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, "authorization")
    answer = server.http.get("/v1/models", headers={"origin": APP, "authorization": f"Bearer {KEY}"})
    assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, APP)
    assert server.http.get("/health", headers={"origin": f"{APP}.other.example"}).status_code == 403


def test_without_a_key_only_local_and_allowed_host_names_are_answered(launch):
    server = launch.scripted("--allow-host", "llm.example")
    for host, status in [("localhost:8000", 200), ("[::1]:8000", 200), ("LLM.example", 200), ("other.example", 403)]:
        assert server.http.get("/v1/models", headers={"host": host}).status_code == status


def test_a_cache_salt_separates_tenants(greeter):
    def cached(salt):
        reply = greeter.complete("s" * 200, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ["ann", "bob", None, "ann", "bob", None]] == [0, 0, 0, 199, 199, 199]


def test_prompts_and_replies_are_never_logged(launch):
    server = launch.scripted(script=["secret reply"], env={"RUST_LOG": "trace"})
    assert server.chat("secret", extra_body={"cache_salt": "secret"}).choices[0].message.content == "secret reply"
    list(server.complete("secret", echo=True, stream=True))
    for body in [
        {"messages": "secret"},
        {"messages": [{"role": "user", "content": "secret" * 100_000}]},
        {
            "messages": [{"role": "user", "content": "Hi"}],
            "response_format": {"type": "json_object", "schema": {"type": "secret"}},
        },
    ]:
        assert server.http.post("/v1/chat/completions?secret", json=body).status_code == 400
    assert server.stop() == 0
    assert "secret" not in server.log()


@pytest.mark.parametrize("flag, value", [("--api-key", ""), ("--allow-origin", "app.example"), ("--max-queue", "0")])
def test_a_wrong_option_is_a_wrong_call(greeter, tmp_path, flag, value):
    command = [os.environ["REKINDLE_BIN"], "serve", "--model", greeter.model, flag, value]
    result = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 2
    assert flag in result.stderr


def test_empty_variables_count_as_unset(launch):
    names = ["HOST", "DEVICE", "WEIGHTS", "DRAFT", "CACHE_DISK", "CACHE_REMOTE", "ROTATIONS", "ALLOW_ORIGIN"]
    server = launch.scripted(env={f"REKINDLE_{name}": "" for name in names})
    assert server.url.startswith("http://127.0.0.1:")
    assert server.chat("Hi").choices[0].finish_reason == "stop"


def test_an_empty_key_is_refused(greeter, tmp_path):
    command = [os.environ["REKINDLE_BIN"], "serve", "--model", greeter.model, "--host", "127.0.0.1", "--port", "0"]
    env = environment(tmp_path, {"REKINDLE_API_KEY": ""})
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 2
    assert "REKINDLE_API_KEY is empty" in result.stderr
