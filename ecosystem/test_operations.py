"""The routes for operators, the cache, and the server under load."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness.scripted import CONTEXT
from harness.server import wait_for


def endless_reply(server):
    """The connection of a reply that goes on for far longer than any test. A stream would pause unless it were read."""
    running = server.metrics()("num_requests_running")
    connection = server.unread(prompt="Hi", max_tokens=CONTEXT, ignore_eos=True, temperature=0)
    server.wait_for_metrics(lambda m: m("num_requests_running") > running, "the reply to start")
    return connection


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_health_and_models(launch):
    server = launch.scripted("--served-model-name", 'team/"quoted"')
    assert server.http.get("/health").status_code == 200
    [model] = server.client.models.list()
    assert (model.id, model.object, model.max_model_len) == ('team/"quoted"', "model", CONTEXT)
    assert server.client.models.retrieve(model.id) == model
    assert server.metrics()("num_requests_running", model_name=model.id) == 0


def test_metrics_count_what_was_served_under_vllms_names(launch):
    server = launch.scripted()
    server.complete("a" * 100)
    assert cached(server.complete("a" * 70 + "b" * 30, max_tokens=2)) == 70
    metrics = server.wait_until_idle()
    counters = {"prompt_tokens": 200, "generation_tokens": 8, "prefix_cache_queries": 200, "prefix_cache_hits": 70}
    for name, value in (counters | {"prompt_tokens_cached": 70, "num_preemptions": 0}).items():
        assert metrics(f"{name}_total", model_name=server.model, engine="0") == value
    assert metrics("prompt_tokens_by_source_total", source="local_compute") == 130
    assert metrics("prompt_tokens_by_source_total", source="local_cache_hit") == 70
    assert [metrics("request_success_total", finished_reason=why) for why in ("stop", "length", "abort")] == [1, 1, 0]
    for name in ("time_to_first_token", "e2e_request_latency", "request_queue_time", "request_prefill_time"):
        assert metrics(f"{name}_seconds_count") == 2
    assert metrics("inter_token_latency_seconds_count") == 6
    assert (metrics("request_prompt_tokens_sum"), metrics("request_generation_tokens_sum")) == (200, 8)
    assert metrics("kv_cache_usage_perc") == 0
    [layout] = [sample.labels for sample in metrics.samples if sample.name == "vllm:cache_config_info"]
    assert int(layout["block_size"]) * int(layout["num_gpu_blocks"]) >= CONTEXT


def test_the_cache_is_reset_only_while_nothing_runs(launch):
    server = launch.scripted()
    server.complete("a" * 100)
    with endless_reply(server):
        assert server.post("/reset_prefix_cache") == {"success": False}
        assert cached(server.complete("a" * 100)) == 99
    server.forget()
    assert cached(server.complete("a" * 100)) == 0


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
def test_a_client_that_disconnects_frees_its_pages_within_a_step(launch, stream):
    server = launch.scripted("--draft", "off")
    with server.unread(prompt="Hi", max_tokens=CONTEXT, ignore_eos=True, stream=stream) as connection:

        def holds_pages():
            # A stream that is not read pauses, and then holds none.
            if stream:
                connection.recv(1 << 20)
            return server.metrics()("kv_cache_usage_perc") > 0

        wait_for(holds_pages, "the reply to start")
    noticed = server.wait_for_metrics(lambda m: m("request_success_total", finished_reason="abort") == 1, "the abort")
    idle = server.wait_until_idle()
    assert idle("generation_tokens_total") - noticed("generation_tokens_total") <= 1
    assert idle("generation_tokens_total") < CONTEXT / 2
    assert idle("kv_cache_usage_perc") == 0


def test_requests_that_together_exceed_the_cache_wait_and_all_succeed(launch, smol):
    server = launch(smol.model, "--cache-device", "5MiB")
    room = server.client.models.list().data[0].max_model_len
    prompts = [f"{number} is a number. " * 5 for number in range(8)]
    options = {"max_tokens": 40, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda prompt: server.complete(prompt, **options), prompts))
    assert sum(reply.usage.total_tokens for reply in replies) > 2 * room
    assert server.metrics()("num_preemptions_total") > 0
    unhindered = smol.complete(prompts, **options).choices
    assert [reply.choices[0].logprobs for reply in replies] == [choice.logprobs for choice in unhindered]


def test_a_running_reply_goes_on_while_a_long_prompt_is_read(launch):
    server = launch.scripted()
    with endless_reply(server), server.complete([7] * (CONTEXT - 2), max_tokens=1, stream=True):
        admitted = server.wait_for_metrics(lambda m: m("num_requests_running") == 2, "the long prompt's turn")
        goal = admitted("generation_tokens_total") + 20
        later = server.wait_for_metrics(lambda m: m("generation_tokens_total") >= goal, "more tokens")
        assert (later("num_requests_running"), later("time_to_first_token_seconds_count")) == (2, 1)


def test_a_full_queue_is_refused_with_retry_after_and_then_drains(launch):
    server = launch.scripted("--max-queue", "2")
    with endless_reply(server):
        with pytest.raises(openai.RateLimitError):
            server.chat("Hi", n=2)
        with endless_reply(server), pytest.raises(openai.RateLimitError) as refusal:
            server.chat("Hi")
        assert refusal.value.response.headers["retry-after"] == "1"
        assert server.http.get("/health").status_code == 200
    server.wait_for_metrics(lambda m: m("request_success_total", finished_reason="abort") == 2, "both aborts")
    server.wait_until_idle()
    assert len(server.chat("Hi", n=2).choices) == 2


def test_sigterm_lets_running_requests_finish(launch, smol):
    server = launch(smol.model)
    options = {"max_tokens": 40, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    stream = server.complete("Once", stream=True, **options)
    next(stream)
    # A client that has sent nothing, or has stalled halfway, must not hold the server up.
    address = ("127.0.0.1", server.port)
    with socket.create_connection(address), socket.create_connection(address) as stalled:
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: loc")
        assert server.stop() == 0
    assert list(stream)[-1].usage.completion_tokens == 40


def test_a_second_signal_stops_the_server_at_once(launch):
    server = launch.scripted()
    with endless_reply(server):
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: "letting running requests finish" in server.log(), "the first signal")
        assert server.process.poll() is None
        assert server.stop() == 1


def test_drafts_change_no_reply_and_count_under_vllms_names(smol, launch):
    prompt = "The red fox ran over the hill, and the old dog slept by the door. " * 3
    options = {"max_tokens": 40, "temperature": 0.3, "seed": 5, "logprobs": 2, "frequency_penalty": 0.05}
    plain = launch(smol.model, "--draft", "off")
    expected = plain.complete(prompt, **options).choices[0]
    before = smol.metrics()
    assert smol.complete(prompt, **options).choices[0] == expected
    after = smol.metrics()

    def rise(name, **labels):
        return after(f"spec_decode_num_{name}_total", **labels) - before(f"spec_decode_num_{name}_total", **labels)

    # How long the drafts are depends on the clock.
    first_accepted = rise("accepted_tokens_per_pos", position="0")
    assert 0 < first_accepted <= min(rise("drafts"), rise("accepted_tokens"))
    assert max(rise("drafts"), rise("accepted_tokens")) <= rise("draft_tokens")
    assert plain.metrics()("spec_decode_num_drafts_total") == 0


def test_a_connection_that_stalls_in_its_headers_is_closed_and_a_long_reply_is_not(launch):
    server = launch.scripted("--header-timeout", "1")
    reply = endless_reply(server)
    for sent in [b"", b"GET /health HTTP/1.1\r\nhost: 127.0"]:
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
            connection.sendall(sent)
            assert connection.recv(1) == b""
    assert server.metrics()("request_success_total", finished_reason="abort") == 0
    reply.close()


def test_the_status_gives_each_tiers_budget_and_the_stored_contexts(launch):
    server = launch.scripted("--cache-device", "8MiB", "--cache-host", "16MiB", "--cache-disk", "32MiB")
    context = server.post("/v1/contexts", text="x" * 200)
    status = server.http.get("/status").json()
    budgets = [(tier["tier"], tier["max_bytes"] >> 20) for tier in status["tiers"]]
    assert budgets == [("device", 8), ("host", 16), ("disk", 32)]
    # A token is a key and a value of 64 floats, and a page is 64 tokens.
    assert status["tiers"][0]["bytes"] == -(-context["tokens"] // 64) * 64 * 2 * 64 * 4
    assert (status["contexts"]["count"], status["contexts"]["bytes"]) == (1, context["bytes"])
