"""When a named context is deleted or expires, its text leaves every tier of the KV cache."""

import json
import os
import random
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import programs
from harness.checks import output_of
from harness.scripted import FIXTURES
from harness.server import environment, wait_for
from test_contexts import MODEL, TEXT, ids, reply, user

SECRET = " ".join(str(number) for number in random.Random(0).sample(range(10**6), 70))
DRAFTER = ("--draft", str(FIXTURES / "drafters" / "z-lab"))
RECIPES = [
    {},
    {"no_text": True},
    {"keep": 0.5, "recompute": 0.2},
    {"method": "text"},
    {"method": "summary", "budget": 20},
    {"method": "prune", "budget": 100},
    {"method": "digest", "budget": 100},
]


@pytest.fixture
def start(launch, tmp_path):
    """Starts servers that share their folders."""
    own = ("--context-dir", str(tmp_path / "contexts"), "--cache-dir", str(tmp_path), "--cache-always-load")
    return lambda *flags, model=MODEL, env=None: launch(model, "--threads", "1", *own, *flags, env=env)


def entries(folder):
    return set(folder.glob("kv/**/*.rkv"))


def tombstones(folder):
    return list(folder.glob("contexts/.keys/*"))


def end_grace(folder):
    for path in tombstones(folder):
        os.utime(path, (0, 0))


def cached(server, messages, **fields):
    return reply(server, messages, **fields)[1].prompt_tokens_details.cached_tokens


def on_disk(server, folder, text):
    """Whether an entry of the disk tier holds eight consecutive token ids of `text`."""
    tokens = server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    runs = [struct.pack("<8I", *tokens[start : start + 8]) for start in range(len(tokens) - 7)]
    notes = [path.read_bytes() for path in entries(folder) if path.stat().st_size < 4096]
    return any(run in note for note in notes for run in runs)


def finish_writes(server):
    server.wait_until_idle()
    assert server.http.post("/reset_prefix_cache").json()["success"]


def held(server):
    return {tier["tier"]: tier["bytes"] for tier in server.http.get("/status").json()["tiers"]}


def ask_under_three_salts(server, context):
    for salt, question in [(None, "When?"), (None, "Why?"), ("a", "When?"), ("b", "Who?")]:
        reply(server, question, context=context["id"], cache_salt=salt)


def delete(server, context):
    return server.http.delete(f"/v1/contexts/{context['id']}").raise_for_status().json()


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_deleting_empties_the_device_the_host_and_the_disk(start, tmp_path, recipe):
    server = start("--cache-host", "64MiB", *DRAFTER)
    context = server.post("/v1/contexts", text=SECRET, cache_salt="maker", **recipe)
    ask_under_three_salts(server, context)
    wait_for(lambda: all(held(server).values()), "every tier to hold pages")
    assert delete(server, context) == {"id": context["id"], "object": "context.deleted", "deleted": True}
    assert (held(server)["host"], entries(tmp_path)) == (0, set())
    assert held(server)["device"] == 0
    end_grace(tmp_path)
    assert server.stop() == 0
    assert (entries(tmp_path), list(tmp_path.glob("contexts/**/*ctx_*"))) == (set(), [])


def test_no_text_never_puts_token_ids_on_the_disk(start, tmp_path):
    server = start()
    context = server.post("/v1/contexts", text=SECRET, no_text=True, keep=0.5)
    assert held(server)["device"] == 0
    ask_under_three_salts(server, context)
    finish_writes(server)
    assert entries(tmp_path) and not on_disk(server, tmp_path, SECRET)


@pytest.mark.parametrize("fields", [{}, {"no_text": True}, {"method": "truncate", "budget": 200}], ids=str)
def test_a_document_is_cached_like_any_prompt_until_a_context_of_it_is_deleted(start, tmp_path, fields):
    server = start("--cache-host", "64MiB", *DRAFTER)
    reply(server, "When?", document=SECRET)
    finish_writes(server)
    assert on_disk(server, tmp_path, SECRET)
    delete(server, server.post("/v1/contexts", text=SECRET, **fields))
    assert not on_disk(server, tmp_path, SECRET)
    assert reply(server, "When?", document=SECRET)[1].prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_system_prompt_that_a_context_read_first_is_stored_for_chats_too(start, is_deleted):
    server, system = start(), {"role": "system", "content": TEXT}
    context = server.post("/v1/contexts", messages=[system, user("Hello.")])
    _, usage = reply(server, [system, user(SECRET)])
    if is_deleted:
        delete(server, context)
    assert server.stop() == 0
    assert cached(start(), [system, user(SECRET)]) == usage.prompt_tokens - 1


@pytest.mark.parametrize("texts", [[SECRET, TEXT], ["PIN is 4711."]], ids=["two documents", "one page"])
def test_every_question_about_a_document_loses_its_pages(start, texts):
    server, questions = start(), ["Who is it?", "A different one, please."]
    for text in texts:
        for question in questions:
            reply(server, question, document=text)
    for text in reversed(texts):
        delete(server, server.post("/v1/contexts", text=text))
    finish_writes(server)
    assert cached(server, questions[0], document=texts[0]) == 0


def test_deleting_reaches_only_the_copies_under_its_own_salt(start):
    server, salts = start(), [None, "a", "b"]
    whole = [reply(server, "When?", document=SECRET, cache_salt=salt)[1].prompt_tokens - 1 for salt in salts]
    context = server.post("/v1/contexts", text=SECRET, cache_salt="a")
    assert server.stop() == 0
    server = start()
    delete(server, context)
    assert [cached(server, "When?", document=SECRET, cache_salt=salt) for salt in salts] == [whole[0], 0, whole[2]]


@pytest.mark.parametrize("salt", [None, "other"])
def test_a_context_of_a_system_message_alone_takes_it_from_no_chat(start, salt):
    server, system = start(), {"role": "system", "content": TEXT}
    _, usage = reply(server, [system, user("Hello.")])
    delete(server, server.post("/v1/contexts", messages=[system], method="text", cache_salt=salt))
    assert cached(server, [system, user("Hello.")]) == usage.prompt_tokens - 1


def test_other_contexts_and_a_common_system_prompt_stay_cached(start, tmp_path):
    server, system = start(), {"role": "system", "content": TEXT}
    reply(server, [system, user("Hello.")])
    doomed, other = (server.post("/v1/contexts", messages=[system, user(t)], method="text") for t in (SECRET, "Hi."))
    later = [{"role": "assistant", "content": "Yes."}, user("When?")]
    reply(server, later, context=doomed["id"])
    expected, _ = reply(server, later, context=other["id"])
    finish_writes(server)
    delete(server, doomed)
    assert not on_disk(server, tmp_path, SECRET)
    actual, usage = reply(server, later, context=other["id"])
    assert (actual, usage.prompt_tokens_details.cached_tokens) == (expected, usage.prompt_tokens - 1)


@pytest.mark.parametrize("method", ["kv", "text"])
def test_deleting_changes_no_running_request_and_no_twin(start, tmp_path, method):
    server = start("--cache-device", "3MiB")
    twin = server.post("/v1/contexts", text=SECRET, method=method)
    finish_writes(server)
    twins_entries, doomed = entries(tmp_path), server.post("/v1/contexts", text=SECRET, method=method)

    def ask(context):
        options = {"max_tokens": 600, "n": 4, "seed": 1, "temperature": 1, "logprobs": True}
        answer = server.chat("When?", **options, extra_body={"context": context["id"], "ignore_eos": True})
        return [choice.model_dump() for choice in answer.choices]

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(ask, doomed)
        server.wait_for_metrics(lambda metrics: metrics("generation_tokens_total") > 0, "the first token")
        delete(server, doomed)
        assert server.metrics()("generation_tokens_total") < 4 * 600, "the request ended before the deletion"
        interrupted = running.result()
    finish_writes(server)
    assert entries(tmp_path) == twins_entries
    assert ask(twin) == interrupted


def test_a_context_that_expires_is_erased_also_if_no_server_ran_and_by_another_model(start, tmp_path):
    server = start()
    ask_under_three_salts(server, server.post("/v1/contexts", text=SECRET, cache_salt="maker", ttl=5))
    wait_for(lambda: entries(tmp_path), "the pages to be written")
    wait_for(lambda: not entries(tmp_path) and held(server)["device"] == 0, "the pages to be erased", 40)

    context = server.post("/v1/contexts", text=SECRET, cache_salt="maker", method="text", ttl=5)
    ask_under_three_salts(server, context)
    finish_writes(server)
    server.kill()
    assert entries(tmp_path)
    wait_for(lambda: time.time() > context["expires_at"], "its time to pass")
    start(model=FIXTURES / "llama")
    assert (entries(tmp_path), list(tmp_path.glob("contexts/*.ctx"))) == (set(), [])


def test_a_context_that_is_refused_leaves_nothing(start, tmp_path):
    server = start("--context-storage", "100kB")
    assert server.http.post("/v1/contexts", json={"text": SECRET}).status_code == 413
    finish_writes(server)
    assert entries(tmp_path) == set()


def test_a_server_erases_its_own_tiers_when_another_deletes(start, tmp_path):
    first, second = start("--cache-host", "64MiB"), start("--cache-disk", "0")
    context = first.post("/v1/contexts", text=SECRET)
    ask_under_three_salts(first, context)
    delete(second, context)
    assert ids(first) == []
    wait_for(lambda: not any(held(first).values()), "the first server to notice", 40)
    assert entries(tmp_path) == set()


def test_a_server_erases_its_ordinary_copy_when_another_deletes(start):
    first, second = start(), start()
    reply(first, "When?", document=SECRET)
    delete(second, first.post("/v1/contexts", text=SECRET))
    assert ids(first) == []
    assert cached(first, "When?", document=SECRET) == 0


@pytest.mark.parametrize("restart", [False, True])
def test_pages_that_a_killed_server_wrote_after_the_deletion_are_erased(start, tmp_path, restart):
    first, second = start(), start()
    context = first.post("/v1/contexts", text=SECRET)
    finish_writes(first)
    pages = {path: path.read_bytes() for path in entries(tmp_path)}
    first.process.send_signal(signal.SIGSTOP)
    delete(second, context)
    # These stand for the writes that the first server makes before it learns of the deletion.
    for path, content in pages.items():
        path.write_bytes(content)
    first.kill()
    if restart:
        assert second.stop() == 0
        second = start()
    end_grace(tmp_path)
    assert second.stop() == 0
    assert pages and (entries(tmp_path), tombstones(tmp_path)) == (set(), [])


@pytest.mark.parametrize("start_store", [programs.redis, programs.s3])
def test_deleting_empties_the_remote_store(start, tmp_path, start_store):
    with start_store(tmp_path) as store:
        server = start("--cache-remote", store.url, "--cache-disk", "0", env=store.env)
        reply(server, "When?", document=SECRET[:300])
        context = server.post("/v1/contexts", text=SECRET[:300])
        ask_under_three_salts(server, context)
        finish_writes(server)
        assert "erasure_pending" not in delete(server, context)
        reply(server, "When?", document=SECRET[300:])
        finish_writes(server)
        kept = reply(server, "When?", document=SECRET[300:])[1]
        assert kept.prompt_tokens_details.cached_tokens == kept.prompt_tokens - 1
        # What is left is the other document, and perhaps the page with the first one's answer.
        assert remote_entries(server, store, tmp_path) <= 2 * -(-kept.total_tokens // 64) + 2


def remote_entries(server, store, folder):
    """Counts them by clearing the store."""
    command = [server.process.args[0], "cache", "clear", "--remote", "--json", "--cache-remote", store.url]
    return json.loads(output_of(*command, env=environment(folder / "empty", store.env)))["remote_entries"]


def test_a_store_that_fails_is_erased_later_also_after_a_restart(start, tmp_path):
    with programs.redis(tmp_path) as store:

        def redis(*command):
            address = store.url.replace("//:", "//default:")
            return output_of("redis-cli", "--no-auth-warning", "-u", address, *command, env=os.environ).strip()

        flags = ("--cache-remote", store.url)
        for restart in (False, True):
            server = start(*flags)
            reply(server, "When?", document=SECRET)
            context = server.post("/v1/contexts", text=SECRET)
            finish_writes(server)
            assert redis("ACL", "SETUSER", "default", "-unlink") == "OK"
            assert delete(server, context)["erasure_pending"]
            assert ids(server) == [] and not on_disk(server, tmp_path, SECRET)
            assert int(redis("DBSIZE")) > 0 and "remote cache" in server.log()
            assert context["id"] in [path.name for path in tombstones(tmp_path)]
            if restart:
                server.kill()
            assert redis("ACL", "SETUSER", "default", "+unlink") == "OK"
            if restart:
                server = start(*flags)
            # The page with the answer may stay, and its note.
            wait_for(lambda: int(redis("DBSIZE")) <= 2, "another try", 40)
            assert cached(server, "When?", document=SECRET) == 0
            server.kill()
