"""`response_format`."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from harness.scripted import WITHOUT_TOOLS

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


@pytest.fixture(scope="module")
def babbler(launch_shared):
    """A model that wants to stop at once, and when it may not, finds every byte equally likely."""
    return launch_shared.scripted(style=WITHOUT_TOOLS, script=[])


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
        ({"type": "string", "pattern": "^(?=a)"}, "look-around"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "use anyOf"),
        ({"$ref": "#"}, "nothing matches"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(babbler, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        babbler.chat("Go", response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}})
