"""Cache tiers over HTTP, and replicas with a shared store behind a router."""

import os
import random
import re
import socket
import subprocess

import pytest
from harness import programs
from harness.scripted import FIXTURES
from harness.server import WAIT_SECONDS, environment, wait_for

MODEL = FIXTURES / "qwen3"
SOURCES = ("device", "host", "disk", "external_unspecified")


def prompt(seed, length=700):
    return random.Random(seed).choices(range(10, 400), k=length)


def ask(server, tokens):
    """What the model says, and the hits by tier that the counters show for it."""
    before = server.metrics()
    reply = server.complete(tokens, max_tokens=12, logprobs=3, temperature=0.8, seed=1)
    after = server.metrics()

    def rise(name, **labels):
        return after(name, **labels) - before(name, **labels)

    hits = {source: rise("prompt_tokens_cached_by_source_total", source=source) for source in SOURCES}
    assert sum(hits.values()) == reply.usage.prompt_tokens_details.cached_tokens
    assert rise("prefix_cache_hits_total") == hits["device"]
    assert rise("external_prefix_cache_hits_total") == sum(hits.values()) - hits["device"]
    assert rise("external_prefix_cache_queries_total") == len(tokens) - hits["device"]
    return reply.choices[0].model_dump(), {source: count for source, count in hits.items() if count}


def test_each_tier_is_counted_and_a_restarted_server_is_warm(launch, tmp_path):
    flags = ("--cache-host", "64MiB", "--cache-dir", str(tmp_path), "--cache-always-load")
    server = launch(MODEL, *flags)
    cold, hits = ask(server, prompt(0))
    assert hits == {}
    assert ask(server, prompt(0)) == (cold, {"device": 699})
    assert server.post("/reset_prefix_cache")["success"]
    assert ask(server, prompt(0)) == (cold, {"host": 699})
    assert 0 < server.metrics()("kv_offload_cpu_cache_usage_perc") < 1

    last, _ = ask(server, prompt(1))
    assert server.stop() == 0
    restarted = launch(MODEL, *flags)
    assert ask(restarted, prompt(1)) == (last, {"disk": 699})
    assert restarted.metrics()("kv_offload_load_bytes_total", tier="disk") > 0
    restarted.forget()
    assert ask(restarted, prompt(0)) == (cold, {})


@pytest.mark.parametrize("start_store", [programs.redis, programs.s3])
def test_a_second_replica_hits_what_the_first_one_read(launch, tmp_path, start_store):
    with start_store(tmp_path) as store:
        flags = ("--cache-remote", store.url, "--cache-disk", "0", "--cache-always-load")
        first, second = (launch(MODEL, *flags, env=store.env) for _ in range(2))
        cold, _ = ask(first, prompt(0))
        # This waits for the first replica's writes.
        assert first.post("/reset_prefix_cache")["success"]
        assert ask(second, prompt(0)) == (cold, {"external_unspecified": 699})
        assert ask(first, prompt(0)[:333] + prompt(1))[1] == {"external_unspecified": 333}

        assert second.post("/reset_prefix_cache")["success"]
        first.forget()
        assert ask(second, prompt(0)) == (cold, {})
        assert second.post("/reset_prefix_cache")["success"]
        assert "WARN" not in first.log() + second.log()

    assert ask(second, prompt(0)) == (cold, {})
    assert "remote cache" in second.log()
    assert programs.PASSWORD not in first.log() + second.log()


@pytest.mark.parametrize("start_store", [programs.redis, programs.s3])
def test_replicas_share_only_pages_of_their_own_kv_format(launch, tmp_path, start_store):
    with start_store(tmp_path) as store:
        flags = ("--cache-remote", store.url, "--cache-disk", "0", "--cache-always-load")
        full, q8, other_q8 = (launch(MODEL, *flags, "--kv", kv, env=store.env) for kv in ("full", "q8", "q8"))
        for writer, reader, tokens in [(full, q8, prompt(0)), (q8, full, prompt(1))]:
            written, _ = ask(writer, tokens)
            assert writer.post("/reset_prefix_cache")["success"]
            answer, hits = ask(reader, tokens)
            assert answer != written and hits == {}
        assert ask(other_q8, prompt(1)) == (written, {"external_unspecified": 699})


def test_a_replica_shares_what_it_read_before_the_store_was_there(launch, tmp_path):
    own_disk = ("--cache-dir", str(tmp_path / "disk"), "--cache-always-load")
    alone = launch(MODEL, *own_disk)
    cold, _ = ask(alone, prompt(0))
    assert alone.stop() == 0
    with programs.redis(tmp_path) as store:
        first = launch(MODEL, *own_disk, "--cache-remote", store.url)
        second = launch(MODEL, "--cache-remote", store.url, "--cache-disk", "0", "--cache-always-load")

        def has_shared():
            ask(first, prompt(0))
            return first.metrics()("kv_offload_store_bytes_total", tier="remote") > page_bytes

        assert ask(first, prompt(0)) == (cold, {"disk": 699})
        page_bytes = first.metrics()("kv_offload_load_bytes_total", tier="disk") / 11
        wait_for(has_shared, "the pages to be sent")
        assert first.post("/reset_prefix_cache")["success"]
        answer, hits = ask(second, prompt(0))
        assert answer == cold and hits["external_unspecified"] >= 640


def test_a_wildcard_port_for_kv_events_takes_a_free_one(launch):
    server = launch(MODEL, "--kv-events", "tcp://127.0.0.1:*", "--threads", "1")
    port = int(re.search(r"KV events on tcp://127\.0\.0\.1:(\d+)", server.log())[1])
    with socket.create_connection(("127.0.0.1", port), WAIT_SECONDS) as subscriber:
        assert subscriber.recv(1) == b"\xff", "ZMQ's greeting starts with this byte"
    assert "WARN" not in server.log()


def test_kv_events_over_another_transport_are_refused(tmp_path):
    command = [os.environ["REKINDLE_BIN"], "serve", "--model", MODEL, "--kv-events", f"ipc://{tmp_path}/events"]
    env = environment(tmp_path)
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=WAIT_SECONDS, check=False)
    assert result.returncode == 1 and "tcp://HOST:PORT" in result.stderr, result.stderr


def test_the_router_sends_a_repeated_prefix_to_the_replica_that_holds_it(launch, tmp_path):
    flags = ("--kv-events", "tcp://127.0.0.1:0", "--served-model-name", "tiny", "--cache-disk", "0", "--threads", "1")
    replicas = [launch(MODEL, *flags) for _ in range(2)]
    sources = {replica.url: re.search(r"KV events on (\S+)", replica.log())[1] for replica in replicas}

    def request(seed, ending):
        """Even seeds make token-id prompts and odd ones conversations, which the router has a replica tokenize."""
        body = {"model": "tiny", "max_tokens": 1}
        if seed % 2 == 0:
            return "/v1/completions", body | {"prompt": [*prompt(seed), 10 + ending]}
        content = " ".join(map(str, [*prompt(seed, 200), ending]))
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": content}]}

    def hold(holder, seeds):
        for path, body in (request(seed, 0) for seed in seeds):
            holder.post(path, **body)

    with programs.router(tmp_path, "tiny", sources) as router:

        def reaches_its_holder(seed):
            path, body = request(seed, 1)
            usage = router.post(path, json=body).raise_for_status().json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"] > usage["prompt_tokens"] - 64

        # A subscriber misses what is published before it has connected, so first wait until both are heard.
        probes = iter(range(1000, 100_000, 2))

        def is_heard(replica):
            seeds = [next(probes) for _ in range(8)]
            hold(replica, seeds)
            return all(map(reaches_its_holder, seeds))

        wait_for(lambda: all(map(is_heard, replicas)), "the router to subscribe", 60)

        # The router has seen none of these requests, so only the events can tell it where their prefixes are.
        seeds = list(range(32))
        random.Random(0).shuffle(seeds)
        hold(replicas[0], seeds[:16])
        hold(replicas[1], seeds[16:])
        assert [reaches_its_holder(seed) for seed in range(32)] == [True] * 32

        # After a reset it forgets what a replica held.
        assert replicas[0].post("/reset_prefix_cache")["success"]
        hold(replicas[1], seeds[:16])
        assert [reaches_its_holder(seed) for seed in seeds[:16]] == [True] * 16
