"""vLLM's and llama-server's fields for constraints, on both routes."""

import json
import re

import pytest
from harness.checks import refusal
from harness.constraints import ask, is_whole_reply, json_format, samples
from harness.scripted import QWEN, QWEN_SPECIAL_TAGS, QWEN_SPELLED_TAGS

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CLOSED = SCHEMA | {"additionalProperties": False}
OK = r'\{\s*"ok"\s*:\s*(true|false)\s*\}'
GBNF = 'root ::= "id-" [0-9]{2}  # a comment'
LARK = 'start: "id-" DIGIT DIGIT\nDIGIT: /[0-9]/'
TAG = {"type": "tag", "begin": "<f=a>", "content": {"type": "json_schema", "json_schema": CLOSED}, "end": "</f>"}
STRUCTURES = {"structures": [{"begin": "<f=a>", "schema": CLOSED, "end": "</f>"}], "triggers": ["<f="]}


def structured(**fields):
    return {"structured_outputs": fields}


def tagged(format):
    return {"response_format": {"type": "structural_tag", "format": format}}


@pytest.mark.parametrize(
    "fields, pattern",
    [
        ({"guided_json": CLOSED}, OK),
        ({"guided_json": json.dumps(CLOSED), "guided_decoding_backend": "xgrammar"}, OK),
        ({"guided_json": CLOSED, "guided_whitespace_pattern": "\t"}, OK.replace(r"\s*", r"\t?")),
        ({"guided_regex": r"\d{3}/[a-c]+s"}, r"[0-9]{3}/[a-c]+s"),
        ({"guided_choice": ["yes", 'a "b" | c', "né\n"]}, r'yes|a "b" \| c|né\n'),
        ({"guided_grammar": GBNF}, r"id-\d\d"),
        ({"guided_grammar": LARK}, r"id-\d\d"),
        ({"grammar": GBNF}, r"id-\d\d"),
        ({"json_schema": CLOSED, "grammar": ""}, OK),
        (structured(json=CLOSED), OK),
        (structured(json=SCHEMA, disable_additional_properties=True), OK),
        (structured(json=json.dumps(CLOSED), disable_any_whitespace=True), OK.replace(r"\s*", "")),
        (structured(json=CLOSED, whitespace_pattern=" {0,2}"), OK.replace(r"\s*", " {0,2}")),
        (structured(json_object=True), r"(?s)\{.*\}"),
        (structured(regex="^(a|b){2}$", json=None), "[ab]{2}"),
        (structured(choice=["red", "green"]), "red|green"),
        (structured(grammar=GBNF), r"id-\d\d"),
        (structured(grammar=LARK), r"id-\d\d"),
        (structured(structural_tag=json.dumps({"type": "structural_tag", "format": TAG})), f"<f=a>{OK}</f>"),
        (tagged(TAG), f"<f=a>{OK}</f>"),
    ],
    ids=lambda value: json.dumps(value)[:50] * isinstance(value, dict),
)
def test_random_replies_meet_the_constraint_on_both_routes(babbler, fields, pattern):
    completions = babbler.complete("Go", n=8, temperature=1, seed=1, max_tokens=600, extra_body=fields).choices
    texts = [choice.text for choice in completions if choice.finish_reason == "stop"]
    assert texts
    for text in texts + samples(babbler, fields):
        assert re.fullmatch(pattern, text)


ARITHMETIC = r"""
root ::= sum
sum  ::= term ( [-+] term )*
       | "none"
term ::= [0-9]+ "0" | "(" sum ")"
"""
CALL = '<f=a>{"ok": true}</f>'
THOUGHT = {"type": "tag", "begin": "<t>", "content": {"type": "any_text"}, "end": "</t>"}
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f="], "tags": [TAG]}


@pytest.mark.parametrize(
    "fields, allowed, forbidden",
    [
        ({"grammar": 'root ::= [a-z]+ "s"'}, ["cats", "ss"], ["cat", "s"]),
        ({"grammar": ARITHMETIC}, ["100", "(10+(200))", "none"], ["0", "(10", "11"]),
        ({"grammar": r'root ::= "\x41\u00e9\"" [^\]a-c]? . ("x" | ){2,3}'}, ['Aé"d\n', 'Aé"😀xxx'], ['Aé"a.', 'Aé"']),
        ({"guided_grammar": 'start: "[" (N ("," N)*)? "]"\nN: /[0-9]+/\n%ignore " "'}, ["[1, 23 ]"], ["[1,]"]),
        ({"guided_choice": ["a", "ab"]}, ["a", "ab"], ["b", "abc"]),
        (
            {"response_format": {"type": "structural_tag", **STRUCTURES}},
            ["Hi <f", f"a <{CALL} b{CALL}c"],
            ["<f=b>", '<f=a>{"ok": 1}</f>', CALL[:-1]],
        ),
        ({"structural_tag": json.dumps(STRUCTURES)}, [f"a{CALL}"], ["<f=b>"]),
        (tagged(TRIGGERED | {"at_least_one": True}), [CALL, f"{CALL} a {CALL}"], ["a", f"a{CALL}"]),
        (tagged(TRIGGERED | {"stop_after_first": True}), ["a", f"a{CALL}"], [f"{CALL}a"]),
        (tagged({"type": "tags_with_separator", "tags": [TAG], "separator": ","}), [f"{CALL},{CALL}"], [CALL * 2]),
        (tagged({"type": "sequence", "elements": [THOUGHT, TAG]}), [f"<t>a < b</t>{CALL}"], [f"<t></t></t>{CALL}"]),
    ],
    ids=lambda value: json.dumps(value)[:50] * isinstance(value, dict),
)
def test_a_constraint_allows_all_of_its_language_and_no_more(babbler, fields, allowed, forbidden):
    assert [text for text in allowed + forbidden if is_whole_reply(babbler, fields, text)] == allowed


@pytest.mark.parametrize("style", [QWEN, QWEN_SPECIAL_TAGS, QWEN_SPELLED_TAGS], ids=["plain", "special", "spelled"])
def test_a_tag_may_begin_with_a_token_of_its_own(launch, style):
    server = launch.scripted(style=style, script=["Now", "<tool_call>", "maybe", "</tool_call>"])
    structure = {"begin": "<tool_call>", "schema": {"const": 1}, "end": "</tool_call>"}
    fields = {"response_format": {"type": "structural_tag", "structures": [structure], "triggers": ["<tool_call>"]}}
    [choice] = server.complete("Go", max_tokens=15, extra_body=fields | {"skip_special_tokens": False}).choices
    assert choice.text.startswith("Now<tool_call>1</tool_call>")


def test_a_gbnf_grammar_may_name_tokens(launch):
    server = launch.scripted(script=["<think>", "Hm", "</think>", "no"])
    grammar = 'root ::= <think> !</think>* </think> "yes"'
    assert server.complete("Go", extra_body={"grammar": grammar}).choices[0].text == "<think>Hm</think>yes"


@pytest.mark.parametrize(
    "fields", [{"guided_choice": ["yes"]}, {"grammar": 'root ::= "yes"'}, {"grammar": 'start: "yes"'}]
)
def test_reasoning_runs_free_before_a_constrained_answer(launch, fields):
    server = launch.scripted(script=["<think>", "Hm.", "</think>", "\n\n", "no"])
    message = server.chat("Go", extra_body=fields).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "yes")


@pytest.mark.parametrize(
    "fields, param, cause",
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "guided_regex"),
        (json_format(SCHEMA) | {"grammar": GBNF}, "grammar", "response_format"),
        (structured(regex="a", choice=["a"]), "structured_outputs.choice", "structured_outputs.regex"),
        (structured(), "structured_outputs", "must have one of"),
        (structured(regex="a", colour=1), "structured_outputs.colour", "unknown field"),
        (structured(json="{"), "structured_outputs.json", "not valid JSON"),
        (structured(json="[" * 100), "structured_outputs.json", "nested"),
        (structured(json=SCHEMA, whitespace_pattern="x"), "structured_outputs.whitespace_pattern", "must match spaces"),
        ({"guided_colour": "red"}, "guided_colour", "not supported"),
        ({"guided_decoding_backend": "xgrammar:no-spaces"}, "guided_decoding_backend", "no options"),
        ({"guided_choice": []}, "guided_choice", "at least one"),
        ({"guided_regex": "("}, "guided_regex", "not a regular expression"),
        ({"guided_json": {"type": "colour"}}, "guided_json", "#/type"),
        ({"grammar": 'root ::= "a"\nb ::= ("b"'}, "grammar", "line 2: expected )"),
        ({"grammar": "root ::= other"}, "grammar", "other is not defined"),
        ({"grammar": 'root ::= root "a"'}, "grammar", "nothing matches"),
        ({"grammar": "root ::= " + "(" * 10_000}, "grammar", "nested"),
        ({"grammar": "start: A0\n" + "".join(f"A{i}: A{i + 1}*\n" for i in range(300))}, "grammar", "nested"),
        ({"grammar": "root ::= " + " | ".join(['"x" root?'] * 20_000)}, "grammar", "too large"),
        ({"grammar": "start: " + " | ".join(['"x" start?'] * 20_000)}, "grammar", "too large"),
        ({"grammar": "start: other"}, "grammar", "other"),
        ({"grammar": GBNF, "grammar_lazy": True}, "grammar_lazy", "not supported"),
        (tagged({"type": "token_dispatch"}), "response_format", "token_dispatch"),
        (tagged(TRIGGERED | {"triggers": ["<g"]}), "response_format", "triggers"),
    ],
    ids=lambda value: json.dumps(value)[:50] * isinstance(value, dict),
)
def test_a_constraint_that_cannot_be_used_is_refused_by_its_name(babbler, fields, param, cause):
    for response in [ask(babbler, fields), babbler.http.post("/v1/completions", json={"prompt": "Go", **fields})]:
        error = refusal(response, 400)
        assert error["param"] == param
        assert cause in error["message"]


@pytest.mark.parametrize("first, sign", [("root", "::="), ("start", ":")], ids=["gbnf", "lark"])
def test_a_long_chain_of_rules_does_not_overflow_the_stack(babbler, first, sign):
    rules = [f"{first} {sign} a0", *(f"a{index} {sign} a{index + 1}" for index in range(9000)), f'a9000 {sign} "x"']
    assert samples(babbler, {"grammar": "\n".join(rules)}, count=1) == ["x"]
