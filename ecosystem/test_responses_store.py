"""Stored responses: going on from them, reading and deleting them, and who may."""

import json
import uuid

import openai
import pytest
from harness.checks import refusal
from harness.responses import assert_same_prompt, create, streamed
from harness.scripted import GREETING
from openai.types.responses import ResponseItemList

REPLY = {"role": "assistant", "content": GREETING}
DOCUMENT = "The key is under the mat. " * 4


def user(content):
    return {"role": "user", "content": content}


def refusals(server, response_id, item_id, **salt):
    """What each route answers for a response that it cannot find, without the ids."""
    path, http = f"/v1/responses/{response_id}", server.http
    answers = [
        (http.post("/v1/responses", json={"input": "Hi", "previous_response_id": response_id, **salt}), 400),
        (http.post("/v1/responses/input_tokens", json={"previous_response_id": response_id, **salt}), 400),
        (http.post("/v1/responses", json={"input": [{"type": "item_reference", "id": item_id}], **salt}), 404),
        (http.get(path, params=salt), 404),
        (http.get(f"{path}/input_items", params=salt), 404),
        (http.delete(path, params=salt), 404),
    ]
    return [str(refusal(*answer)).replace(response_id, "").replace(item_id, "") for answer in answers]


def assert_unknown(server, response, **salt):
    assert refusals(server, response.id, response.output[0].id, **salt) == refusals(server, "resp_0", "msg_0", **salt)


def test_an_unknown_id_gets_openais_error(greeter):
    with pytest.raises(openai.BadRequestError) as raised:
        create(greeter, previous_response_id="resp_0")
    assert (raised.value.code, raised.value.param) == ("previous_response_not_found", "previous_response_id")


def test_a_response_goes_on_from_the_items_but_not_the_instructions(greeter):
    salt = uuid.uuid4().hex
    first = create(greeter, "One", instructions="Be brief.", cache_salt=salt)
    second = streamed(greeter, "Two", previous_response_id=first.id, cache_salt=salt)
    assert (second.previous_response_id, second.instructions) == (first.id, None)
    request = {"previous_response_id": second.id, "input": "Three", "instructions": "Be kind."}
    messages = [{"role": "system", "content": "Be kind."}, user("One"), REPLY, user("Two"), REPLY, user("Three")]
    assert_same_prompt(greeter, request, {"messages": messages}, salt)
    branch = {"previous_response_id": first.id, "input": "Four"}
    assert_same_prompt(greeter, branch, {"messages": [user("One"), REPLY, user("Four")]}, salt)


@pytest.mark.parametrize("fields", [{"type": "item_reference"}, {}])
def test_a_reference_stands_for_a_stored_item(greeter, fields):
    salt = uuid.uuid4().hex
    reference = {"id": create(greeter, cache_salt=salt).output[0].id, **fields}
    request = {"input": [user("One"), reference, user("Two")]}
    assert_same_prompt(greeter, request, {"messages": [user("One"), REPLY, user("Two")]}, salt)


@pytest.mark.parametrize("respond", [create, streamed])
def test_a_response_is_kept_until_it_is_deleted(greeter, respond):
    response = respond(greeter, metadata={"run": "7"})
    assert response.store
    assert greeter.client.responses.retrieve(response.id).to_dict() == response.to_dict()
    later = create(greeter, "More", previous_response_id=response.id)
    greeter.client.responses.delete(response.id)
    assert_unknown(greeter, response)
    assert len(greeter.client.responses.input_items.list(later.id).data) == 3


def test_input_items_are_listed_in_pages(greeter):
    call = {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"}
    first = create(greeter, [user("One"), call, {"type": "function_call_output", "call_id": "1", "output": "Noon"}])
    second = create(greeter, "Two", previous_response_id=first.id)
    path = f"/v1/responses/{second.id}/input_items"
    newest_first = ResponseItemList.model_validate_json(greeter.http.get(path).content, strict=True).data
    items = list(greeter.client.responses.input_items.list(second.id, order="asc", limit=2))
    assert [item.id for item in items] == [item.id for item in reversed(newest_first)]
    assert [item.type for item in items[1:3]] == ["function_call", "function_call_output"]
    assert [item.content[0].text for item in items if item.type == "message"] == ["One", GREETING, "Two"]
    for name, value in [("limit", "0"), ("limit", "x"), ("order", "up"), ("after", "msg_0")]:
        assert refusal(greeter.http.get(path, params={name: value}), 400)["param"] == name


@pytest.mark.parametrize("respond", [create, streamed])
def test_store_false_keeps_nothing(greeter, respond):
    response = respond(greeter, store=False, previous_response_id=create(greeter).id)
    assert not response.store
    assert_unknown(greeter, response)


def test_only_its_own_salt_finds_a_response(greeter):
    salt = {"cache_salt": "tenant ä&"}
    salted, plain = create(greeter, **salt), create(greeter)
    assert_unknown(greeter, salted)
    assert_unknown(greeter, salted, cache_salt="another")
    assert_unknown(greeter, plain, **salt)
    assert greeter.client.responses.retrieve(salted.id, extra_query=salt).output_text == GREETING
    assert len(greeter.client.responses.input_items.list(salted.id, extra_query=salt).data) == 1
    greeter.client.responses.delete(salted.id, extra_query=salt)
    assert_unknown(greeter, salted, **salt)


def test_the_store_keeps_to_its_size(launch):
    server = launch.scripted("--response-storage", "12kB", "--max-body", "20kB")
    first, *later = (create(server, "x" * 3000) for _ in range(3))
    assert_unknown(server, first)
    too_large = create(server, "x" * 12_000)
    assert not too_large.store
    assert_unknown(server, too_large)
    assert [server.client.responses.retrieve(response.id).id for response in later] == [it.id for it in later]


@pytest.mark.parametrize(
    ("prefill", "script", "whole"),
    [
        ("Par", ["is"], {"content": "Paris"}),
        ("<think>\nPar", ["is", "</think>", "Yes"], {"reasoning": "Paris", "content": "Yes"}),
        ("<think>\nParis", ["</think>", "Yes"], {"reasoning": "Paris", "content": "Yes"}),
    ],
    ids=["answer", "reasoning", "all-reasoning"],
)
def test_a_prefill_and_its_reply_are_stored_as_one_message(launch, prefill, script, whole):
    server, salt = launch.scripted(script=script), uuid.uuid4().hex
    begun = [user("Where?"), {"role": "assistant", "content": prefill}]
    first = create(server, begun, continue_final_message=True, cache_salt=salt)
    # The template shows the reasoning only of the last message.
    as_it_is = {"add_generation_prompt": False}
    messages = [user("Where?"), {"role": "assistant", **whole}]
    assert_same_prompt(server, {"previous_response_id": first.id, **as_it_is}, {"messages": messages, **as_it_is}, salt)


def test_a_call_that_a_prefill_began_is_stored_once(launch):
    server, salt = launch.scripted(script=['{"a": 1}}\n', "</tool_call>"]), uuid.uuid4().hex
    begun = {"role": "assistant", "content": '<tool_call>\n{"name": "f", "arguments": '}
    tool = {"type": "function", "name": "f", "parameters": {"type": "object"}}
    forced = {"tools": [tool], "tool_choice": "required"}
    first = create(server, [user("Go"), begun], continue_final_message=True, cache_salt=salt, **forced)
    call = {"id": first.output[0].call_id, "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [user("Go"), {"role": "assistant", "tool_calls": [call]}, user("More")]
    assert_same_prompt(server, {"previous_response_id": first.id, "input": "More"}, {"messages": messages}, salt)


def test_a_stored_schema_counts_with_its_blank_space(launch):
    server = launch.scripted("--response-storage", "12kB")
    tools = {"type": "additional_tools", "tools": [{"type": "function", "name": "f", "parameters": {}}]}
    body = json.dumps({"input": [tools, user("Hi")], "temperature": 0})
    for padding, is_stored in [(10, True), (12_000, False)]:
        padded = body.replace("{}", "{" + " " * padding + "}")
        assert server.http.post("/v1/responses", content=padded).json()["store"] == is_stored


def test_references_count_towards_the_largest_body(launch):
    server = launch.scripted("--max-body", "2kB", script=["x" * 1500])
    reference = {"id": create(server).output[0].id}
    assert create(server, [reference, user("Hi")]).status == "completed"
    error = refusal(server.http.post("/v1/responses", json={"input": [reference, reference]}), 400)
    assert "--max-body" in error["message"]
    refusal(server.http.post("/v1/responses", json={"input": "x" * 3000}), 413)


def test_a_size_of_zero_stores_nothing(launch):
    server = launch.scripted(env={"REKINDLE_RESPONSE_STORAGE": "0"})
    response = create(server)
    assert not response.store
    assert_unknown(server, response)


def test_a_chain_goes_on_from_its_context_and_ends_with_it(greeter):
    context, other = (greeter.post("/v1/contexts", text=DOCUMENT)["id"] for _ in range(2))
    first = create(greeter, "One", context=context)
    second = create(greeter, "Two", previous_response_id=first.id)
    chat = greeter.chat([user("One"), REPLY, user("Two")], extra_body={"context": context})
    assert second.usage.input_tokens == chat.usage.prompt_tokens
    assert create(greeter, "Two", previous_response_id=first.id, context=context).status == "completed"
    mixed = {"input": "Two", "previous_response_id": first.id, "context": other}
    assert refusal(greeter.http.post("/v1/responses", json=mixed), 400)["param"] == "context"
    for id in [context, other]:
        greeter.http.delete(f"/v1/contexts/{id}").raise_for_status()
    assert_unknown(greeter, first)
    assert_unknown(greeter, second)


def test_a_chain_goes_on_from_its_document(greeter):
    salt = uuid.uuid4().hex
    request = {"input": "Two", "previous_response_id": create(greeter, "One", document=DOCUMENT, cache_salt=salt).id}
    assert_same_prompt(greeter, request, {"messages": [user("One"), REPLY, user("Two")], "document": DOCUMENT}, salt)
