"""`response_format`."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from harness.checks import refusal
from harness.constraints import ask, json_format
from harness.scripted import QWEN, QWEN_SPECIAL_TAGS, WITHOUT_TOOLS

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        "host": {"type": "string", "format": "ipv4"},
        "count": {"type": "integer", "minimum": -5, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 3},
        "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
    },
    "required": ["code", "host", "count", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é", 'a"b', 3]}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}


class City(pydantic.BaseModel):
    name: Literal["Oslo", "Paris", "Rome"]
    in_europe: bool


def test_the_clients_parser_gets_its_pydantic_model(smol):
    messages = [{"role": "user", "content": "Describe Paris, the capital of France, in JSON."}]
    reply = smol.client.chat.completions.parse(model="any", messages=messages, response_format=City, temperature=0)
    assert reply.choices[0].message.parsed.name == "Paris"


def test_json_object_gives_an_object(smol):
    question = 'Repeat this JSON: {"name": "Ada"}'
    [choice] = smol.chat(question, response_format={"type": "json_object"}, max_tokens=60).choices
    assert choice.finish_reason == "stop"
    assert isinstance(json.loads(choice.message.content), dict)


def test_random_replies_match_the_schema_on_both_routes(babbler):
    options = {"n": 50, "temperature": 1, "seed": 1, "max_tokens": 2000, "extra_body": {"response_format": FORMAT}}
    texts = [choice.message.content for choice in babbler.chat("Go", **options).choices]
    texts += [choice.text for choice in babbler.complete("Go", **options).choices]
    assert len(set(texts)) == 100
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA, format_checker=jsonschema.FormatChecker())


def test_a_huge_bound_is_not_spelled_out(babbler):
    endless = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "array", "minItems": 10**9}}}
    [choice] = babbler.chat("Go", response_format=endless, max_tokens=20).choices
    assert (choice.message.content[0], choice.finish_reason) == ("[", "length")


@pytest.mark.parametrize("blank", [" ", "\n"])
def test_a_reply_cannot_run_on_in_whitespace(babbler, blank):
    [token] = babbler.post("/tokenize", prompt=blank)["tokens"]
    [choice] = babbler.chat("Go", response_format=FORMAT, logit_bias={token: 20}, max_tokens=2000).choices
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    "schema, cause",
    [
        ({"type": "string", "pattern": "(?<=a)b"}, "look-around"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "use anyOf"),
        ({"$ref": "#"}, "nothing matches"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(babbler, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        babbler.chat("Go", response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}})


@pytest.mark.parametrize(
    "city", [{}, {"type": "string", "maxLength": 9}, {"pattern": "^Z.+$"}, {"enum": ["Zürich/😀", "Z"]}]
)
def test_the_escapes_that_a_model_writes_are_kept(launch, city):
    script = ['{"city": "Z', "\\u00", "fc", "rich", "\\/", "\\ud83d", "\\ude00", '"}']
    server = launch.scripted(style=WITHOUT_TOOLS, script=script)
    for fields in [json_format({"properties": {"city": city}}), {"response_format": {"type": "json_object"}}]:
        assert server.chat("Go", max_tokens=20, extra_body=fields).choices[0].message.content == "".join(script)


def test_an_optional_property_is_not_lost_when_it_comes_late(launch):
    script = ['{"path": "a"', ', "limit": 3', "}"]
    schema = {"properties": {"limit": {}, "path": {}}, "required": ["path"], "additionalProperties": False}
    reply = launch.scripted(style=WITHOUT_TOOLS, script=script).chat(
        "Go", max_tokens=20, extra_body=json_format(schema)
    )
    assert reply.choices[0].message.content == "".join(script)


VERDICT = {"properties": {"ok": {"const": True}}, "required": ["ok"], "additionalProperties": False, "type": "object"}


@pytest.mark.parametrize("prefill", ["", "{", '{"o', '{"ok":', '{"ok": tr', '{"ok": true}'])
def test_a_prefill_and_its_reply_match_the_schema_together(babbler, prefill):
    [choice] = ask(babbler, json_format(VERDICT), prefill).json()["choices"]
    assert (json.loads(prefill + choice["message"]["content"]), choice["finish_reason"]) == ({"ok": True}, "stop")


@pytest.mark.parametrize("prefill", ["Sure: ", '{"ok": 1', '{"ok": true} and'])
def test_a_prefill_that_cannot_match_is_refused(babbler, prefill):
    assert refusal(ask(babbler, json_format(VERDICT), prefill), 400)["param"] == "continue_final_message"


@pytest.mark.parametrize("style", [QWEN, QWEN_SPECIAL_TAGS], ids=["plain", "special"])
def test_the_reasoning_in_a_prefill_is_not_held_to_the_schema(launch, style):
    server = launch.scripted(style=style, script=[" so.", "</think>", '{"ok": true}'])
    message = ask(server, json_format(VERDICT), "<think>\nI think").json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (" so.", '{"ok": true}')
    message = ask(server, json_format(VERDICT), '<think>\nSo.</think>\n\n{"ok": true').json()["choices"][0]["message"]
    assert message["content"].strip() == "}"
