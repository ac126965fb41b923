"""The page at `/`, as people use it. Every test also fails on a script error or a request to another origin."""

import re

import pytest
from harness.scripted import FIXTURES, GREETING
from playwright.sync_api import expect

pytest_plugins = ["harness.browser"]

KEY = "correct-horse"
TEXT = "\n".join(f"Line {line} says that the café opens at {line}." for line in range(12))
MARKUP = "<img src=x onerror=alert(1)><b>&amp;"


def test_the_policy_allows_only_the_pages_own_files(greeter):
    policy = greeter.http.get("/").headers["content-security-policy"]
    sources = {source for directive in policy.split(";") for source in directive.split()[1:]}
    assert policy.startswith("default-src 'none'")
    assert sources == {"'none'", "'self'", "'script'"}


def test_a_reply_shows_its_first_token_time_and_the_tier_of_its_reused_tokens(visit, launch):
    server = launch.scripted("--cache-always-load")
    tab = visit(server)
    tab("#text").fill(TEXT)

    def ask_anew():
        tab.button("New conversation").click()
        return tab.ask("Why?")

    cold, warm = tab.ask("Why?"), ask_anew()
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
    expect(tab("#cache-note")).to_contain_text("a lower tier step in")
    assert ask_anew()["From"] == "disk"


def test_emptying_the_only_tier_promises_no_other(visit, launch):
    tab = visit(launch.scripted("--cache-disk", "0"))
    tab.button("Empty the device tier").click()
    expect(tab("#cache-note")).to_contain_text("No lower tier is on")


@pytest.mark.parametrize("model", ["qwen3", "decision"], ids=["chat", "encoder"])
def test_the_bars_are_the_servers_probabilities(visit, launch, model):
    tab = visit(launch(FIXTURES / model, "--threads", "1"))
    assert tab("#question").is_visible() == (model == "qwen3")
    tab.button("Try a sample").click()
    if model == "qwen3":
        tab.open_tab("Decide")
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


def test_options_in_one_line_get_a_hint_and_a_wrong_question_is_named(visit, greeter):
    tab = visit(greeter)
    sent, options = tab.record("/v1/systemone"), tab.field("Options, one a line")
    tab.open_tab("Decide")
    tab.field("Typed question").fill("Is it open?")
    options.fill("billing: charges, refunds")
    expect(tab(".hint")).to_be_hidden()
    options.fill("yes, no, maybe")
    expect(tab(".hint")).to_be_visible()
    tab.button("Decide").click()
    expect(tab("#decide-note")).to_contain_text("Question 1, “Is it open?”, needs at least two options.")
    tab.button("Put each on its own line").click()
    tab.button("Decide").click()
    expect(tab("#decide-note")).to_have_text("Paste a text or add a file first.")
    tab("#text").fill(TEXT)
    tab.button("Decide").click()
    expect(tab("#answers .chance > :first-child")).to_have_text(["yes", "no", "maybe"])

    tab.field("Type").select_option(label="Scale")
    options.fill("\n".join(map(str, range(11))))
    tab.button("Decide").click()
    expect(tab("#decide-note")).to_have_text("Question 1, “Is it open?”, has 11 levels, but can have at most 10.")
    assert len(sent) == 1

    # Only the server knows that an option needs a name.
    tab.field("Type").select_option(label="Choice")
    options.fill("yes\n: unsure")
    tab.button("Decide").click()
    expect(tab("#decide-note")).to_contain_text("Question 1, “Is it open?”, has an option without a name")


def test_the_sample_asks_before_it_replaces_anything_typed(visit, greeter):
    tab = visit(greeter)
    tab.open_tab("Decide")
    tab.field("Typed question").fill("Is it mine?")
    tab.agrees = False
    tab.button("Try a sample").click()
    expect(tab.field("Typed question")).to_have_value("Is it mine?")
    tab("#text").fill(TEXT)
    tab.button("Try a sample").click()
    expect(tab("#text")).to_have_value(TEXT)
    assert tab.dialogs == [
        f"Replace your {work} with the sample?" for work in ["typed questions", "text and typed questions"]
    ]

    tab.agrees = True
    for _ in range(2):
        tab.button("Try a sample").click()
    expect(tab.field("Typed question")).to_have_count(3)
    assert len(tab.dialogs) == 3, "the sample replaces itself without asking"


def test_all_work_is_there_after_a_reload_and_only_in_this_tab(visit, greeter):
    tab = visit(greeter)
    sent = tab.record("/v1/chat/completions")
    tab("#text").fill(TEXT)
    tab.drop(("notes.txt", b"The cat is Pickle."))
    expect(tab("#files-note")).to_have_text("1 file read.")
    reply = tab.ask("Who?")
    tab.open_tab("Decide")
    typed = {
        "Typed text": TEXT,
        "Typed question": "Which animal?",
        "Options, one a line": "cat\ndog",
        "Name of the new context": "Pets",
    }
    for label, text in typed.items():
        tab.field(label).fill(text)
    tab.open_tab("Chat")
    tab("#question").fill("And then?")

    tab.reload()
    for label, text in (typed | {"Question": "And then?"}).items():
        expect(tab.field(label)).to_have_value(text)
    expect(tab("#files > li p")).to_have_text("18 characters")
    assert tab.reply(1) == reply
    tab.button("Ask").click()
    tab.reply(2)
    assert (sent[1]["files"], len(sent[1]["messages"])) == (sent[0]["files"], 3)
    assert (tab.dialogs, tab.page.evaluate("localStorage.length")) == ([], 0)


def test_what_is_too_large_to_keep_is_not_lost_without_asking(visit, greeter, tmp_path):
    tab = visit(greeter)
    (tmp_path / "large.txt").write_text("Far more than a browser keeps.\n" * 200_000)
    tab.choose("Add files", tmp_path / "large.txt")
    expect(tab("#files-note")).to_have_text("1 file read.")
    tab("#text").fill(TEXT)
    tab.reload()
    assert tab.dialogs == ["beforeunload"]
    expect(tab("#text")).to_have_value(TEXT)
    expect(tab("#files > li")).to_contain_text(re.compile("large.txt.*Add the file again"))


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
    expect(tab("#question")).to_be_focused()
    write(tab("#text"), "The cat is Pickle.")
    (tmp_path / "dog.txt").write_text("The dog is Rex.")
    with tab.page.expect_file_chooser() as chooser:
        press("Add files")
    chooser.value.set_files(tmp_path / "dog.txt")
    expect(tab("#files-note")).to_have_text("1 file read.")
    write(tab("#question"), "Who?\n")
    assert tab.reply(1)["answer"] == GREETING

    tab.tab_to(tab("#chat-tab"))
    keys.press("ArrowRight")
    write(tab.field("Typed question"), "Which animal?")
    write(tab.field("Options, one a line"), "cat: it purrs\ndog")
    press("Add a question")
    keys.press("ArrowDown")
    keys.press("Tab")
    keys.type("Has it a name?\n")
    expect(tab("#answers .chance > :first-child")).to_have_text(["cat", "dog", "yes", "no"])

    write(tab.field("Name of the new context"), "Cat\n")
    press("Rename Cat")
    keys.type("Pets\n")
    expect(tab.button("Rename Pets")).to_be_focused()
    with tab.page.expect_download() as download:
        press("Download Pets")
    download.value.save_as(tmp_path / "animals.ctx")
    press("Delete Pets")
    expect(tab("#contexts > li")).to_have_count(0)
    with tab.page.expect_file_chooser() as chooser:
        press("Import")
    chooser.value.set_files(tmp_path / "animals.ctx")
    expect(tab.button("Use animals")).to_have_attribute("aria-pressed", "true")

    tab.reload()
    expect(tab.button("Use animals")).to_have_attribute("aria-pressed", "true")
    assert KEY not in tab.page.url + tab.page.evaluate("JSON.stringify(localStorage) + document.cookie")


def test_markup_stays_text_and_everything_fits_a_phone(visit, launch):
    name = MARKUP + "n" * 100
    server = launch.scripted("--served-model-name", name, script=["<think>", MARKUP, "</think>", name])
    tab = visit(server, viewport={"width": 320, "height": 640}, has_touch=True)

    def assert_is_text_and_fits(*places):
        for place in places:
            expect(tab(place)).to_contain_text(name)
        assert (tab("img").count(), tab("b b").count()) == (1, 0), "only the page's own icon"
        right_edges = "[...document.querySelectorAll('body *')].map(node => node.getBoundingClientRect().right)"
        assert max(tab.page.evaluate(right_edges)) <= 320
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 320

    tab.drop((name, f"See {MARKUP}".encode()))
    expect(tab("#files-note")).to_have_text("1 file read.")
    assert tab.ask(name)["answer"] == name
    expect(tab(".reasoning p")).to_have_text(MARKUP)
    assert_is_text_and_fits("#model", "#files", "#subject", ".question", ".change")

    tab.open_tab("Decide")
    tab.field("Typed question").fill(name)
    tab.field("Options, one a line").fill(f"{name}\n__proto__")
    tab.button("Decide").tap()
    expect(tab("#answers .chance > :first-child")).to_have_text([name, "__proto__"])
    tab.store(name)
    tab.button(f"Use {name}").tap()
    assert_is_text_and_fits("#contexts h3", "#chosen-name", "#answers h3")
