"""Images, audio and video are refused by name on every route."""

from typing import Any

import pytest
from harness.checks import refusal
from harness.server import Server

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
HELLO = {"role": "user", "content": "Hello"}
QUESTIONS = {"q": {"type": "noul", "instructions": "Is it red?"}}
BODIES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": [HELLO]},
    "/v1/completions": {"prompt": "Hello"},
    "/tokenize": {"prompt": "Hello"},
    "/v1/contexts": {"text": "Hello"},
    "/v1/systemone": {"state": "Hello", "questions": QUESTIONS},
}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/tokenize", "/v1/contexts"])
@pytest.mark.parametrize(
    ("message", "field"),
    [
        ({"content": [IMAGE]}, "content[0].type"),
        ({"content": [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]}, "content[0].type"),
        ({"content": [{"audio_url": "data:,"}]}, "content[0].audio_url"),
        ({"content": [IMAGE | {"type": "text", "text": "See"}]}, "content[0].image_url"),
        ({"images": ["AAAA"]}, "images"),
        ({"role": "assistant", "content": None, "audio": {"id": "audio_1"}}, "audio"),
    ],
)
def test_media_in_a_message(greeter: Server, route: str, message: dict[str, Any], field: str) -> None:
    error = refusal(greeter.http.post(route, json={"messages": [HELLO, HELLO | message]}), 400)
    assert (error["param"], "only text" in error["message"]) == (f"messages[1].{field}", True)


@pytest.mark.parametrize("route", BODIES)
def test_media_beside_the_text(greeter: Server, route: str) -> None:
    for field in ["images", "image_data", "multi_modal_data", "audio", "assets"]:
        assert refusal(greeter.http.post(route, json=BODIES[route] | {field: ["AAAA"]}), 400)["param"] == field
    assert greeter.http.post(route, json=BODIES[route] | {"images": []}).status_code == 200


def test_a_state_may_speak_of_an_image_but_not_hold_one(greeter: Server) -> None:
    holding = {"state": [{"role": "user", "content": [IMAGE]}], "questions": QUESTIONS}
    assert "image_url" in refusal(greeter.http.post("/v1/systemone", json=holding), 400)["message"]
    assert greeter.post("/v1/systemone", state={"type": "image", "image": "cat.png"}, questions=QUESTIONS)["answers"]


def test_the_routes_for_media_say_so(greeter: Server) -> None:
    assert "audio are not supported" in refusal(greeter.http.post("/v1/audio/transcriptions"), 404)["message"]
