"""What earlier releases stored, which every later one must use as they did. Never write these fixtures anew."""

import json
import math
import os
import shutil

import pytest
from harness.scripted import FIXTURES, OWN_TEMPLATES

# The answers were recorded in f32, where processors differ by far less than this.
TOLERANCE = 1e-3
FLAGS = ("--weights", "f32", "--threads", "1", "--cache-disk", "0")
HEADER = "x-rekindle-context"


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def restore(release, folder):
    """Copies a release's folder of named contexts, and returns what that release said of each."""
    shutil.copytree(release / "named", folder)
    records = json_lines(release / "named.jsonl")
    for description in (record["description"] for record in records):
        # A context's `created` is its file's time, which git does not keep.
        [file] = folder.glob(f"{description['id']}.*")
        os.utime(file, (description["created"],) * 2)
    return records


def known_fields(actual, expected):
    """`actual` without the fields that later releases have added."""
    if not (isinstance(actual, dict) and isinstance(expected, dict)):
        return actual
    return {name: known_fields(value, expected[name]) for name, value in actual.items() if name in expected}


@pytest.mark.parametrize("release", sorted((FIXTURES / "contexts").iterdir()), ids=lambda release: release.name)
@pytest.mark.parametrize("model", ["qwen2", "qwen3"])
def test_a_released_folder_is_listed_whole_and_served_from_its_kv(launch, tmp_path, release, model):
    records = restore(release, tmp_path / "contexts")
    own_records = [record for record in records if record["model"] == model]
    assert own_records

    # The second server finds the folder as the first one left it, after any migration.
    for _ in range(2):
        server = launch(FIXTURES / model, *FLAGS, "--context-dir", str(tmp_path / "contexts"))
        listing = server.http.get("/v1/contexts").json()
        listed = {description["id"]: description for description in listing["data"]}
        assert listed.keys() == {record["description"]["id"] for record in records}
        assert listing["bytes"] == sum(record["description"]["bytes"] for record in records)

        for record in own_records:
            case, description = record["case"], record["description"]
            assert known_fields(listed[description["id"]], description) == description, case
            [file] = (release / "named").glob(f"{description['id']}.*")
            assert server.http.get(f"/v1/contexts/{description['id']}/file").content == file.read_bytes(), case

            server.forget()
            settings = {"context": description["id"], "temperature": 0, "max_tokens": 4, "logprobs": True}
            reply = server.post("/v1/chat/completions", **record["request"], **settings)
            usage, tokens = reply["usage"], reply["choices"][0]["logprobs"]["content"]
            assert usage["prompt_tokens"] == record["prompt_tokens"], case
            assert usage["prompt_tokens_details"]["cached_tokens"] == record["cached_tokens"], case
            assert [token["bytes"] for token in tokens] == record["token_bytes"], case
            assert [token["logprob"] for token in tokens] == pytest.approx(record["logprobs"], abs=TOLERANCE), case
        assert server.stop() == 0


def with_template(model, template, folder):
    """A copy of a checkpoint whose own template is another."""
    shutil.copytree(model, folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template.read_text()}))
    return folder


def test_kv_with_the_tool_prompt_gives_way_to_the_text_once_the_family_has_its_own_format(launch, tmp_path):
    records = restore(FIXTURES / "contexts" / "v1", tmp_path / "contexts")
    model = with_template(FIXTURES / "qwen2", OWN_TEMPLATES / "calls" / "qwen-tags.jinja", tmp_path / "model")
    server = launch(model, *FLAGS, "--context-dir", str(tmp_path / "contexts"))

    def ask(context, request):
        server.forget()
        body = request | {"context": context["id"], "temperature": 0, "max_tokens": 4, "logprobs": True}
        response = server.http.post("/v1/chat/completions", json=body).raise_for_status()
        assert server.http.get(f"/v1/contexts/{context['id']}").json()["served_from"] == response.headers[HEADER]
        return response.headers[HEADER], response.json()

    outdated = []
    for record in (record for record in records if record["model"] == "qwen2"):
        served_from, reply = ask(record["description"], record["request"])
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        if "tool prompt" in record["case"]:
            assert (served_from, cached) == ("text", 0), record["case"]
            outdated.append(record["description"]["id"])
        else:
            assert (served_from, cached) == (record["description"]["served_from"], record["cached_tokens"])
    assert len(outdated) == 2

    # What is stored from here on has the family's own format, in whatever tokens.
    more = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Habit."}]
    question = {"messages": [{"role": "user", "content": "When?"}]}
    for parent in outdated:
        child = server.post("/v1/contexts", context=parent, messages=more)
        grandchild = server.post("/v1/contexts", context=child["id"], messages=more)
        served_from, reply = ask(grandchild, question)
        _, expected = ask({"id": parent}, {"messages": more + more + question["messages"]})
        assert (served_from, reply["choices"]) == ("kv", expected["choices"])


@pytest.fixture(scope="module")
def calibration(launch_shared):
    """The released temperatures, and each recorded state's answers from this build without and with them."""
    release = FIXTURES / "calibration" / "v1"
    questions = json.loads((release / "questions.json").read_text())
    file = release / "calibration.json"
    servers = [launch_shared(FIXTURES / "qwen3", *FLAGS, *more) for more in [(), ("--calibration", str(file))]]
    answers = [
        [server.post("/v1/systemone", state=record["state"], questions=questions)["answers"] for server in servers]
        for record in json_lines(release / "answers.jsonl")
    ]
    return json.loads(file.read_text())["temperatures"], answers


def tempered(probabilities, temperature):
    weights = [math.pow(probability, 1 / temperature) for probability in probabilities]
    return [weight / sum(weights) for weight in weights]


@pytest.mark.parametrize(
    ("question", "bucket"),
    [
        ("choice_of_2", "choice:2"),
        ("choice_of_4", "choice:3-5"),
        ("choice_of_7", "choice:6-10"),
        ("choice_of_12", "choice:11+"),
        ("score_of_2", "score:2"),
        ("score_of_3", "score:3-5"),
        ("score_of_6", "score:6-10"),
    ],
)
def test_released_temperatures_apply_to_choices_and_scores(calibration, question, bucket):
    temperatures, answers = calibration
    for pair in answers:
        plain, calibrated = (list(answer[question]["probabilities"].values()) for answer in pair)
        assert calibrated == pytest.approx(tempered(plain, temperatures[bucket]))
        assert calibrated != pytest.approx(plain)


def test_the_released_temperature_applies_to_yes_or_no(calibration):
    temperatures, answers = calibration
    for pair in answers:
        plain, calibrated = (answer["refund"]["noul"] for answer in pair)
        assert calibrated == pytest.approx(tempered([plain, 1 - plain], temperatures["noul:2"])[0])
        assert calibrated != pytest.approx(plain)
