"""A context under a request's own system message and tools. The oracle is a plain chat that holds the text."""

from typing import Any

import pytest
from harness.scripted import FIXTURES, OWN_TEMPLATES
from harness.server import Server
from test_context_erasure import entries, finish_writes, held
from test_context_extension import assistant, extend, file_of
from test_contexts import MODEL, SYSTEM, TEXT, TOOLS, complaint, user

# It ends with a word, so that no token of a plain chat spans its end.
DOCUMENT = TEXT + "The end"
OPENING = f"Read this document, then answer the question after it.\n\n{DOCUMENT}"
PIRATE = {"role": "system", "content": "Talk like a pirate."}
OTHER_TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": "{}"}}
STEP = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "3"},
]
HEADER = "x-rekindle-context"


def inlined(question: str) -> dict[str, str]:
    return {"role": "user", "content": f"{OPENING}\n\nQuestion: {question}"}


class Reply:
    def __init__(self, server: Server, messages: list[Any], **fields: Any) -> None:
        body = {"messages": messages, "temperature": 0, "max_tokens": 4, "logprobs": True} | fields
        response = server.http.post("/v1/chat/completions", json=body)
        assert response.is_success, response.text
        usage = response.json()["usage"]
        self.served_from = response.headers.get(HEADER)
        self.prompt_tokens = usage["prompt_tokens"]
        self.cached = usage["prompt_tokens_details"]["cached_tokens"]
        self.outcome = (self.prompt_tokens, response.json()["choices"][0]["logprobs"])


@pytest.fixture(scope="module")
def server(launch_shared):
    return launch_shared(MODEL, "--threads", "1")


@pytest.mark.parametrize("model", ["qwen3", "qwen2", "llama"])
def test_a_document_stands_after_the_requests_system_messages_and_tools(launch, model):
    server = launch(FIXTURES / model, "--threads", "1", "--cache-disk", "0")
    context = server.post("/v1/contexts", text=DOCUMENT, bits=2)["id"]
    later = [*STEP, assistant("Three."), user("Why?")]
    for start, fields in [
        ([PIRATE], {}),
        ([], {"tools": TOOLS}),
        ([SYSTEM, PIRATE | {"role": "developer"}], {"tools": TOOLS}),
        ([PIRATE], {"tools": TOOLS, "tool_choice": "none"}),
    ]:
        fields["chat_template_kwargs"] = {"date_string": "26 Jul 2024"}
        plain = Reply(server, [*start, inlined("When?"), *later], **fields)
        assert plain.served_from is None
        for naming in [{"context": context}, {"document": DOCUMENT}]:
            own = Reply(server, [*start, user("When?"), *later], **fields, **naming)
            assert (own.outcome, own.served_from) == (plain.outcome, "text")


@pytest.mark.parametrize("template", sorted((OWN_TEMPLATES / "calls").iterdir()), ids=lambda path: path.stem)
def test_every_familys_template_gives_the_prompt_of_a_plain_chat(launch, template):
    server = launch(MODEL, "--threads", "1", "--cache-disk", "0", "--chat-template", str(template))
    context = server.post("/v1/contexts", text=DOCUMENT)["id"]
    # Mistral's templates move the tools to the user's last message.
    for later in [[], STEP, [*STEP, assistant("Three."), user("Why?")]]:
        own = Reply(server, [PIRATE, user("When?"), *later], context=context, tools=TOOLS)
        assert own.outcome == Reply(server, [PIRATE, inlined("When?"), *later], tools=TOOLS).outcome


def test_the_kv_serves_whatever_leaves_the_start_of_the_prompt_alone(server):
    context = server.post("/v1/contexts", text=DOCUMENT)
    expected = Reply(server, [user("When?")], context=context["id"]).outcome
    for start, fields in [([], {"tools": TOOLS, "tool_choice": "none"}), ([SYSTEM | {"content": ""}], {})]:
        server.forget()
        own = Reply(server, [*start, user("When?")], context=context["id"], **fields)
        assert (own.outcome, own.served_from, own.cached) == (expected, "kv", context["tokens"])

    # This template writes further system messages and the tools after the first system message.
    knowledge = SYSTEM | {"content": DOCUMENT}
    context = server.post("/v1/contexts", messages=[knowledge])
    server.forget()
    own = Reply(server, [PIRATE, user("When?")], context=context["id"], tools=TOOLS)
    assert (own.served_from, own.cached) == ("kv", context["tokens"])
    assert own.outcome == Reply(server, [knowledge, PIRATE, user("When?")], tools=TOOLS).outcome


def test_a_stored_conversation_keeps_its_system_message_and_takes_the_requests_tools(server):
    turns = [user(DOCUMENT), assistant("Noted.")]
    context = server.post("/v1/contexts", messages=[SYSTEM, *turns], tools=TOOLS)["id"]
    for start, tools, whole_start, whole_tools in [
        ([PIRATE], None, [SYSTEM, PIRATE], TOOLS),
        ([SYSTEM, PIRATE], TOOLS, [SYSTEM, PIRATE], TOOLS),
        ([], OTHER_TOOLS, [SYSTEM], OTHER_TOOLS),
    ]:
        own = Reply(server, [*start, user("When?")], context=context, tools=tools)
        plain = Reply(server, [*whole_start, *turns, user("When?")], tools=whole_tools)
        assert (own.outcome, own.served_from) == (plain.outcome, "text")


@pytest.mark.parametrize("model", ["qwen3", "families/qwen3-window", "families/qwen3_5"])
def test_the_text_is_read_once_and_each_turn_pays_for_what_is_new(launch, model):
    server = launch(FIXTURES / model, "--threads", "1", "--cache-disk", "0")
    context = server.post("/v1/contexts", text=DOCUMENT)
    fields = {"context": context["id"], "tools": TOOLS}
    # The question is too long for a guess at where it starts.
    first = Reply(server, [PIRATE, user("When? " * 100)], **fields)
    assert first.cached < 10

    # No snapshot is taken within 32 tokens after the one at the document's end.
    question = "Why?" * 20
    second = Reply(server, [PIRATE, user(question)], **fields)
    assert second.prompt_tokens - second.cached < 150 < context["tokens"]

    plain = {"tools": TOOLS, "cache_salt": "plain"}
    Reply(server, [PIRATE, inlined(question)], **plain)
    for steps in (STEP, STEP * 2, STEP * 3):
        expected = Reply(server, [PIRATE, inlined(question), *steps], **plain).cached
        assert Reply(server, [PIRATE, user(question), *steps], **fields).cached >= expected > second.cached


@pytest.mark.parametrize("recipe", [{"method": "digest"}, {"method": "truncate"}], ids=str)
def test_a_shortened_text_stands_after_them_too(server, recipe):
    context = server.post("/v1/contexts", text=DOCUMENT, budget=100, **recipe)["id"]
    alone, own = (Reply(server, [*start, user("When?")], context=context) for start in ([], [PIRATE]))
    bare, told = (Reply(server, [*start, user("When?")]) for start in ([], [PIRATE]))
    assert own.prompt_tokens - alone.prompt_tokens == told.prompt_tokens - bare.prompt_tokens > 0


@pytest.mark.parametrize("model", ["qwen3", "llama"])
def test_a_context_without_text_keeps_its_kv_and_a_new_conversation_follows(launch, model):
    server = launch(FIXTURES / model, "--threads", "1", "--cache-disk", "0")
    context = server.post("/v1/contexts", text=DOCUMENT, no_text=True)
    messages = [PIRATE, user("When?"), *STEP]
    own = Reply(server, messages, context=context["id"], tools=TOOLS)
    assert (own.served_from, own.cached) == ("kv", context["tokens"])

    date = {"date_string": "26 Jul 2024"}
    turn = server.post("/tokenize", messages=[user(OPENING)], add_generation_prompt=False, chat_template_kwargs=date)
    chat = server.post("/tokenize", messages=messages, tools=TOOLS)["tokens"]
    prompt = turn["tokens"] + (chat[1:] if model == "llama" else chat)
    expected = server.complete(prompt, max_tokens=1, logprobs=0).choices[0].logprobs.token_logprobs[0]
    assert (own.prompt_tokens, own.outcome[1]["content"][0]["logprob"]) == (len(prompt), expected)


def test_an_extension_takes_them_as_a_request_does(server):
    later = [user("When?"), assistant("At 7.")]
    for stored, whole in [
        ({"text": DOCUMENT}, [PIRATE, inlined("When?"), later[1]]),
        ({"messages": [SYSTEM, *later], "tools": OTHER_TOOLS}, [SYSTEM, PIRATE, *later, *later]),
        ({"messages": [SYSTEM]}, [SYSTEM, PIRATE, *later]),
    ]:
        parent = server.post("/v1/contexts", **stored)
        server.forget()
        child, _ = extend(server, parent, [PIRATE, *later], tools=TOOLS)
        assert file_of(server, child) == file_of(server, server.post("/v1/contexts", messages=whole, tools=TOOLS))
        own = Reply(server, [PIRATE, user("Why?")], context=child["id"], tools=TOOLS)
        assert (own.outcome, own.served_from) == (Reply(server, [*whole, user("Why?")], tools=TOOLS).outcome, "kv")


@pytest.mark.parametrize("recipe", [{}, {"no_text": True}, {"method": "digest", "budget": 100}], ids=str)
def test_deleting_erases_what_was_read_under_them(launch, tmp_path, recipe):
    server = launch(MODEL, "--threads", "1", "--cache-dir", str(tmp_path))
    context = server.post("/v1/contexts", text=DOCUMENT, **recipe)["id"]
    Reply(server, [PIRATE, user("When?")], context=context, tools=TOOLS)
    finish_writes(server)
    Reply(server, [SYSTEM, user("When?")], context=context, cache_salt="tenant")
    assert entries(tmp_path) and held(server)["device"]
    server.http.delete(f"/v1/contexts/{context}").raise_for_status()
    assert (entries(tmp_path), held(server)["device"]) == (set(), 0)


@pytest.mark.parametrize("stream", [False, True])
def test_every_api_says_how_the_context_was_served(server, stream):
    shared = {"context": server.post("/v1/contexts", text=DOCUMENT)["id"], "stream": stream}
    for path, question, system in [
        ("/v1/chat/completions", {"messages": [user("When?")], "max_tokens": 1}, {"messages": [PIRATE, user("When?")]}),
        ("/v1/messages", {"messages": [user("When?")], "max_tokens": 1}, {"system": PIRATE["content"]}),
        ("/v1/responses", {"input": "When?", "max_output_tokens": 16}, {"instructions": PIRATE["content"]}),
    ]:
        responses = [server.http.post(path, json=shared | question | own).raise_for_status() for own in ({}, system)]
        assert [response.headers[HEADER] for response in responses] == ["kv", "text"], path


def test_what_does_not_fit_or_asks_nothing_is_refused(server):
    for recipe in [{}, {"no_text": True}]:
        context = server.post("/v1/contexts", text=DOCUMENT, **recipe)["id"]
        for words in [4000, 400_000]:
            tool = {"type": "function", "function": {"name": "add", "description": "adds " * words}}
            body = {"context": context, "messages": [user("When?")], "tools": [tool]}
            error = server.http.post("/v1/chat/completions", json=body).json()["error"]
            assert error["code"] == "context_length_exceeded"
    response = server.http.post("/v1/chat/completions", json={"document": DOCUMENT, "messages": [PIRATE]})
    assert "the user's question" in complaint(response, 400, "messages")


def test_a_real_model_answers_from_the_text_under_a_system_message(smol):
    text = "Our office is in Lisbon. The cat is called Pickle. Lunch is served at noon, on the roof."
    for recipe in [{}, {"no_text": True}]:
        context = smol.post("/v1/contexts", text=text, **recipe)["id"]
        answer = smol.chat([SYSTEM, user("What is the cat called?")], max_tokens=20, extra_body={"context": context})
        assert "Pickle" in answer.choices[0].message.content, recipe
