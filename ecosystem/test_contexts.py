"""Named contexts over HTTP."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import openai
import pytest
from harness.checks import refusal
from harness.scripted import FIXTURES
from harness.server import wait_for

MODEL = FIXTURES / "qwen3"
TEXT = "".join(f"Line {line} says that the café opens at {line * 7 % 24}.\n" for line in range(20))
SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


def user(text):
    return {"role": "user", "content": text}


def reply(server, messages, **fields):
    answer = server.chat(messages, max_tokens=10, logprobs=True, top_logprobs=2, extra_body=fields)
    return answer.choices[0].model_dump(), answer.usage


def complaint(response, status, param=None):
    error = refusal(response, status)
    assert error["param"] == param, error
    return error["message"]


def ids(server):
    return [context["id"] for context in server.http.get("/v1/contexts").json()["data"]]


@pytest.fixture(scope="module")
def server(launch_shared):
    return launch_shared(MODEL, "--threads", "1")


def test_a_real_model_answers_from_a_compressed_context(smol):
    text = "Our office is in Lisbon. The cat is called Pickle. Lunch is served at noon, on the roof."
    context = smol.post("/v1/contexts", text=text, bits=4)
    answer = smol.chat("What is the cat called?", max_tokens=20, extra_body={"context": context["id"]})
    assert "Pickle" in answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens == context["tokens"]


def test_kv_answers_as_its_text_does_over_several_turns(server):
    kv, text = (server.post("/v1/contexts", text=TEXT, method=method) for method in ("kv", "text"))
    assert (kv["served_from"], text["served_from"], kv["tokens"]) == ("kv", "text", text["tokens"])
    assert server.http.get(f"/v1/contexts/{kv['id']}").json() == kv
    turns = [user("When?"), {"role": "assistant", "content": "At seven."}, user("Why?")]
    (expected, _), (actual, usage) = (reply(server, turns, context=context["id"]) for context in (text, kv))
    assert actual == expected
    assert usage.prompt_tokens_details.cached_tokens == kv["tokens"]


@pytest.mark.parametrize("model", ["qwen3", "mistral"])
def test_a_context_of_messages_is_the_start_of_the_conversation(launch, model):
    server = launch(FIXTURES / model)
    start = [user(TEXT + "Understood?"), {"role": "assistant", "content": "Yes."}, user("Good.")]
    start = [SYSTEM, *start] if model == "qwen3" else start
    later = [{"role": "assistant", "content": "Ask away."}, user("When?")]
    context = server.post("/v1/contexts", messages=start, tools=TOOLS)["id"]
    expected, usage = reply(server, start + later, tools=TOOLS)
    own_system = [SYSTEM] if model == "qwen3" else []
    for messages, fields in [(later, {}), (own_system + later, {"tools": TOOLS})]:
        actual, own_usage = reply(server, messages, context=context, **fields)
        assert (actual, own_usage.prompt_tokens) == (expected, usage.prompt_tokens)


@pytest.mark.parametrize("model", ["qwen2", "llama"])
def test_a_context_may_end_in_blank_space_or_a_tool_call(launch, model):
    server = launch(FIXTURES / model)
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    calling = [user("Add."), {"role": "assistant", "content": None, "tool_calls": [call]}]
    result = {"role": "tool", "tool_call_id": "1", "content": "3"}
    for start, later in [([SYSTEM | {"content": "Be nice\n"}], [user("Hi")]), (calling, [result])]:
        context = server.post("/v1/contexts", messages=start, tools=TOOLS, method=None, no_text=None)["id"]
        assert reply(server, later, context=context)[0] == reply(server, start + later, tools=TOOLS)[0]
    complaint(server.http.post("/v1/contexts", json={"text": TEXT, "tools": TOOLS}), 400, "tools")


def test_a_busy_context_gives_way_to_another(launch):
    server = launch(MODEL, "--threads", "1", "--cache-device", "2MiB")
    busy, other = (server.post("/v1/contexts", text=title + TEXT)["id"] for title in "AB")
    answered = Event()

    def keep_busy(_):
        for _ in range(2000):
            reply(server, "When?", context=busy)
            if answered.is_set():
                return True
        return False

    with ThreadPoolExecutor(6) as pool:
        outlasted = pool.map(keep_busy, range(6))
        server.wait_for_metrics(lambda metrics: metrics("generation_tokens_total") > 200, "the load")
        reply(server, "When?", context=other)
        answered.set()
        assert all(outlasted)


def test_contexts_survive_a_kill_and_move_between_servers(launch, tmp_path):
    first = launch(MODEL, "--context-dir", str(tmp_path))
    context = first.post("/v1/contexts", text=TEXT, keep=0.5, bits=4)
    expected, _ = reply(first, "When?", context=context["id"])
    first.kill()
    (tmp_path / ".incoming-left-behind").write_bytes(b"half")
    (tmp_path / "notes.txt").write_text("mine")

    restarted = launch(MODEL, "--context-dir", str(tmp_path))
    assert restarted.http.get("/v1/contexts").json()["data"] == [context]
    assert reply(restarted, "When?", context=context["id"])[0] == expected
    file = restarted.http.get(f"/v1/contexts/{context['id']}/file").content
    assert len(file) == context["bytes"]

    same, other = launch(MODEL), launch(FIXTURES / "llama")
    pieces = (file[start : start + 1000] for start in range(0, len(file), 1000))
    moved = same.http.post("/v1/contexts/import", content=pieces).json()
    assert reply(same, "When?", context=moved["id"])[0] == expected
    moved = other.http.post("/v1/contexts/import", content=file).json()
    assert moved["served_from"] == "text"
    as_text = other.post("/v1/contexts", text=TEXT, method="text")
    assert reply(other, "When?", context=moved["id"])[0] == reply(other, "When?", context=as_text["id"])[0]

    assert restarted.http.delete(f"/v1/contexts/{context['id']}").json()["deleted"]
    assert [path.name for path in tmp_path.iterdir() if path.is_file()] == ["notes.txt"]
    with pytest.raises(openai.NotFoundError):
        reply(restarted, "When?", context=context["id"])


def test_a_context_expires_also_while_the_server_is_down(launch, tmp_path):
    server = launch(MODEL, "--context-dir", str(tmp_path))
    lasting, brief = (server.post("/v1/contexts", text=TEXT, ttl=ttl) for ttl in (1000, 1))
    wait_for(lambda: ids(server) == [lasting["id"]], "the context to expire")
    assert time.time() >= brief["expires_at"] >= brief["created"] + 1

    file = server.http.get(f"/v1/contexts/{lasting['id']}/file").content
    brief = server.http.post("/v1/contexts/import?ttl=2", content=file).json()
    server.kill()
    wait_for(lambda: time.time() > brief["expires_at"], "its time to pass")
    assert ids(launch(MODEL, "--context-dir", str(tmp_path))) == [lasting["id"]]
    assert sum(path.is_file() for path in tmp_path.iterdir()) == 1


def test_the_budget_refuses_new_contexts_and_keeps_the_old(server, launch, tmp_path):
    whole = server.post("/v1/contexts", text=TEXT)
    file = server.http.get(f"/v1/contexts/{whole['id']}/file").content
    small = launch(MODEL, "--context-dir", str(tmp_path), "--context-storage", str(len(file) * 5 // 2))
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda _: small.http.post("/v1/contexts", json={"text": TEXT}), range(4)))
    assert sorted(response.status_code for response in made) == [200, 200, 413, 413]
    for content in (file, iter([file])):
        assert "--context-storage" in complaint(small.http.post("/v1/contexts/import", content=content), 413)
    assert len(list(tmp_path.iterdir())) == 2
    small.http.delete(f"/v1/contexts/{ids(small)[0]}")
    assert small.http.post("/v1/contexts/import", content=file).is_success


def test_more_contexts_than_the_memory_holds_all_answer(launch):
    server = launch(MODEL, "--cache-device", "1MiB", "--threads", "1")
    recipes = [{"keep": 0.5, "select": "recent"}, {"bits": 8}, {"method": "digest", "budget": 100}] * 3
    contexts = [server.post("/v1/contexts", text=f"{n}. {TEXT}", **recipe)["id"] for n, recipe in enumerate(recipes)]

    def ask(context):
        return reply(server, "When?", context=context)[0]

    alone = [ask(context) for context in contexts]
    with ThreadPoolExecutor(18) as pool:
        assert list(pool.map(ask, contexts * 2)) == alone * 2
    server.wait_until_idle()


@pytest.mark.parametrize(
    "body, param",
    [
        ({}, "text"),
        ({"text": " \n"}, "text"),
        ({"text": "a", "messages": [user("b")]}, "text"),
        ({"messages": []}, "messages"),
        ({"messages": [user("a")], "method": "summary"}, "method"),
        ({"text": "a", "method": "magic"}, "method"),
        ({"text": "a", "method": "text", "bits": 4}, "bits"),
        ({"text": "a", "bits": 300}, "bits"),
        ({"text": "a", "keep": 1.5}, "keep"),
        ({"text": "a", "select": "recent"}, "select"),
        ({"text": "a", "budget": 10}, "budget"),
        ({"text": "a", "ttl": 0}, "ttl"),
        ({"text": "a", "ttl": -1}, "ttl"),
        ({"text": TEXT * 50}, None),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_request_stores_nothing(server, body, param):
    before = ids(server)
    complaint(server.http.post("/v1/contexts", json=body), 400, param)
    assert ids(server) == before


def test_a_bad_file_stores_nothing(server, launch):
    def file_of(sender, **recipe):
        context = sender.post("/v1/contexts", text=TEXT, **recipe)
        return sender.http.get(f"/v1/contexts/{context['id']}/file").content

    file, foreign = file_of(server), file_of(launch(FIXTURES / "llama"), no_text=True)
    before = ids(server)
    altered = file[:5000] + bytes([file[5000] ^ 1]) + file[5001:]
    for content, cause in [(b"", "empty"), (file[:-1], "cut short"), (altered, "altered"), (foreign, "other weights")]:
        assert cause in complaint(server.http.post("/v1/contexts/import", content=content), 400)
    complaint(server.http.post("/v1/contexts/import?ttl=soon", content=file), 400, "ttl")
    assert ids(server) == before


def test_an_id_is_never_a_path(launch, tmp_path):
    server = launch(MODEL, "--context-dir", str(tmp_path / "contexts"))
    own = server.post("/v1/contexts", text=TEXT)["id"]
    [stored] = (tmp_path / "contexts").iterdir()
    (tmp_path / "outside.ctx").write_bytes(stored.read_bytes())
    for wrong in ["..%2Foutside.ctx", "..%2Foutside", stored.name, own.upper(), own[:-1], "%FF"]:
        for method, ending in [("GET", ""), ("GET", "/file"), ("DELETE", "")]:
            complaint(server.http.request(method, f"/v1/contexts/{wrong}{ending}"), 404, "context")
    body = {"context": str(tmp_path / "outside.ctx"), "messages": [user("When?")]}
    complaint(server.http.post("/v1/chat/completions", json=body), 404, "context")
    complaint(server.http.post("/v1/completions", json={"context": own, "prompt": "a"}), 400, "context")
    assert ids(server) == [own] and (tmp_path / "outside.ctx").exists()


def test_a_document_is_answered_as_its_context_is_without_being_stored(launch):
    server = launch(MODEL, "--threads", "1")
    asking = {"messages": [user("Why?")], "temperature": 0, "max_tokens": 8, "logprobs": True}
    direct = server.post("/v1/chat/completions", document=TEXT, **asking)
    assert server.http.get("/v1/contexts").json()["data"] == []
    context = server.post("/v1/contexts", text=TEXT)
    server.forget()
    named = server.post("/v1/chat/completions", context=context["id"], **asking)
    assert named["choices"] == direct["choices"]
    sources = {"device": 0, "host": 0, "disk": 0, "remote": 0, "context": context["tokens"]}
    assert named["cached_tokens_by_source"] == sources
    for wrong in [{"document": " "}, {"document": TEXT * 40}, {"document": TEXT, "context": context["id"]}]:
        response = server.http.post("/v1/chat/completions", json=asking | wrong)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "document")
