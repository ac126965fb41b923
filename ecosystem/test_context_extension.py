"""A named context with further messages. The oracle is one request with the whole conversation."""

import pytest
from harness.scripted import FIXTURES
from test_contexts import MODEL, SYSTEM, TEXT, TOOLS, complaint, ids, reply, user

QUESTION = [user("And then?")]


def assistant(text):
    return {"role": "assistant", "content": text}


def extend(server, parent, messages, **fields):
    """The new context, and how many tokens the model read for it."""

    def computed():
        return server.metrics()("prompt_tokens_by_source_total", source="local_compute")

    before = computed()
    child = server.post("/v1/contexts", context=parent["id"], messages=messages, **fields)
    return child, computed() - before


def answer(server, messages, **fields):
    choice, usage = reply(server, messages, **fields)
    return choice, usage.prompt_tokens


def empty_cache(server):
    server.wait_until_idle()
    assert server.http.post("/reset_prefix_cache?reset_external=true").json()["success"]


def file_of(server, context):
    return server.http.get(f"/v1/contexts/{context['id']}/file").content


@pytest.fixture(scope="module")
def server(launch_shared):
    return launch_shared(MODEL, "--threads", "1")


@pytest.mark.parametrize("model", ["qwen3", "llama", "mistral"])
def test_an_extension_holds_the_whole_conversation_and_reads_only_the_new_part(launch, tmp_path, model):
    flags = ("--threads", "1", "--context-dir", str(tmp_path), "--cache-disk", "0")
    server = launch(FIXTURES / model, *flags)
    turns = [
        [user(TEXT), assistant("Noted.")],
        [user("When?"), assistant("At 7.")],
        [user("Why?"), assistant("Habit.")],
    ]
    first = server.post("/v1/contexts", messages=turns[0], tools=TOOLS)
    second, read = extend(server, first, turns[1])
    assert read == second["tokens"] - first["tokens"] > 0
    server.kill()

    server = launch(FIXTURES / model, *flags)
    third, read = extend(server, second, turns[2], tools=TOOLS)
    assert read == third["tokens"] - second["tokens"] > 0
    assert (third["lossless"], third["source"], third["served_from"]) == (True, "conversation", "kv")
    for parent in (first, second):
        server.http.delete(f"/v1/contexts/{parent['id']}")
    whole = [message for turn in turns for message in turn]
    assert answer(server, QUESTION, context=third["id"]) == answer(server, whole + QUESTION, tools=TOOLS)


@pytest.mark.parametrize("model", ["qwen3", "llama", "mistral"])
def test_a_document_is_extended_by_the_turns_about_it(launch, model):
    server = launch(FIXTURES / model, "--threads", "1", "--cache-disk", "0")
    first, second = [user("When?"), assistant("At 7.")], [user("Why?"), assistant("Habit.")]
    expected = answer(server, first + second + QUESTION, document=TEXT)
    for method in ("kv", "text"):
        context = server.post("/v1/contexts", text=TEXT, method=method)
        for messages in (first, second):
            empty_cache(server)
            parent, (context, read) = context, extend(server, context, messages, method=method)
            assert read == (context["tokens"] - parent["tokens"] if method == "kv" else 0)
        assert answer(server, QUESTION, context=context["id"]) == expected


@pytest.mark.parametrize(
    "parent_recipe, recipe",
    [
        ({"bits": 2}, {}),
        ({"keep": 0.3, "select": "recent"}, {}),
        ({"method": "text"}, {}),
        ({}, {"bits": 4}),
        ({}, {"keep": 0.5, "select": "attention"}),
        ({}, {"keep": 0.5}),
    ],
    ids=str,
)
def test_an_extension_loses_only_what_its_own_recipe_says(server, parent_recipe, recipe):
    start, later = [SYSTEM, user(TEXT), assistant("Noted.")], [user("When?"), assistant("At 7.")]
    parent = server.post("/v1/contexts", messages=start, **parent_recipe)
    empty_cache(server)
    child = server.post("/v1/contexts", context=parent["id"], messages=[SYSTEM, *later], **recipe)
    assert child["lossless"] == (not recipe)
    assert file_of(server, child) == file_of(server, server.post("/v1/contexts", messages=start + later, **recipe))


def test_what_cannot_be_extended_is_refused_and_stores_nothing(server):
    whole, no_text, cut = (
        server.post("/v1/contexts", text=TEXT, **recipe)["id"]
        for recipe in ({}, {"no_text": True}, {"method": "truncate", "budget": 20})
    )
    before = ids(server)
    for body, status, param, cause in [
        ({"context": "ctx_" + "0" * 32}, 404, "context", "there is no context"),
        ({"context": no_text}, 400, "context", "no_text"),
        ({"context": cut}, 400, "context", "truncate"),
        ({"context": whole, "messages": None}, 400, "messages", "required"),
        ({"context": whole, "messages": None, "text": "More."}, 400, "text", "messages"),
        ({"context": whole, "messages": [assistant("Hi.")]}, 400, "messages", "the user's question"),
        ({"context": whole, "no_text": True}, 400, "no_text", "document"),
        ({"context": whole, "messages": [user(TEXT * 8)]}, 400, None, "tokens"),
    ]:
        response = server.http.post("/v1/contexts", json={"messages": QUESTION} | body)
        assert cause in complaint(response, status, param)
    assert ids(server) == before


@pytest.mark.parametrize(
    "field, value",
    [
        ("document", "Another text."),
        ("documents", [{"text": "Another text."}]),
        ("system", "Be brief."),
        ("chat_template", "{{ messages }}"),
        ("chat_template_kwargs", {"date_string": "1 May"}),
        ("continue_final_message", True),
        ("tool_choice", "required"),
        ("response_format", {"type": "json_object"}),
        ("truncate_prompt_tokens", 10),
        ("expires_after", {"seconds": 5}),
    ],
)
def test_a_field_that_would_change_the_context_is_refused_by_name(server, field, value):
    body = {"messages": QUESTION, "tools": TOOLS}
    complaint(server.http.post("/v1/contexts", json=body | {field: value}), 400, field)
    assert server.post("/v1/contexts", **body, **{field: None}, model="any", temperature=0)["lossless"]


def test_so_is_an_option_that_a_summary_or_an_import_would_ignore(server):
    summary = {"text": TEXT, "method": "summary", "max_tokens": 5}
    assert "budget" in complaint(server.http.post("/v1/contexts", json=summary), 400, "max_tokens")
    file = file_of(server, server.post("/v1/contexts", text=TEXT))
    complaint(server.http.post("/v1/contexts/import?no_text=true", content=file), 400, "no_text")


def test_a_context_is_built_on_only_under_its_own_kv_format(launch):
    full, q8 = launch(MODEL, "--threads", "1"), launch(MODEL, "--threads", "1", "--kv", "q8")
    start, more = [user(TEXT), assistant("Noted.")], [user("Go on."), assistant("Done.")]
    stored = {server: server.post("/v1/contexts", messages=start) for server in (full, q8)}
    assert [context["lossless"] for context in stored.values()] == [True, False]
    for sender, context in stored.items():
        for receiver in (full, q8):
            parent = receiver.http.post("/v1/contexts/import", content=file_of(sender, context)).json()
            assert parent["served_from"] == ("text" if (sender, receiver) == (q8, full) else "kv")
            empty_cache(receiver)
            child, computed = extend(receiver, parent, more)
            assert (computed < context["tokens"]) == (sender is receiver)
            assert answer(receiver, QUESTION, context=child["id"]) == answer(receiver, start + more + QUESTION)
