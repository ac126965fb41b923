"""The page at `/`, as people use it. Every test also fails on a script error or a request to another origin."""

import codecs
import re

import pytest
from harness.browser import Visit, chromium
from harness.scripted import FIXTURES, GREETING
from playwright.sync_api import expect

KEY = "correct-horse"
TEXT = "\n".join(f"Line {line} says that the café opens at {line}." for line in range(12))
MARKUP = "<img src=x onerror=alert(1)><b>&amp;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    visits = []

    def open_page(server, **options):
        visits.append(Visit(browser, server, **options))
        return visits[-1]

    yield open_page
    for tab in visits:
        tab.page.close()
    assert [problem for tab in visits for problem in tab.problems] == []


def stored(server):
    return server.http.get("/v1/contexts").json()["data"]


def test_the_policy_allows_only_the_pages_own_files(greeter):
    policy = greeter.http.get("/").headers["content-security-policy"]
    sources = {source for directive in policy.split(";") for source in directive.split()[1:]}
    assert policy.startswith("default-src 'none'")
    assert sources == {"'none'", "'self'", "'script'"}


def test_a_reply_shows_its_first_token_time_and_the_tier_of_its_reused_tokens(visit, launch):
    server = launch.scripted("--cache-always-load")
    tab = visit(server)
    tab("#text").fill(TEXT)
    cold, warm = tab.ask("Why?"), tab.ask("Why?")
    tokens = server.chat("Why?", extra_body={"document": TEXT}).usage.prompt_tokens
    assert (cold["answer"], cold["Tokens reused"]) == (GREETING, f"0 of {tokens}")
    assert re.fullmatch(r"[\d.,]+ m?s", cold["First token"])
    assert (warm["Tokens reused"], warm["From"]) == (f"{tokens - 1} of {tokens}", "device")

    device, disk = (tab.page.get_by_role("meter", name=f"{tier} tier") for tier in ["device", "disk"])
    for meter in [device, disk]:
        expect(meter).not_to_have_attribute("aria-valuenow", "0")
    expect(tab("#tiers [data-tier=host]")).to_contain_text("off")
    tab.button("Empty the device tier").click()
    expect(device).to_have_attribute("aria-valuenow", "0")
    assert tab.ask("Why?")["From"] == "disk"


def test_a_context_is_stored_downloaded_imported_elsewhere_and_deleted(visit, launch):
    sender, receiver = launch.scripted(), launch.scripted()
    here, there = visit(sender), visit(receiver)
    here.drop(("notes.txt", TEXT.encode()))
    expect(here("#text")).to_have_value(TEXT)
    here("#recipe").select_option(label="KV in 4 bits")
    here.button("Store the text").click()
    with here.page.expect_download() as download:
        here.button("Download notes.txt").click()
    [context] = stored(sender)
    file = download.value.path().read_bytes()
    assert (download.value.suggested_filename, context["bits"]) == ("notes.ctx", 4)
    assert file == sender.http.get(f"/v1/contexts/{context['id']}/file").content

    there.drop(("cut.ctx", file[:-9]))
    expect(there("#contexts-note")).to_contain_text("cut short")
    there.drop(("renamed", file))
    expect(there("#chosen-name")).to_have_text("renamed")
    reply = there.ask("Why?")
    assert (reply["From"], reply["Tokens reused"].split()[0]) == ("context", str(context["tokens"]))

    there.button("Delete renamed").click()
    expect(there("#contexts > li")).to_have_count(0)
    expect(there("#text")).to_be_visible()
    assert stored(receiver) == []


def test_contexts_of_other_clients_appear_a_page_at_a_time(visit, launch):
    server = launch.scripted()
    tab = visit(server)
    ids = [server.post("/v1/contexts", text=f"Note {number}", method="text")["id"] for number in range(23)]
    expect(tab("#storage")).to_contain_text("23 contexts")
    expect(tab("#contexts > li")).to_have_count(20)
    tab.button("Show more").click()
    expect(tab("#contexts > li")).to_have_count(23)
    assert sorted(tab("#contexts code").all_text_contents()) == sorted(ids)


@pytest.mark.parametrize("model", ["qwen3", "decision"], ids=["chat", "encoder"])
def test_the_bars_are_the_servers_probabilities(visit, launch, model):
    tab = visit(launch(FIXTURES / model, "--threads", "1"))
    assert tab("#question").is_visible() == (model == "qwen3")
    tab.button("Try a sample").click()
    with tab.page.expect_response("**/v1/systemone") as response:
        tab.button("Decide").click()
    choice, noul, score = response.value.json()["answers"].values()
    expected = choice["probabilities"] | {"yes": noul["noul"], "no": 1 - noul["noul"]}
    expected |= {score["legend"][level]: chance for level, chance in score["probabilities"].items()}
    expect(tab("#answers .chance")).to_have_count(8)
    for name, chance in expected.items():
        bar = tab.page.get_by_role("meter", name=name, exact=True)
        drawn = bar.locator("span").bounding_box()["width"]
        assert drawn == pytest.approx(chance * bar.bounding_box()["width"], abs=3)
        expect(bar.locator("..")).to_contain_text(f"{chance:.1%}")


def test_everything_works_by_keyboard_and_with_a_key(visit, launch, tmp_path):
    tab = visit(launch.scripted("--api-key", KEY))
    keys = tab.page.keyboard

    def press(name):
        tab.tab_to(tab.button(name))
        keys.press("Enter")

    def write(control, text):
        tab.tab_to(control)
        keys.type(text)

    expect(tab("#key")).to_be_focused()
    keys.type("wrong\n")
    expect(tab("#key-note")).to_contain_text("refuses")
    keys.type(f"{KEY}\n")
    expect(tab("#text")).to_be_focused()
    keys.type("The cat is Pickle.")
    write(tab("#question"), "Who?\n")
    assert tab.reply(1)["answer"] == GREETING

    write(tab.page.get_by_label("Typed question", exact=True), "Which animal?")
    write(tab.page.get_by_label("Options, one a line"), "cat: it purrs\ndog")
    press("Add a question")
    keys.press("ArrowDown")
    keys.press("Tab")
    keys.type("Has it a name?\n")
    expect(tab("#answers .chance > :first-child")).to_have_text(["cat", "dog", "yes", "no"])

    press("Store the text")
    with tab.page.expect_download() as download:
        press("Download The cat is Pickle.")
    download.value.save_as(tmp_path / "cat.ctx")
    press("Delete The cat is Pickle.")
    expect(tab("#contexts > li")).to_have_count(0)
    with tab.page.expect_file_chooser() as chooser:
        press("Import a file")
    chooser.value.set_files(tmp_path / "cat.ctx")
    expect(tab.button("Use cat.ctx")).to_have_attribute("aria-pressed", "true")

    tab.page.reload()
    expect(tab.button("Use cat.ctx")).to_be_visible()
    assert KEY not in tab.page.url + tab.page.evaluate("JSON.stringify(localStorage) + document.cookie")


def test_markup_stays_text_and_everything_fits_a_phone(visit, launch):
    name = MARKUP + "n" * 100
    server = launch.scripted("--served-model-name", name, script=["<think>", MARKUP, "</think>", name])
    tab = visit(server, viewport={"width": 320, "height": 640}, has_touch=True)
    tab.drop((name, MARKUP.encode()))
    expect(tab("#source-note")).to_contain_text(name)
    assert tab.ask(name)["answer"] == name
    expect(tab("#replies details p")).to_have_text(MARKUP)
    tab.page.get_by_label("Typed question", exact=True).fill(name)
    tab.page.get_by_label("Options, one a line").fill(f"{name}\n__proto__")
    tab.button("Decide").tap()
    expect(tab("#answers .chance > :first-child")).to_have_text([name, "__proto__"])
    tab.button("Store the text").tap()
    tab.button(f"Use {name}").tap()
    for place in ["#model", "#contexts h3", "#chosen-name", "#replies h3", "#answers h3"]:
        expect(tab(place)).to_contain_text(name)
    assert (tab("img").count(), tab("b").count()) == (1, 1), "the page's own icon, and the chosen context's name"
    right_edges = "[...document.querySelectorAll('body *')].map(node => node.getBoundingClientRect().right)"
    assert max(tab.page.evaluate(right_edges)) <= 320
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 320


def test_files_as_people_save_them_give_the_clean_text_or_a_reason(visit, greeter):
    tab, windows = visit(greeter), f"{TEXT}\n".replace("\n", "\r\n")
    for name, content in {
        "marked.txt": codecs.BOM_UTF8 + windows.encode(),
        "little.txt": codecs.BOM_UTF16_LE + windows.encode("utf-16-le"),
        "big.txt": codecs.BOM_UTF16_BE + windows.encode("utf-16-be"),
        "returns.txt": TEXT.replace("\n", "\r").encode(),
    }.items():
        tab.drop((name, content))
        expect(tab("#source-note")).to_have_text(f"{name}: {len(TEXT)} characters")
        with tab.page.expect_request("**/v1/chat/completions") as request:
            tab.ask("Why?")
        assert request.value.post_data_json["document"] == TEXT
    for name, content, reason in [
        ("latin.txt", "fine\ncafé".encode("cp1252"), "is not UTF-8 text (line 2)"),
        ("unmarked.txt", TEXT.encode("utf-16-le"), "is binary"),
        ("report.pdf", b"%PDF-1.7\n", "is binary"),
        ("blank.txt", codecs.BOM_UTF8 + b" \r\n", "is empty"),
    ]:
        tab.drop((name, content))
        expect(tab("#source-note")).to_contain_text(f"{name} {reason}")
    tab.drop(("one.txt", b"1"), ("two.txt", b"2"))
    expect(tab("#source-note")).to_contain_text("one file at a time")
    assert tab("#text").input_value().strip() == TEXT


def test_what_goes_wrong_is_said_and_a_reply_can_be_stopped(visit, launch):
    server = launch(FIXTURES / "qwen3", "--threads", "1")
    tab = visit(server)
    tab("#question").fill("Why?")
    tab.button("Ask").click()
    expect(tab("#ask-note")).to_have_text("Paste or drop a document first.")
    tab("#text").fill(TEXT * 40)
    assert "4096" in tab.ask("Why?")["note"]

    # A request that is never passed on stands for a model that is still reading.
    tab.page.route("**/v1/chat/completions", lambda route: None)
    tab.button("Ask").click()
    expect(tab("#replies .note").first).to_have_text("Reading…")
    tab.button("Stop the reply to: Why?").click()
    assert tab.reply(2)["note"] == "Stopped."

    server.kill()
    expect(tab("#activity")).to_have_text("Offline")
    expect(tab.page.get_by_role("alert")).to_contain_text("does not answer")
