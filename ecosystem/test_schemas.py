"""JSON schemas: a reply can be any value that matches, and no other. The `jsonschema` package is the reference."""

import datetime
import decimal
import enum
import ipaddress
import itertools
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from harness.checks import refusal
from harness.constraints import ask, is_whole_reply, json_format, samples

# As zod 4 writes `z.email()` and `z.iso.duration()`.
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    purrs: bool


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool


class Tree(pydantic.BaseModel, extra="forbid"):
    children: Annotated[list["Tree"], pydantic.Field(max_length=1)] = []


PYDANTIC_TYPES = {
    "decimal": decimal.Decimal,
    "money": pydantic.condecimal(max_digits=5, decimal_places=2),
    "path": pathlib.Path,
    "uuid4": pydantic.UUID4,
    "secret": pydantic.SecretStr,
    "bytes": bytes,
    "network": ipaddress.IPv4Network,
    "enum-keys": dict[Colour, bool],
    "uuid-keys": dict[uuid.UUID, bool],
    "short-keys": dict[pydantic.constr(max_length=2), bool],
    "enum-set": set[Colour],
    "tagged-union": Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    "int64": pydantic.conint(ge=-(2**63), le=2**63 - 1),
    "upper-uint64": pydantic.conint(ge=2**63, lt=2**64),
    "tiny": pydantic.confloat(gt=1e-9, lt=1e-7),
    "huge": pydantic.confloat(ge=1e20, le=1e22),
    "quarters": pydantic.confloat(multiple_of=0.25, gt=0, lt=2),
    "tuple": tuple[bool, None],
    "tree": Tree,
}
ZOD_SCHEMAS = {
    "email": {"type": "string", "format": "email", "pattern": EMAIL},
    "duration": {"type": "string", "pattern": DURATION},
    "record": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": BOOLEAN},
    "starts-with": {"type": "string", "format": "starts_with", "pattern": "^ab.*"},
    "nullish": {"anyOf": [{"anyOf": [{"not": {}}, BOOLEAN]}, NULL]},
    "float64": {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
}


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], "additionalProperties": False}


REAL_SCHEMAS = {name: holding(schema) for name, schema in ZOD_SCHEMAS.items()} | {
    name: pydantic.create_model("M", v=(kind, ...), __config__={"extra": "forbid"}).model_json_schema()
    for name, kind in PYDANTIC_TYPES.items()
}


@pytest.mark.parametrize("name", REAL_SCHEMAS)
def test_random_replies_match_the_schemas_that_pydantic_and_zod_write(babbler, name):
    for text in samples(babbler, json_format(REAL_SCHEMAS[name])):
        jsonschema.validate(json.loads(text), REAL_SCHEMAS[name])


@pytest.mark.parametrize(
    "format, parse",
    [
        ("date", datetime.date.fromisoformat),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
        ("uuid", uuid.UUID),
    ],
)
def test_random_strings_of_a_format_can_be_parsed(babbler, format, parse):
    for text in samples(babbler, json_format({"type": "string", "format": format})):
        parse(json.loads(text))


def objects(*keys):
    """Every object with some of `keys`, in every order."""
    orders = (order for count in range(len(keys) + 1) for order in itertools.permutations(keys, count))
    return [json.dumps(dict.fromkeys(order)) for order in orders]


def strings(*texts):
    """Each text as it is, with ASCII escapes, and with its slashes escaped."""
    plain = [json.dumps(text, ensure_ascii=False) for text in texts]
    return [*plain, *map(json.dumps, texts), *(text.replace("/", "\\/") for text in plain)]


def around(*bounds):
    return [str(bound + step) for bound in bounds for step in (-1, 0, 1)]


ABC = {"properties": dict.fromkeys("abc", NULL)}
CLOSED = {"additionalProperties": False}
TEXTS = strings("", "a", "Zürich", "a/b", "😀", "😀😀", "a\n\x7f", 'é"\\', "ß", "<é>")
DECIMALS = ["-2", "-1.51", "-1.5", "-1.50", "-0.05", "0", "0.0", "0.049", "0.05", "0.5", "0.51", "1", "10", "100.01"]
VERDICTS = [
    ({"type": "string"}, TEXTS),
    ({"minLength": 1, "maxLength": 1}, TEXTS),
    ({"pattern": "^[^ß]+$"}, TEXTS),
    ({"pattern": "[à-ü😀]"}, TEXTS),
    ({"pattern": "^(?!.*é)"}, [*TEXTS, r'"\u00E9"']),
    ({"pattern": "^(?!a)"}, ['"a"', r'"\u0061"', r'"\u0062"']),
    ({"enum": ["Zürich", "a/b", "😀", "<é>"]}, TEXTS),
    ({"pattern": EMAIL}, strings("a.b@c.de", ".a@c.de", "a..b@c.de", "a@c", "o'b@c.de")),
    ({"pattern": DURATION}, strings("P1W", "P", "PT", "P1DT", "P1DT2.5S", "P1W1D", "PT3M")),
    ({"pattern": r"^(?=.*\d)(?=.*[a-z]).{3}$|(^|,)x$"}, strings("a1b", "abc", "123", "a1", "x", "a,x", "ax", "x,")),
    ({"pattern": "^[[\\]]+$"}, strings("[]", "a")),
    ({"properties": {"é/": BOOLEAN}}, ['{"é/": true}', r'{"\u00e9\/": true}', r'{"\u00e9/": 1}', r'{"\u00e8": 1}']),
    ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, around(-(2**63), 0, 2**63)),
    ({"type": "integer", "exclusiveMinimum": 2**53, "exclusiveMaximum": 2**64 - 1}, around(2**53, 2**64 - 1)),
    ({"type": "integer", "minimum": -10.5, "maximum": 1200}, around(-10, 0, 999, 1200, 1300, 10000)),
    ({"enum": [2**63 + 1, 0.5]}, [*around(2**63 + 1), "0.5"]),
    ({"enum": [0.0, 0.5, 1.0, 1.5, 0.55]}, ["0.0", "1", "1.0", "0.50", "1.05", "10"]),
    ({"type": "number", "enum": [1, 1.5, 10]}, ["1", "1.0", "10.00", "100"]),
    ({"enum": [1e-5, -2.5e-7, 1e20]}, ["1e-05", "1e-5", "0.00001", "-2.5e-7", "2.5e-7", "1e+20", "1e-6"]),
    ({"type": "number", "multipleOf": 5, "maximum": 20}, ["10", "10.0", "10.5", "11.0", "25.0"]),
    ({"type": "number", "multipleOf": 1, "maximum": 20}, ["3", "3.0", "3.5", "21.0"]),
    ({"minimum": -1.5, "exclusiveMaximum": 0.05}, DECIMALS),
    ({"exclusiveMinimum": -1.5, "maximum": -0.05}, DECIMALS),
    ({"exclusiveMinimum": 0, "maximum": 0.5}, DECIMALS),
    ({"minimum": 0.05, "maximum": 100}, [*DECIMALS, "5e-2", "4.9e-2", "1e2", "1.1E+02", "2e-05", "9e1"]),
    ({"exclusiveMaximum": 0}, [*DECIMALS, "-0", "-0.0", "-1e-9"]),
    ({"type": "integer", "multipleOf": 3, "exclusiveMinimum": -6, "maximum": 10}, around(-6, -3, 0, 9, 12)),
    ({"multipleOf": 0.5, "exclusiveMinimum": -2}, DECIMALS[:3] + DECIMALS[4:]),
    ({"allOf": [{"multipleOf": 4}, {"multipleOf": 6}]}, around(4, 6, 12, 24)),
    (ABC | CLOSED, objects(*"abcd")),
    (ABC | CLOSED | {"required": ["b"]}, objects(*"abc")),
    (ABC | CLOSED | {"required": ["b"], "maxProperties": 2}, objects(*"abc")),
    (ABC | CLOSED | {"minProperties": 1}, objects(*"abc")),
    (ABC | {"minProperties": 2, "maxProperties": 3}, objects(*"abcd")),
    (ABC | {"required": ["a"], "maxProperties": 2}, [text for text in objects(*"abd") if not text.startswith('{"d')]),
    (ABC, objects(*"abde")),
    (ABC | {"propertyNames": {"pattern": "^[bd]$"}}, objects(*"abde")),
    ({"patternProperties": {"a": BOOLEAN, "b": {"const": True}}} | CLOSED, ['{"a":false}', '{"ab":false}', '{"c":1}']),
    ({"prefixItems": [NULL, BOOLEAN], "items": False, "minItems": 1}, ["[]", "[null]", "[null,true]", "[null,true,1]"]),
    (
        {"items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 2},
        ["[1]", "[3,1]", "[1,1]", "[2,3,1]", "[1,2,1]"],
    ),
    ({"const": {"a": [1, "é"]}}, ['{"a": [1, "é"]}', '{"a": [1]}', "{}"]),
    ({"type": "string", "enum": ["a", "bb", 3], "maxLength": 1}, ['"a"', '"bb"', "3"]),
    ({"oneOf": [{"maximum": 1, "type": "number"}, {"minimum": 2, "type": "number"}]}, ["1", "1.5", "2"]),
    ({"anyOf": [{"$ref": "#/$defs/a%20b"}, NULL], "$defs": {"a b": BOOLEAN}}, ["true", "null", "1"]),
    (
        {
            "$ref": "#/components/schemas/default",
            "components": {"schemas": {"default": {"$ref": "#/components/schemas/b"}, "b": NULL}},
        },
        ["null", "1"],
    ),
    ({"$id": "urn:a", "items": {"$ref": "#x"}, "$defs": {"b": {"$anchor": "x"} | NULL}}, ["[null]", "[1]"]),
    ({"type": "array", "items": {"$ref": "#", "maxItems": 1}}, ["[[[]], []]", "[[[], []]]", "[1]"]),
    ({"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}}, ["{}", '{"a": 1}']),
]


@pytest.mark.parametrize("schema, texts", VERDICTS, ids=lambda value: json.dumps(value)[:60] * isinstance(value, dict))
def test_a_text_can_be_written_exactly_if_it_matches(babbler, schema, texts):
    validator = jsonschema.Draft202012Validator(schema)
    expected = {text: validator.is_valid(json.loads(text)) for text in texts}
    assert {text: is_whole_reply(babbler, json_format(schema), text) for text in texts} == expected


@pytest.mark.parametrize("schema", [{"enum": [1, 2]}, {"type": "integer", "enum": [1.0]}, {"type": "integer"}])
def test_an_integer_is_written_without_a_point(babbler, schema):
    assert [text for text in ["1", "1.0"] if is_whole_reply(babbler, json_format(schema), text)] == ["1"]


def test_a_date_knows_the_leap_years(babbler):
    fields = json_format({"type": "string", "format": "date"})
    years = [year for year in (1900, 2000, 2023, 2024) if is_whole_reply(babbler, fields, f'"{year}-02-29"')]
    assert years == [2000, 2024]


def test_required_keys_keep_the_schemas_order_and_come_before_unlisted_ones(babbler):
    fields = json_format(ABC | {"required": ["c", "a"]})
    allowed = [list(json.loads(text)) for text in objects(*"acd") if is_whole_reply(babbler, fields, text)]
    assert allowed == [["a", "c"], ["a", "c", "d"]]


@pytest.mark.parametrize("count", [501, 2000])
@pytest.mark.parametrize("closed", [CLOSED, {}], ids=["closed", "open"])
def test_an_object_may_have_many_optional_properties(babbler, count, closed):
    schema = {"type": "object", "properties": {f"p{index}": BOOLEAN for index in range(count)}} | closed
    assert is_whole_reply(babbler, json_format(schema), json.dumps(dict.fromkeys(schema["properties"], True)))
    for text in samples(babbler, json_format(schema), count=4):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "schema, path, cause",
    [
        ({"type": "string", "pattern": "(?<=a)b"}, "/pattern", "looks behind"),
        ({"type": "string", "pattern": r"(a)\1"}, "/pattern", "backreference"),
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, "/uniqueItems", "uniqueItems"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "/oneOf", "use anyOf"),
        ({"anyOf": [NULL, {"not": NULL}]}, "/anyOf/1/not", "not cannot"),
        ({"dependentRequired": {"a": ["b"]}}, "/dependentRequired", "dependentRequired"),
        ({"$ref": "other.json"}, "/$ref", "same schema"),
        ({"type": "colour"}, "/type", "one of"),
        ({"type": "integer", "minimum": 0.1, "maximum": 0.9}, "", "nothing matches"),
        ({"$ref": "#/properties/v"}, "", "nothing matches"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_path(babbler, schema, path, cause):
    error = refusal(ask(babbler, json_format(holding(schema))), 400)
    assert error["param"] == "response_format"
    assert f"#/properties/v{path}: " in error["message"]
    assert cause in error["message"]


def test_a_step_that_is_a_power_of_ten_limits_the_decimals(babbler):
    fields = json_format({"type": "number", "multipleOf": 1e-6, "minimum": 0})
    texts = ["3", "0.5", "0.000001", "0.0000001", "-1"]
    assert [text for text in texts if is_whole_reply(babbler, fields, text)] == texts[:3]


def test_a_union_may_have_many_branches(babbler):
    fields = dict.fromkeys("abcdefgh", NULL)
    kinds = [{"type": "object", "properties": {"kind": {"const": kind}} | fields} for kind in range(300)]
    assert is_whole_reply(babbler, json_format({"oneOf": kinds}), '{"h": null, "kind": 299}')
    assert is_whole_reply(babbler, json_format({"oneOf": [{"const": value} for value in range(3000)]}), "2999")


def chain(count, link):
    """Definitions that each refer to the next through `link`."""
    definitions = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": NULL}}


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"anyOf": [{"minLength": index}, {"maxLength": index}]} for index in range(60)]},
        chain(100, lambda following: {"allOf": [following, following]}),
        chain(5000, lambda following: following),
        {"patternProperties": {letter: NULL for letter in "abcdefghijklmnopqrstuvwxyz"}},
    ],
    ids=["alternatives", "doubling", "references", "patterns"],
)
def test_a_small_schema_that_stands_for_a_huge_one_is_refused(babbler, schema):
    assert "too large" in refusal(ask(babbler, json_format(schema)), 400)["message"]


@pytest.mark.parametrize(
    "schema, cause",
    [
        ({"allOf": [{"pattern": "^a$"}] * 900}, "too complex"),
        ({"pattern": ("(?:[ab]" * 50 + "(?=a)" + ")" * 50) * 60}, "too many groups"),
        ({"pattern": "^(?:$" + "|a" * 40_000 + ")" + "b" * 100_000 + "$"}, "too large"),
    ],
    ids=["intersections", "groups", "alternatives"],
)
def test_patterns_that_would_exhaust_the_stack_or_memory_are_refused(babbler, schema, cause):
    assert cause in refusal(ask(babbler, json_format(schema)), 400)["message"]


def test_a_long_chain_of_definitions_does_not_overflow_the_stack(babbler):
    assert is_whole_reply(babbler, json_format(chain(5000, lambda item: {"type": "array", "items": item})), "[[[]]]")
