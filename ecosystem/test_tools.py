"""Tool calls: what the model is shown, how its calls are read, and how they are enforced."""

import json
from dataclasses import replace

import openai
import pytest
from harness.checks import refusal
from harness.constraints import ask
from harness.scripted import FIXTURES, LLAMA, QWEN, QWEN_SPECIAL_TAGS, QWEN_SPELLED_TAGS, WITHOUT_TOOLS
from transformers import AutoTokenizer


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def strict(tool):
    return {**tool, "function": {**tool["function"], "strict": True}}


WEATHER = tool("weather", "Today's weather, in °C <or> °F.", city={"type": "string", "enum": ["Paris", "Oslo"]})
LAMP = tool("lamp", "Switches the lamp.", on={"type": "boolean"})
TOOLS = [WEATHER, LAMP]
STRICT_TOOLS = [strict(tool) for tool in TOOLS]
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
PARIS = ("weather", {"city": "Paris"})

HERMES_CALL = ["<tool_call>", '\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Pa', 'ris"}}\n', "</tool_call>"]
LLAMA_CALL = ['{"name": "wea', 'ther", "parameters": {"ci', 'ty": "Pa', 'ris"}}']
CALLERS = {
    "qwen": (QWEN, HERMES_CALL),
    "qwen-special-tags": (QWEN_SPECIAL_TAGS, HERMES_CALL),
    "qwen-spelled-tags": (QWEN_SPELLED_TAGS, HERMES_CALL),
    "llama": (LLAMA, LLAMA_CALL),
    "llama-python-tag": (LLAMA, ["<|python_tag|>", *LLAMA_CALL]),
    "tool-prompt": (WITHOUT_TOOLS, HERMES_CALL),
}


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


def whole_and_streamed(server, **options):
    """The choice of a whole reply, and the one that OpenAI's client puts together from a stream."""
    with server.client.chat.completions.stream(model="any", messages=QUESTION, temperature=0, **options) as stream:
        return [server.chat(QUESTION, **options).choices[0], stream.get_final_completion().choices[0]]


def round_trip(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        *QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "18 °C and sunny"},
    ]


@pytest.mark.parametrize("family", ["qwen3", "llama"])
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False, "date_string": "1 May 2025"}], ids=["", "kwargs"])
def test_a_prompt_has_the_ids_of_apply_chat_template(launch, family, variables):
    server = launch(FIXTURES / family)
    reference = AutoTokenizer.from_pretrained(server.model)
    system = [{"role": "system", "content": "Be brief."}]
    for sent, parsed, tools in [
        (QUESTION, QUESTION, None),
        (system + QUESTION, system + QUESTION, TOOLS),
        (round_trip('{"city":"Zürich"}'), round_trip({"city": "Zürich"}), TOOLS),
    ]:
        expected = reference.apply_chat_template(parsed, tools=tools, add_generation_prompt=True, **variables)
        answer = server.post("/tokenize", messages=sent, tools=tools, chat_template_kwargs=variables)
        assert answer["tokens"] == expected["input_ids"]
        reply = server.chat(sent, tools=tools, max_tokens=1, extra_body={"chat_template_kwargs": variables})
        assert reply.usage.prompt_tokens == answer["count"]


@pytest.mark.parametrize("caller", CALLERS)
def test_a_call_is_read_whether_or_not_a_grammar_enforces_it(launch, caller):
    style, script = CALLERS[caller]
    server = launch.scripted(style=style, script=script)
    for options in [{"tools": TOOLS}, {"tools": STRICT_TOOLS}, {"tools": TOOLS, "tool_choice": "required"}]:
        for choice in whole_and_streamed(server, **options):
            assert (calls(choice), choice.finish_reason) == ([PARIS], "tool_calls")
            assert not choice.message.content
            assert choice.message.tool_calls[0].id.startswith("call_")


@pytest.mark.parametrize("caller", CALLERS)
def test_a_model_that_would_rather_talk_may_but_can_be_made_to_call(launch, caller):
    server = launch.scripted(style=CALLERS[caller][0], script=["I would", " rather not."])
    for tools in (TOOLS, STRICT_TOOLS):
        for choice in whole_and_streamed(server, tools=tools):
            assert (choice.message.content, calls(choice), choice.finish_reason) == ("I would rather not.", [], "stop")
    named = {"type": "function", "function": {"name": "lamp"}}
    no_reasoning = {"chat_template_kwargs": {"enable_thinking": False}}
    for choice in whole_and_streamed(server, tools=TOOLS, tool_choice=named, extra_body=no_reasoning, max_tokens=999):
        assert calls(choice) in ([("lamp", {"on": True})], [("lamp", {"on": False})])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_arguments_are_streamed_as_they_come(launch, choice):
    chunks = launch.scripted(script=HERMES_CALL).chat(QUESTION, tools=TOOLS, tool_choice=choice, stream=True)
    first, *later = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert (first.index, first.type, first.function.name, first.function.arguments) == (0, "function", "weather", "")
    assert [call.function.arguments for call in later] == ['{"ci', 'ty": "Pa', 'ris"}']
    assert {(call.index, call.id, call.function.name) for call in later} == {(0, None, None)}


def test_reasoning_content_and_several_calls_come_apart(launch):
    second = ['\n<tool_call>\n{"name": "lamp", ', '"arguments": {"on": true}}\n</tool_call>']
    server = launch.scripted(script=["<think>", "Both.", "</think>", "\n\nOn it.\n", *HERMES_CALL, *second])
    for tools in (TOOLS, STRICT_TOOLS):
        for choice in whole_and_streamed(server, tools=tools):
            assert (choice.message.reasoning_content, choice.message.content) == ("Both.", "On it.")
            assert calls(choice) == [PARIS, ("lamp", {"on": True})]
            assert len({call.id for call in choice.message.tool_calls}) == 2
    assert calls(server.chat(QUESTION, tools=TOOLS, parallel_tool_calls=False).choices[0]) == [PARIS]


def test_a_call_that_is_cut_short_or_not_allowed_is_no_call(launch):
    server = launch.scripted(script=HERMES_CALL)
    cut = server.chat(QUESTION, tools=TOOLS, max_tokens=3).choices[0]
    assert (cut.message.content, calls(cut), cut.finish_reason) == ("", [], "length")
    for options in [{"tools": TOOLS, "tool_choice": "none"}, {"tools": [LAMP]}]:
        choice = server.chat(QUESTION, **options).choices[0]
        assert (choice.message.content, calls(choice)) == ("".join(HERMES_CALL), [])


def test_a_real_model_whose_template_ignores_tools_calls_one_and_is_shown_the_result(smol):
    [choice] = smol.chat(QUESTION, tools=[WEATHER], tool_choice="required").choices
    assert (calls(choice), choice.finish_reason) == ([PARIS], "tool_calls")
    [cut] = smol.chat(QUESTION, tools=[WEATHER], tool_choice="required", max_tokens=8).choices
    assert (cut.message.content or "", cut.finish_reason) == ("", "length")

    written = choice.message.tool_calls[0].function.arguments
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "18 °C and sunny"}
    messages = [*QUESTION, choice.message.model_dump(), result]
    tokens = smol.post("/tokenize", messages=messages, tools=[WEATHER])["tokens"]
    prompt = smol.post("/detokenize", tokens=tokens)["prompt"]
    assert WEATHER["function"]["description"] in prompt
    assert '<tool_call>\n{"name": "weather", "arguments": ' + written + "}\n</tool_call>" in prompt
    assert "<|im_start|>user\n<tool_response>\n18 °C and sunny\n</tool_response>" in prompt


def test_the_tool_prompt_suits_a_template_without_a_system_turn(launch):
    server = launch(FIXTURES / "mistral")
    tokens = server.post("/tokenize", messages=round_trip("{}") + QUESTION, tools=[LAMP])["tokens"]
    prompt = server.post("/detokenize", tokens=tokens)["prompt"]
    assert (prompt.count("[INST]"), prompt.count("Switches the lamp."), prompt.count("sunny")) == (2, 1, 1)
    with pytest.raises(openai.BadRequestError, match="must take turns"):
        server.chat(QUESTION * 2)


def calling(name, *arguments):
    return ["<tool_call>", f'\n{{"name": "{name}", "arguments": ', *arguments, "}\n", "</tool_call>"]


@pytest.mark.parametrize("unused", [0, 501])
def test_a_tool_that_is_not_strict_takes_its_arguments_in_any_order(launch, unused):
    lines = {"type": "object", "properties": {"last": {"type": "integer"}, "first": {"type": "integer"}}}
    read = tool("read", "Reads a file.", lines=lines | {"required": ["last", "first"]}, path={"type": "string"})
    read["function"]["parameters"]["properties"] |= {f"p{index}": {} for index in range(unused)}
    server = launch.scripted(script=calling("read", '{"path": "Z\\u00fc"', ', "lines": {"first": 3', ', "last": 9}}'))
    for options in [{"tools": [read], "tool_choice": "required"}, {"tools": [read, strict(LAMP)]}]:
        [choice] = server.chat(QUESTION, max_tokens=20, **options).choices
        assert calls(choice) == [("read", {"path": "Zü", "lines": {"first": 3, "last": 9}})]


def test_random_calls_in_any_order_have_each_required_argument_once(babbler):
    switches = tool("set", "Sets switches.", **{key: {"type": "null"} for key in "abc"})
    switches["function"]["parameters"]["required"] = ["a", "c"]
    options = {"n": 60, "temperature": 1, "seed": 1, "max_tokens": 999}
    choices = babbler.chat(QUESTION, tools=[switches], tool_choice="required", **options).choices
    arguments = [choice.message.tool_calls[0].function.arguments for choice in choices]
    orders = {"".join(key for key, _ in json.loads(text, object_pairs_hook=list)) for text in arguments}
    assert orders == {"ac", "ca", "abc", "acb", "bac", "bca", "cab", "cba"}


UNENFORCEABLE = {
    "look-behind": {"pattern": "(?<!x)a"},
    "broken-pattern": {"pattern": "("},
    "reference": {"$ref": "other.json"},
    "unknown-type": {"type": "str"},
    "malformed": {"minLength": "1"},
    "condition": {"if": {"minLength": 2}, "then": {"pattern": "b"}},
    "overlap": {"oneOf": [{"type": "string"}, {"minLength": 1}]},
}


@pytest.mark.parametrize("name", UNENFORCEABLE)
def test_only_what_cannot_be_enforced_is_skipped_unless_the_tool_is_strict(babbler, name):
    loose = tool("pick", "Picks.", v={"enum": ["a"]} | UNENFORCEABLE[name], w={"const": 2**63 - 1})
    [choice] = babbler.chat(QUESTION, tools=[loose], tool_choice="required", max_tokens=999).choices
    assert calls(choice) == [("pick", {"v": "a", "w": 2**63 - 1})]
    assert ask(babbler, {"tools": [loose, strict(LAMP)]}).status_code == 200
    error = refusal(ask(babbler, {"tools": [LAMP, strict(loose)]}), 400)
    assert error["param"] == "tools"
    assert "tool pick, whose schema cannot be used at #/properties/v/" in error["message"]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"allOf": [{"anyOf": [{"minLength": index}, {"maxLength": index}]} for index in range(60)]},
    ],
    ids=["contradiction", "explosion"],
)
def test_a_tool_that_is_not_strict_never_fails_a_request(launch, schema):
    server = launch.scripted(script=calling("odd", '{"v": 5}'))
    [choice] = server.chat(QUESTION, tools=[tool("odd", "Odd.", v=schema), LAMP], tool_choice="required").choices
    assert calls(choice) == [("odd", {"v": 5})]


@pytest.mark.parametrize("caller", ["qwen", "qwen-special-tags", "llama"])
def test_a_call_that_the_prefill_begins_is_finished_and_reported_whole(launch, caller):
    style, script = CALLERS[caller]
    cut = script.index('ty": "Pa') + 1
    server = launch.scripted(style=style, script=script[cut:])
    [choice] = ask(server, {"tools": TOOLS, "tool_choice": "required"}, "".join(script[:cut])).json()["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == PARIS


def test_a_forced_call_and_a_guided_answer_are_refused_together(babbler):
    fields = {"tools": TOOLS, "tool_choice": "required", "guided_choice": ["a"]}
    assert refusal(ask(babbler, fields), 400)["param"] == "guided_choice"


@pytest.mark.parametrize("style", [QWEN, QWEN_SPECIAL_TAGS], ids=["tags", "special"])
def test_a_call_that_ends_unclosed_reasoning_is_a_call(launch, style):
    server = launch.scripted(style=style, script=["<think>", "I will ask.\n", *HERMES_CALL])
    for choice in whole_and_streamed(server, tools=TOOLS) + whole_and_streamed(server, tools=STRICT_TOOLS):
        assert (choice.message.reasoning, calls(choice), choice.finish_reason) == ("I will ask.", [PARIS], "tool_calls")


@pytest.mark.parametrize("tags", [(), ("<tool_response>",)], ids=["spelled", "token"])
@pytest.mark.parametrize("question", ["Weather?", "Is <tool_response> a tag?"], ids=["plain", "quoted"])
def test_under_the_tool_prompt_the_turn_ends_where_the_model_invents_a_result(launch, tags, question):
    script = [*HERMES_CALL, "\n\n", "<tool_response>", "\nSunny."]
    server = launch.scripted(style=replace(WITHOUT_TOOLS, tags=tags), script=script)
    reply = server.chat(question, tools=TOOLS, extra_body={"include_stop_str_in_output": True})
    assert (calls(reply.choices[0]), reply.choices[0].message.content) == ([PARIS], None)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("tool_calls", len(script) - 1)


@pytest.mark.parametrize("tags", [(), ("<tool_response>",)], ids=["spelled", "token"])
def test_the_tag_of_a_result_does_not_end_the_turn_inside_an_argument(launch, tags):
    shell = tool("shell", "Runs a command.", command={"type": "string"})
    call = calling("shell", '{"command": "echo \\"', "<tool_response>", '\\""}')
    script = ['A 3" nail.\n', *call, "\n<tool_response>\nDone."]
    server = launch.scripted(style=replace(WITHOUT_TOOLS, tags=tags), script=script)
    for offered in (shell, strict(shell)):
        for choice in whole_and_streamed(server, tools=[offered], parallel_tool_calls=True, max_tokens=20):
            assert calls(choice) == [("shell", {"command": 'echo "<tool_response>"'})]
            assert (choice.message.content, choice.finish_reason) == ('A 3" nail.', "tool_calls")


def test_an_odd_quote_in_brackets_neither_cuts_a_call_nor_lets_an_invented_result_through(launch):
    call = calling("shell", '{"command": "echo ', "<tool_response>", '"}')
    server = launch.scripted(style=WITHOUT_TOOLS, script=['A [3" nail].\n', *call])
    reply = server.chat(QUESTION, tools=[tool("shell", "Runs a command.", command={"type": "string"})])
    assert calls(reply.choices[0]) == [("shell", {"command": "echo <tool_response>"})]
    server = launch.scripted(style=WITHOUT_TOOLS, script=['A [3" nail].', "\n<tool_response>", "Done."])
    assert server.chat(QUESTION, tools=TOOLS).choices[0].message.content.strip() == 'A [3" nail].'


@pytest.mark.parametrize("caller", CALLERS)
def test_the_turn_ends_where_the_model_goes_on_after_its_call(launch, caller):
    style, call = CALLERS[caller]
    server = launch.scripted(style=style, script=[*call, "\n\n", "It is", " sunny", " today."])
    for choice in whole_and_streamed(server, tools=TOOLS):
        assert (calls(choice), choice.message.content or "", choice.finish_reason) == ([PARIS], "", "tool_calls")
    assert server.chat(QUESTION, tools=TOOLS).usage.completion_tokens == len(call) + 2
    endless = server.chat(QUESTION, tools=TOOLS, max_tokens=len(call) + 4, extra_body={"ignore_eos": True})
    assert endless.usage.completion_tokens == len(call) + 4


def test_a_billing_header_does_not_reach_the_prompt(greeter):
    def tokens(*system):
        return greeter.post("/tokenize", messages=[{"role": "system", "content": text} for text in system] + QUESTION)

    header = "x-anthropic-billing-header: cc_version=2; cch=a1b2c;"
    assert tokens(f"{header}\nBe brief.") == tokens(header, "Be brief.") == tokens("Be brief.")
