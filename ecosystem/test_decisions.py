"""`/v1/systemone`, through TypeSafe's SDK. Its default host is the vendor's, so every client here is given ours."""

import asyncio
import json

import httpx2
import pytest
import typesafe_sdk
from backports import zstd
from harness.scripted import FIXTURES
from typesafe_sdk import AsyncTypeSafeClient, Choice, Noul, RetryPolicy, Score, TypeSafeClient

STATE = "I baked a loaf of sourdough bread and cooked a pot of soup."
QUESTIONS = {
    "topic": Choice(instructions="What is it about?", criteria={"sport": None, "food": "meals", "money": None}),
    "short": Noul(instructions="Is it short?"),
    "mood": Score(instructions="How does the writer feel?", criteria=["sad", {"is": "calm"}, "happy"]),
}


def settings(server, key="unused"):
    return {"base_url": server.url, "api_key": key, "retry": RetryPolicy(max_retries=0)}


def client(server, key="unused", **http):
    return TypeSafeClient(**settings(server, key), http_client=httpx2.Client(trust_env=False, timeout=180, **http))


@pytest.fixture(scope="module")
def encoder(launch_shared):
    return launch_shared(FIXTURES / "laya", "--weights", "f32", "--threads", "1", "--max-body", "1MiB")


def test_a_chat_model_answers_all_three_types(smol):
    response = client(smol).system_one(STATE, QUESTIONS)
    assert (response.model, response.usage.output_tokens) == (smol.model, 0)
    assert response.request_id.startswith("req_") and response.usage.input_tokens > 50
    topic, short, mood = (response.answers[name] for name in QUESTIONS)

    assert topic.choice == "food" == max(topic.probabilities, key=topic.probabilities.get)
    assert list(topic.probabilities) == ["sport", "food", "money"]
    assert sum(topic.probabilities.values()) == pytest.approx(1, abs=1e-12)
    assert topic.confidence == pytest.approx((3 * topic.probabilities["food"] - 1) / 2)
    assert 0 < short.noul < 1
    assert list(mood.legend.values()) == ["sad", {"is": "calm"}, "happy"]
    assert mood.score == pytest.approx(sum(int(level) * p for level, p in mood.probabilities.items()))


def test_a_trained_model_tells_yes_from_no(launch):
    # SmolLM2-135M is at chance on yes/no questions. The next size gets plain cases such as these.
    server = launch("HuggingFaceTB/SmolLM2-360M-Instruct", "--threads", "1")
    cases = [
        ("Is the review positive?", "Best headphones I have ever owned.", "Broke after two days. Avoid."),
        ("Is the review positive?", "Works as promised and arrived early.", "Not worth the price."),
        (
            "Has the order been paid?",
            {"order": 17, "status": "paid", "total": 40},
            {"order": 22, "paid": False, "items": ["desk"]},
        ),
    ]
    for question, *states in cases:
        asked = {"q": Noul(instructions=question)}
        yes, no = (client(server).system_one(state, asked).answers["q"].noul for state in states)
        assert yes > 0.5 > no, states


@pytest.mark.parametrize("name", ["smol", "encoder"])
def test_an_answer_is_the_same_alone_and_among_other_requests(request, name):
    server = request.getfixturevalue(name)
    alone = {key: client(server).system_one(STATE, {key: asked}).answers[key] for key, asked in QUESTIONS.items()}

    async def crowd():
        http = httpx2.AsyncClient(trust_env=False, timeout=180)
        async with AsyncTypeSafeClient(**settings(server), http_client=http) as many:
            states = [STATE if index % 2 else f"Ticket {index}" for index in range(8)]
            salted = ({"extra_body": {"cache_salt": f"crowd {index}"}} for index in range(8))
            return await asyncio.gather(
                *(many.system_one(s, QUESTIONS, **o) for s, o in zip(states, salted, strict=True))
            )

    assert [dict(response.answers) for response in asyncio.run(crowd())[1::2]] == [alone] * 4


def test_a_stored_context_stands_for_the_state(smol, encoder):
    def ask(server, state, context):
        return client(server).system_one(state, QUESTIONS, extra_body={"context": context})

    expected = client(smol).system_one(STATE, QUESTIONS)
    whole, small = (smol.post("/v1/contexts", text=STATE, **recipe)["id"] for recipe in ({}, {"bits": 8}))
    talk = smol.post("/v1/contexts", messages=[{"role": "user", "content": STATE}])["id"]
    smol.forget()
    response = ask(smol, "", whole)
    assert (response.answers, response.usage) == (expected.answers, expected.usage)
    for context in (small, talk):
        topic = ask(smol, "", context).answers["topic"]
        assert topic.choice == "food" and topic != expected.answers["topic"]

    with pytest.raises(typesafe_sdk.TypeSafeBadRequestError, match="state cannot stand beside context"):
        ask(smol, STATE, whole)
    with pytest.raises(typesafe_sdk.TypeSafeBadRequestError, match="context needs a chat model"):
        ask(encoder, "", whole)
    smol.http.delete(f"/v1/contexts/{whole}")
    with pytest.raises(typesafe_sdk.TypeSafeNotFoundError, match="there is no context"):
        ask(smol, "", whole)


def test_an_encoder_gives_the_probabilities_of_the_laya_package(encoder):
    expected = json.loads((FIXTURES / "laya" / "expected.json").read_text())
    sent = []
    for case in expected["cases"]:
        response = client(encoder, event_hooks={"request": [sent.append]}).system_one(
            case["state"], expected["questions"]
        )
        assert response.usage.input_tokens == sum(len(row["tokens"]) for row in case["rows"])
        for answer, row in zip(response.answers.values(), case["rows"], strict=True):
            found = [1 - answer.noul, answer.noul] if answer.type == "noul" else list(answer.probabilities.values())
            assert found == pytest.approx(row["probabilities"], abs=1e-4)
    assert [request.headers.get("content-encoding") for request in sent] == [None, None, "zstd"]


@pytest.mark.parametrize("name", ["smol", "encoder"])
def test_one_model_list_serves_both_sdks(request, name):
    server = request.getfixturevalue(name)
    assert [model.name for model in client(server).models.list().models] == [server.model]
    assert [model.id for model in server.client.models.list()] == [server.model]


def test_one_bad_question_fails_the_request_before_any_model_work(smol):
    before = smol.wait_until_idle()("prompt_tokens_total")
    for bad, words in [
        ({"type": "noul", "criteria": {"yes": "It is"}}, 'questions.bad.criteria has the key "yes"'),
        (Choice(criteria=dict.fromkeys(map(str, range(256)))), "questions.bad.criteria has 256 options"),
        (Noul(instructions="Why? " * 9000), "questions.bad has"),
    ]:
        body = {"bad": bad if isinstance(bad, dict) else bad.model_dump(exclude_none=True)}
        with pytest.raises(typesafe_sdk.TypeSafeBadRequestError, match=words):
            client(smol).system_one(STATE, QUESTIONS, extra_body={"questions": body})
    with pytest.raises(typesafe_sdk.TypeSafeBadRequestError, match="state is too long") as refusal:
        client(smol).system_one("word " * 9000, QUESTIONS)
    assert refusal.value.body["detail"]["error_type"] == "max_tokens_exceeded"
    assert smol.metrics()("prompt_tokens_total") == before


def test_images_and_generation_are_refused(encoder):
    asked = {"state": "a", "questions": {"q": {"type": "noul", "instructions": "So?"}}}
    for options in [
        {"json": asked | {"assets": {"<a>": {"type": "image"}}}},
        {"files": {"request": json.dumps(asked)}},
    ]:
        response = encoder.http.post("/v1/systemone", **options)
        assert response.status_code == 400 and "no images" in response.text
        assert "x-typesafe-request-id" in response.headers
    response = encoder.http.post("/v1/chat/completions", json={})
    assert response.status_code == 404 and "decision encoder" in response.text
    assert encoder.http.get("/health").json() == {"status": "ok"}


def test_a_compressed_body_is_inflated_only_up_to_the_limit(encoder):
    def send(content, encoding="zstd"):
        return encoder.http.post("/v1/systemone", content=content, headers={"content-encoding": encoding}).status_code

    body = json.dumps({"state": "a", "questions": {"q": {"type": "noul", "instructions": "So?"}}}).encode()
    assert send(zstd.compress(body.ljust(1 << 20))) == 200
    assert send(zstd.compress(body.ljust((1 << 20) + 1))) == 413
    assert send(zstd.compress(body.ljust(64 << 20))) == 413
    assert [send(zstd.compress(body)[:-3]), send(body), send(body, "br")] == [400, 400, 415]


def test_the_server_takes_a_key_a_calibration_and_rotations(launch, encoder, tmp_path):
    (tmp_path / "calibration.json").write_text('{"temperatures": {"noul:2": 50}}')
    flags = [
        "--weights",
        "f32",
        "--api-key",
        "secret",
        "--rotations",
        "--calibration",
        str(tmp_path / "calibration.json"),
    ]
    server = launch(FIXTURES / "laya", *flags)
    with pytest.raises(typesafe_sdk.TypeSafeAuthenticationError):
        client(server).system_one(STATE, QUESTIONS)
    answers = client(server, "secret").system_one(STATE, QUESTIONS).answers
    plain, rotated = (client(encoder).system_one(STATE, QUESTIONS, extra_body={"rotations": r}) for r in (False, True))
    assert answers["topic"] == rotated.answers["topic"] != plain.answers["topic"]
    assert abs(answers["short"].noul - 0.5) < abs(rotated.answers["short"].noul - 0.5) / 10
