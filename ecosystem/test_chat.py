"""Chat completions, whole and streamed."""

import math

import pytest
from harness.scripted import GREETING, QWEN, QWEN_SPECIAL_TAGS, QWEN_SPELLED_TAGS

FRANCE = "What is the capital of France?"


def streamed(chunks, field="content", index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(getattr(choice.delta, field, None) or "" for choice in choices)


def test_a_real_model_answers(smol):
    reply = smol.chat(FRANCE, max_tokens=30)
    assert (reply.object, reply.model) == ("chat.completion", smol.model)
    [choice] = reply.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert "Paris" in choice.message.content
    assert reply.usage.prompt_tokens == smol.post("/tokenize", messages=[{"role": "user", "content": FRANCE}])["count"]
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_a_stream_has_openais_chunks(greeter):
    *chunks, last = greeter.chat("Hi", stream=True, stream_options={"include_usage": True})
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].delta.content for chunk in chunks] == [
        "",
        "Hello",
        " there",
        ", wide",
        " world",
        "!!",
        None,
    ]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 6 + ["stop"]
    assert all(chunk.usage is None for chunk in chunks)
    assert (last.choices, last.usage.completion_tokens) == ([], 6)
    assert last.usage.prompt_tokens_details.cached_tokens is not None


def test_a_stream_ends_with_done_and_has_no_usage_unless_asked(greeter):
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    response = greeter.http.post("/v1/chat/completions", json=body)
    assert response.headers["content-type"] == "text/event-stream"
    assert response.text.endswith("\n\ndata: [DONE]\n\n")
    assert "usage" not in response.text


def test_text_parts_and_the_developer_role_give_the_same_prompt(smol):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name\na colour."}]
    parts = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [{"type": "text", "text": "Name"}, {"type": "text", "text": "a colour."}]},
    ]
    first, second = (smol.chat(messages, max_tokens=3, logprobs=True) for messages in (plain, parts))
    assert first.choices == second.choices


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_a_token_limit_ends_the_reply(greeter, field):
    reply = greeter.chat("Hi", **{field: 2})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Hello there", "length")
    assert reply.usage.completion_tokens == 2


@pytest.mark.parametrize("stop", ["re, w", ["never", "world", "re, w"]])
def test_a_stop_string_may_span_tokens_and_is_not_sent(greeter, stop):
    [choice] = greeter.chat("Hi", stop=stop, logprobs=True).choices
    assert (choice.message.content, choice.finish_reason) == ("Hello the", "stop")
    assert [entry.token for entry in choice.logprobs.content] == ["Hello", " there", ", wide"]
    assert streamed(greeter.chat("Hi", stop=stop, stream=True)) == "Hello the"


def test_a_seed_repeats_n_different_replies_whole_and_streamed(smol):
    options = {"n": 3, "temperature": 1.2, "max_tokens": 8, "extra_body": {"ignore_eos": True}}
    reply = smol.chat("Invent a name.", seed=7, **options)
    texts = [choice.message.content for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert len(set(texts)) == 3
    assert reply.usage.completion_tokens == 24
    chunks = list(smol.chat("Invent a name.", seed=7, stream=True, **options))
    assert [streamed(chunks, index=index) for index in range(3)] == texts
    assert [choice.message.content for choice in smol.chat("Invent a name.", seed=8, **options).choices] != texts


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_a_filter_that_keeps_one_token_is_greedy(smol, narrow):
    greedy = smol.chat("Invent a name.", max_tokens=4)
    assert smol.chat("Invent a name.", max_tokens=4, temperature=1.5, extra_body=narrow).choices == greedy.choices


def test_a_bias_and_a_penalty_change_the_reply(greeter):
    [x] = greeter.post("/tokenize", prompt="x")["tokens"]
    assert greeter.chat("Hi", max_tokens=3, logit_bias={x: 100}).choices[0].message.content == "xxx"
    # The script's logits are 32, so this bias wins once.
    penalized = greeter.chat("Hi", logit_bias={x: 33}, presence_penalty=2, max_tokens=2)
    assert penalized.choices[0].message.content == "xHello"


def test_logprobs_describe_the_reply_whole_and_streamed(smol):
    options = {"max_tokens": 5, "logprobs": True, "top_logprobs": 20}
    [choice] = smol.chat(FRANCE, **options).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        ranked = [top.logprob for top in entry.top_logprobs]
        assert (len(ranked), ranked) == (20, sorted(ranked, reverse=True))
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, ranked[0])
        assert 0.5 < sum(map(math.exp, ranked)) < 1.0001
    choices = [chunk.choices[0] for chunk in smol.chat(FRANCE, stream=True, **options)]
    assert [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content] == entries


def test_a_reply_can_go_on_from_the_last_message(smol):
    messages = [{"role": "user", "content": FRANCE}, {"role": "assistant", "content": "The capital of France is"}]
    reply = smol.chat(messages, max_tokens=1, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content == " Paris"


def test_unknown_fields_nulls_and_other_model_names_are_accepted(greeter):
    added_by_routers = {"no_stop_trim": False, "separate_reasoning": True, "return_hidden_states": False}
    nulls = dict.fromkeys(["n", "stop", "seed", "tools", "tool_choice", "max_tokens", "response_format", "stream"])
    messages = [{"role": "user", "content": "Hi", "cache_control": {"type": "ephemeral"}}]
    reply = greeter.post("/v1/chat/completions", model="gpt-4o", messages=messages, **added_by_routers, **nulls)
    assert (reply["model"], reply["choices"][0]["message"]["content"]) == (greeter.model, GREETING)


@pytest.mark.parametrize("style", [QWEN, QWEN_SPECIAL_TAGS, QWEN_SPELLED_TAGS], ids=["tags", "special", "spelled"])
def test_a_reasoning_block_goes_to_reasoning_content(launch, style):
    server = launch.scripted(style=style, script=["<think>", "\nTwo and", " two.\n", "</think>", "\n\n[4", "]"])
    for options in [{}, {"response_format": {"type": "json_schema", "json_schema": {"name": "any", "schema": {}}}}]:
        message = server.chat("Add.", **options).choices[0].message
        assert (message.reasoning_content, message.content) == ("Two and two.", "[4]")
        chunks = list(server.chat("Add.", stream=True, **options))
        assert (streamed(chunks, "reasoning_content"), streamed(chunks)) == ("Two and two.", "[4]")
