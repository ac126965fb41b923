"""vLLM's further request fields: each works as it does there, or is refused by name."""

import dataclasses
import json
import math

import pytest
from harness.checks import refusal
from harness.scripted import GREETING, GREETING_PIECES, QWEN

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = {CHAT: {"messages": [{"role": "user", "content": "Hi"}]}, TEXT: {"prompt": "Hi"}}
both_routes = pytest.mark.parametrize("route", [CHAT, TEXT])
COUNTING = "One, two, three, four, five, six. " * 4 + "One, two,"


def choice_of(server, route, **fields):
    """The one choice of a greedy reply, with its text under `text`."""
    [choice] = server.post(route, **HI[route] | {"temperature": 0, "return_token_ids": True} | fields)["choices"]
    return choice | ({"text": choice["message"]["content"]} if route == CHAT else {})


def ids(server, text):
    return server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"]


@both_routes
def test_a_stop_token_ends_the_reply_and_is_named(greeter, route):
    script = choice_of(greeter, route)["token_ids"]
    assert len(script) == len(GREETING_PIECES) + 1
    for more, text in [
        ({}, "Hello"),
        ({"ignore_eos": True}, "Hello"),
        ({"include_stop_str_in_output": True}, "Hello there"),
    ]:
        choice = choice_of(greeter, route, stop_token_ids=[script[1]], **more)
        assert (choice["text"], choice["token_ids"]) == (text, script[:2])
        assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", script[1])


@both_routes
def test_a_stop_string_can_be_kept(greeter, route):
    choice = choice_of(greeter, route, stop=["nothing", "e, w"], include_stop_str_in_output=True)
    assert (choice["text"], choice["stop_reason"]) == ("Hello there, w", "e, w")
    assert choice_of(greeter, route, include_stop_str_in_output=True)["text"] == GREETING


@both_routes
def test_min_tokens_holds_off_every_stop(greeter, route):
    *words, eos = choice_of(greeter, route)["token_ids"]
    tokens = choice_of(greeter, route, min_tokens=8, max_tokens=30)["token_ids"]
    assert len(tokens) > 8 and eos not in tokens[:8] and tokens[-1] == eos
    assert words[1] not in choice_of(greeter, route, min_tokens=4, max_tokens=4, stop_token_ids=[words[1]])["token_ids"]
    assert choice_of(greeter, route, min_tokens=2, stop=["there", "world"])["text"] == "Hello there, wide "


@both_routes
def test_only_allowed_tokens_are_sampled(smol, route):
    allowed = ids(smol, " red green blue")
    tokens = choice_of(smol, route, allowed_token_ids=allowed, temperature=1, seed=1, max_tokens=12)["token_ids"]
    assert len(tokens) == 12 and set(tokens) <= set(allowed)


def test_bad_words_are_never_completed_with_or_without_drafts(smol, launch):
    request = {"prompt": COUNTING, "max_tokens": 24}
    assert choice_of(smol, TEXT, **request)["text"].startswith(" three, four, five")
    banning = request | {"bad_words": ["six", "four, five"], "min_tokens": 20, "logprobs": 1}
    choice = choice_of(smol, TEXT, **banning)
    assert choice["text"].startswith(" three, four,")
    assert " six" not in choice["logprobs"]["tokens"] and "four, five" not in choice["text"]
    assert choice_of(launch(smol.model, "--draft", "off"), TEXT, **banning) == choice


def test_prompt_logprobs_rank_each_token_as_generation_does(smol):
    prompt = ids(smol, "The capital of France is bananas")
    scores = choice_of(smol, TEXT, prompt=prompt, prompt_logprobs=2, max_tokens=1)["prompt_logprobs"]
    assert len(scores) == len(prompt) and scores[0] is None
    ranks = []
    for length in range(1, len(prompt)):
        step = choice_of(smol, TEXT, prompt=prompt[:length], max_tokens=1, logprobs=20, return_tokens_as_token_ids=True)
        likeliest = [
            (name.removeprefix("token_id:"), value) for name, value in step["logprobs"]["top_logprobs"][0].items()
        ]
        own = scores[length][str(prompt[length])]
        assert scores[length].keys() == {str(prompt[length])} | {token for token, _ in likeliest[:2]}
        for token, entry in scores[length].items():
            if entry["rank"] <= 20:
                assert likeliest[entry["rank"] - 1] == (token, entry["logprob"])
        # Each token that ranks higher is at least as likely.
        assert own["rank"] <= math.exp(-own["logprob"])
        ranks.append(own["rank"])
    assert min(ranks) == 1 and ranks[-1] > 20
    assert own["decoded_token"] == " bananas"


def test_a_chat_tells_of_its_prompt_once_beside_the_choices(greeter):
    prompt = greeter.post("/tokenize", **HI[CHAT])["tokens"]
    asked = {"n": 2, "temperature": 0, "return_token_ids": True, "return_prompt_text": True, "prompt_logprobs": 0}
    reply = greeter.post(CHAT, **HI[CHAT], **asked)
    assert reply["prompt_token_ids"] == prompt
    assert reply["prompt_text"] == greeter.post("/detokenize", tokens=prompt)["prompt"]
    assert [list(entry) for entry in reply["prompt_logprobs"][1:]] == [[str(token)] for token in prompt[1:]]
    assert [choice["message"]["content"] for choice in reply["choices"]] == [GREETING] * 2
    assert not {"prompt_token_ids", "prompt_logprobs", "prompt_text"} & greeter.post(CHAT, **HI[CHAT]).keys()


def test_streamed_token_ids_and_running_usage_add_up(greeter):
    options = {"include_usage": True, "continuous_usage_stats": True}
    asked = {"stream": True, "stream_options": options, "extra_body": {"return_token_ids": True}}
    for route, stream in [(CHAT, greeter.chat("Hi", **asked)), (TEXT, greeter.complete("Hi", **asked))]:
        *chunks, last = [chunk.model_dump() for chunk in stream]
        tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
        assert tokens == choice_of(greeter, route)["token_ids"]
        holders = [chunk if route == CHAT else chunk["choices"][0] for chunk in chunks]
        assert [len(holder.get("prompt_token_ids", [])) for holder in holders[:2]] == [
            last["usage"]["prompt_tokens"],
            0,
        ]
        counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
        assert counts == sorted(counts) and (counts[0], counts[-1]) == (1, len(tokens))


def test_reasoning_can_be_left_out_or_turned_off(launch):
    server = launch.scripted(script=["<think>", "Hmm.", "</think>", "Four."])
    assert choice_of(server, CHAT)["message"]["reasoning_content"] == "Hmm."
    message = choice_of(server, CHAT, include_reasoning=False, return_token_ids=None)["message"]
    assert (message["content"], "reasoning_content" in message) == ("Four.", False)

    def prompt(**fields):
        return server.post("/tokenize", **HI[CHAT], **fields)["tokens"]

    assert prompt(reasoning_effort="none") == prompt(chat_template_kwargs={"enable_thinking": False}) != prompt()
    assert prompt(reasoning_effort="high") == prompt()


def test_a_stop_token_that_is_not_special_cannot_end_a_reply_inside_its_json(launch):
    style = dataclasses.replace(QWEN, tags=(*QWEN.tags, "<|file_sep|>"))
    server = launch.scripted(script=['{"a": "', "<|file_sep|>", '"}'], style=style)
    *_, separator = choice_of(server, TEXT)["token_ids"]
    assert [separator] == ids(server, "<|file_sep|>")
    schema = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 20}}, "additionalProperties": False}
    choice = choice_of(server, TEXT, guided_json=schema, max_tokens=200)
    assert choice["finish_reason"] == "stop" and "a" in json.loads(choice["text"])


def test_max_completion_tokens_limits_a_text_completion_too(greeter):
    assert choice_of(greeter, TEXT, max_completion_tokens=2)["text"] == "Hello there"


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        *[(route, "truncate_prompt_tokens", 1) for route in HI],
        *[(route, "use_beam_search", True) for route in HI],
        *[(route, "best_of", 3) for route in HI],
        *[(route, "documents", [{"title": "a", "text": "b"}]) for route in HI],
        (CHAT, "chat_template", "{{ messages[0].content }}"),
        (CHAT, "echo", True),
        (CHAT, "add_special_tokens", True),
        (CHAT, "web_search_options", {}),
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "function_call", {"name": "f"}),
        (CHAT, "verbosity", "low"),
        (CHAT, "thinking_token_budget", 0),
        (CHAT, "logprob_token_ids", [1]),
        (TEXT, "document", "The cat is called Pickle."),
        (TEXT, "tools", [{"type": "function", "function": {"name": "f"}}]),
        (TEXT, "prompt_embeds", "AAAA"),
        (TEXT, "min_tokens", 17),
        (TEXT, "allowed_token_ids", []),
        (TEXT, "allowed_token_ids", [10**6]),
        (TEXT, "stop_token_ids", [10**6]),
        (TEXT, "bad_words", [""]),
        (TEXT, "prompt_logprobs", 21),
        (TEXT, "prompt_logprobs", -1),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(greeter, route, field, value):
    error = refusal(greeter.http.post(route, json=HI[route] | {field: value}), 400)
    assert error["param"] == field and error["message"].startswith(field)


def test_hidden_reasoning_is_not_spelled_by_its_logprobs(greeter):
    response = greeter.http.post(CHAT, json=HI[CHAT] | {"include_reasoning": False, "logprobs": True})
    assert refusal(response, 400)["param"] == "include_reasoning"


def test_a_large_logit_bias_is_not_copied_for_hundreds_of_replies(smol):
    biases = dict.fromkeys(map(str, range(10_000)), 1)
    assert refusal(smol.http.post(TEXT, json=HI[TEXT] | {"logit_bias": biases, "n": 128}), 400)["param"] == "logit_bias"


def test_other_routes_refuse_a_document_that_they_would_not_read(greeter):
    decision = {"state": "Hi", "questions": {"q": {"type": "noul", "instructions": "Is it?"}}}
    for route, body in [("/tokenize", HI[CHAT]), ("/v1/systemone", decision)]:
        assert refusal(greeter.http.post(route, json=body | {"document": "A text."}), 400)["param"] == "document"


def test_constraints_that_leave_no_token_are_the_requests_fault(greeter):
    eos = choice_of(greeter, TEXT)["token_ids"][-1]
    response = greeter.http.post(TEXT, json=HI[TEXT] | {"allowed_token_ids": [eos], "min_tokens": 2})
    assert refusal(response, 400)["param"] == "allowed_token_ids"


@both_routes
def test_values_that_ask_for_nothing_are_accepted(greeter, route):
    neutral = {"truncate_prompt_tokens": None, "use_beam_search": False, "documents": [], "modalities": ["text"]}
    neutral |= {"best_of": 1, "suffix": "", "vllm_xargs": {}, "bad_words": [], "stop_token_ids": [], "min_tokens": 0}
    assert choice_of(greeter, route, **neutral)["text"] == GREETING
