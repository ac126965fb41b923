"""The conversation on the page: follow-ups, stopping, and turns that fail."""

import json

from harness.scripted import FIXTURES, GREETING
from playwright.sync_api import expect

pytest_plugins = ["harness.browser"]

CHAT = "/v1/chat/completions"
# No test model is slow on cue, so this reply starts and then waits until it is stopped.
ENDLESS_REPLY = """start => {
    const send = window.fetch;
    window.fetch = async (path, options) => {
        if (!path.endsWith("chat/completions")) return send(path, options);
        window.fetch = send;
        return new Response(new ReadableStream({
            start(stream) {
                stream.enqueue(new TextEncoder().encode(start));
                options.signal.addEventListener("abort", () => stream.error(options.signal.reason));
            },
        }));
    };
}"""


def start_endless_reply(tab, question, text):
    tab.page.evaluate(ENDLESS_REPLY, f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n")
    tab.send(question)
    expect(tab("#turns > [aria-busy] .answer")).to_have_text(text)


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_a_follow_up_is_sent_with_the_earlier_turns(visit, greeter):
    tab = visit(greeter)
    sent = tab.record(CHAT)
    tab("#text").fill("You get 27 days of leave.")
    questions = ["How many days of leave do I get?", "What number did you just say?"]
    for question in questions:
        assert tab.ask(question)["answer"] == GREETING
    assert contents(sent[1]) == [questions[0], GREETING, questions[1]]
    assert [message["role"] for message in sent[1]["messages"]] == ["user", "assistant", "user"]
    assert sent[1]["files"] == [{"name": "Typed text", "text": "You get 27 days of leave."}]
    expect(tab(".question")).to_contain_text(questions)

    tab.agrees = False
    tab.button("New conversation").click()
    expect(tab("#turns > li")).to_have_count(2)
    tab.agrees = True
    tab.button("New conversation").click()
    expect(tab("#question")).to_be_focused()
    tab.ask("Again?")
    assert contents(sent[2]) == ["Again?"]


def test_no_document_is_needed_and_the_thread_says_when_it_changes(visit, greeter):
    tab = visit(greeter)
    sent = tab.record(CHAT)
    expect(tab("#subject")).to_have_text("No document")
    tab.page.keyboard.type("One line")
    tab.page.keyboard.press("Shift+Enter")
    tab.page.keyboard.type("and another\n")
    tab.reply(1)
    assert contents(sent[0]) == ["One line\nand another"]
    assert not {"files", "document", "context"} & sent[0].keys()

    for text in ["The cat is Pickle.", "The cat is Pickle.", "The cat is Pepper.", ""]:
        tab("#text").fill(text)
        tab.ask("Who?")
    changed = "The documents have changed. From here on, questions are about the typed text."
    assert tab(".change").all_text_contents() == ["", changed, "", changed, "From here on, no document is used."]


def test_reasoning_is_folded_away_and_not_sent_back(visit, launch):
    tab = visit(launch.scripted(script=["<think>", "Let me see.", "</think>", "Yes."]))
    sent = tab.record(CHAT)
    assert tab.ask("Well?")["answer"] == "Yes."
    expect(tab(".reasoning p")).to_be_hidden()
    tab(".reasoning summary").click()
    expect(tab(".reasoning p")).to_be_visible()
    expect(tab(".reasoning p")).to_have_text("Let me see.")
    tab.ask("Sure?")
    assert "Let me see." not in json.dumps(sent[1])


def test_a_double_click_sends_once_and_does_not_stop_the_reply(visit, greeter):
    tab = visit(greeter)
    sent, held = tab.record(CHAT), tab.hold(CHAT)
    tab("#question").fill("Why?")
    tab.button("Ask").dblclick(delay=50)
    held.wait_for(1)
    expect(tab("#turns .note")).to_have_text("Reading…")
    tab.send("Too early")
    expect(tab("#ask-note")).to_have_text("Wait for this reply, or stop it.")
    held.release()
    reply = tab.reply(1)
    assert (reply["answer"], reply["note"], len(sent)) == (GREETING, "", 1)
    expect(tab("#question")).to_have_value("Too early")


def test_a_reply_that_is_stopped_or_cut_off_keeps_what_was_written(visit, greeter):
    tab = visit(greeter)
    sent = tab.record(CHAT)
    start_endless_reply(tab, "Why?", "Because")
    tab.button("Stop").click()
    assert tab.reply(1) == {"answer": "Because", "note": "Stopped."}
    expect(tab("#question")).to_be_focused()

    start_endless_reply(tab, "How?", "Like so")
    tab.reload()
    assert tab.reply(2)["answer"] == "Like so"
    tab.ask("Go on")
    assert contents(sent[-1]) == ["Why?", "Because", "How?", "Like so", "Go on"]

    start_endless_reply(tab, "When?", "Soon")
    tab.button("New conversation").click()
    tab.ask("Who?")
    assert contents(sent[-1]) == ["Who?"]


def test_a_question_that_is_stopped_before_its_reply_comes_back(visit, greeter):
    tab = visit(greeter)
    held = tab.hold(CHAT)
    tab.send("Why?")
    held.wait_for(1)
    tab("#question").fill("And how?")
    tab.button("Stop").click()
    expect(tab("#question")).to_have_value("Why?\nAnd how?")
    expect(tab("#turns > li")).to_have_count(0)


def test_a_failed_turn_gives_the_question_back_and_says_why(visit, launch):
    server = launch(FIXTURES / "qwen3", "--threads", "1")
    tab = visit(server)
    long_question = "Why, oh why? " * 2000 + "Tell me."
    tab.send(long_question)
    expect(tab("#ask-note")).to_contain_text("too long for the model")
    expect(tab("#question")).to_have_value(long_question)

    server.kill()
    expect(tab("#activity")).to_have_text("Offline")
    expect(tab("#offline")).to_contain_text("does not answer")
    tab.send("Why?")
    expect(tab("#ask-note")).to_contain_text("does not answer")
    expect(tab("#question")).to_have_value("Why?")
    expect(tab("#turns > li")).to_have_count(0)
