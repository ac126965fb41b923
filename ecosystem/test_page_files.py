"""Files on the page: several at once, folders, those that cannot be read, and the sources of an answer."""

import codecs
import re

from harness.scripted import FIXTURES, REPOSITORY
from playwright.sync_api import expect

pytest_plugins = ["harness.browser"]

CHAT = "/v1/chat/completions"
DOCUMENTS = FIXTURES / "documents"
HANDBOOK = REPOSITORY / "examples" / "handbook.md"
TEXT = "The café opens at nine.\nIt closes at five."


def row(tab, name):
    return tab("#files > li").filter(has=tab.page.get_by_text(name, exact=True))


def names(body):
    return [file["name"] for file in body["files"]]


def test_an_answer_from_several_files_has_sources_that_open(visit, smol):
    tab = visit(smol)
    markup = "<img src=https://example.com/a.png> **Pickle**"
    tab.choose("Add files", DOCUMENTS / "handbook.pdf")
    tab.drop(("cat.md", f"The office cat is called {markup} and sleeps on the printer.".encode()))
    expect(tab("#files-note")).to_have_text("2 files read.")
    expect(row(tab, "handbook.pdf")).to_contain_text("3 pages")

    assert "27" in tab.ask("How many days of paid leave do I get?")["answer"]
    leave = tab(".sources details").filter(has_text="27 days").first
    expect(leave.locator("summary")).to_contain_text(re.compile(r"^handbook.pdf, page \d"))
    expect(leave.locator("p")).to_be_hidden()
    leave.locator("summary").click()
    expect(leave.locator("p")).to_be_visible()

    tab.button("New conversation").click()
    tab.ask("Where does the office cat sleep?")
    tab.reload()
    cat = tab(".sources details").filter(has_text="cat.md, line 1")
    cat.locator("summary").click()
    expect(cat.locator("p")).to_contain_text(markup)


def test_a_file_that_cannot_be_read_is_named_and_the_others_are_used(visit, launch):
    tab = visit(launch.scripted("--max-body", "1MiB"))
    sent = tab.record(CHAT)
    tab.choose("Add files", [DOCUMENTS / "scanned.pdf", DOCUMENTS / "encrypted.pdf"])
    tab.send("Why?")
    expect(tab("#ask-note")).to_contain_text("None of the files could be read")

    tab.choose("Add files", {"name": "large.txt", "mimeType": "text/plain", "buffer": b"word " * 1_000_000})
    tab.choose("Add files", [DOCUMENTS / "handbook.docx", HANDBOOK])
    tab.drop(("blank.txt", b" \r\n"), ("program", b"\x7fELF\0\0\0\1" * 8))
    expect(tab("#files-note")).to_contain_text("5 of 7 files cannot be used: scanned.pdf, encrypted.pdf, large.txt")
    for name, cause in {
        "scanned.pdf": "scan",
        "encrypted.pdf": "encrypted|password",
        "large.txt": "larger than",
        "blank.txt": "empty",
        "program": "binary",
    }.items():
        expect(row(tab, name).locator("p")).to_contain_text(re.compile(cause))
    tab.ask("How many days of leave?")
    assert names(sent[0]) == ["handbook.docx", "handbook.md"]
    assert "27 days" in sent[0]["files"][0]["text"]

    tab.button("Remove handbook.docx").click()
    expect(tab.button("Remove handbook.md")).to_be_focused()
    tab.ask("And sick leave?")
    assert names(sent[1]) == ["handbook.md"]
    tab.button("Remove all files").click()
    expect(tab("#subject")).to_have_text("No document")


def test_a_drop_leaves_the_typed_text_and_decisions_read_all_the_texts(visit, greeter):
    tab = visit(greeter)
    sent = tab.record("/v1/systemone")
    tab("#text").fill("Typed.")
    tab.drop(("one.txt", b"Old."), ("two.txt", b"Two."))
    expect(tab("#files-note")).to_have_text("2 files read.")
    tab.drop(("one.txt", b"New."))
    expect(row(tab, "one.txt")).to_contain_text("replaces the earlier file")
    expect(tab("#text")).to_have_value("Typed.")
    tab.open_tab("Decide")
    tab.field("Type").select_option(label="Yes or no")
    tab.field("Typed question").fill("Is it new?")
    tab.button("Decide").click()
    expect(tab("#answers .chance")).to_have_count(2)
    assert sent[0]["state"] == "Two.\n\nNew.\n\nTyped."


def test_a_decision_encoders_page_reads_text_files_too(visit, launch):
    tab = visit(launch(FIXTURES / "decision", "--threads", "1"))
    sent = tab.record("/v1/systemone")
    ticket = codecs.BOM_UTF16_BE + TEXT.replace("\n", "\r\n").encode("utf-16-be")
    tab.drop(("ticket.txt", ticket), ("latin.txt", TEXT.encode("cp1252")), ("program", b"\x7fELF\0\0\0\1" * 8))
    expect(tab("#files-note")).to_have_text("2 of 3 files cannot be used: latin.txt, program.")
    tab.button("Read again: latin.txt").click()
    tab.field("Type").select_option(label="Yes or no")
    tab.field("Typed question").fill("Is it open?")
    tab.button("Decide").click()
    expect(tab("#answers .chance")).to_have_count(2)
    assert sent[0]["state"] == f"{TEXT}\n\n{TEXT}"


def test_a_folder_is_dropped_or_chosen_without_its_hidden_and_ignored_files(visit, greeter, tmp_path):
    ignored = ["build/a.txt", "deep/key.pem", "deep/only.txt", "log1.txt"]
    for name in ["a.txt", "deep/b & c.md", ".env", ".git/config", *ignored]:
        path = tmp_path / "notes" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(TEXT)
    (tmp_path / "notes/.gitignore").write_text("# Keys\r\n*.pem\r\nbuild/\r\n/log[0-9].*\r\n*.md\r\na.txt/\r\n[z-a]")
    (tmp_path / "notes/deep/.ignore").write_text("!b*.md\n**/only.txt\n/a.txt")
    skipped = [".env", ".git", ".gitignore", "build", "deep/.ignore", *ignored[1:]]
    tab = visit(greeter)
    for add in [tab.drop_paths, lambda folder: tab.choose("Add a folder", folder)]:
        add(tmp_path / "notes")
        expect(tab("#files-note")).to_have_text("2 files read.")
        assert sorted(tab("#files b").all_text_contents()) == ["notes/a.txt", "notes/deep/b & c.md"]
        expect(tab("#skipped p")).to_have_text(", ".join(f"notes/{name}" for name in skipped))
        tab.button("Remove all files").click()

    (tmp_path / "empty").mkdir()
    tab.drop_paths(tmp_path / "empty")
    expect(tab("#files-note")).to_contain_text("That folder has no files")
    tab.drop_paths(tmp_path / "notes" / "deep" / "b & c.md", tmp_path / "notes" / ".env")
    expect(tab("#files b")).to_have_text(["b & c.md", ".env"])
    tab.drop(*[(f"{number}.txt", b"1") for number in range(1000)])
    expect(tab("#files-note")).to_contain_text("more than 1,000 files")
    expect(tab("#files > li")).to_have_count(2)


def test_two_files_are_read_at_a_time_and_a_question_waits_for_all(visit, greeter):
    tab = visit(greeter)
    sent, held = tab.record(CHAT), tab.hold("/v1/extract")
    tab.drop(*[(f"{letter}.txt", TEXT.encode()) for letter in "abcd"])
    expect(tab("#files > li p")).to_have_text(["Reading…", "Reading…", "Waiting…", "Waiting…"])
    tab.button("Remove c.txt").click()
    tab.send("When does the café open?")
    expect(tab("#turns .note")).to_have_text("Waiting for the files…")
    held.wait_for(2)
    assert (len(held.routes), sent) == (2, [])
    held.release()
    tab.reply(1)
    assert names(sent[0]) == ["a.txt", "b.txt", "d.txt"]


def test_text_as_people_save_it_is_read_and_an_old_encoding_can_be_named(visit, greeter):
    tab, windows = visit(greeter), TEXT.replace("\n", "\r\n")
    sent = tab.record(CHAT)
    tab.drop(
        ("marked.txt", codecs.BOM_UTF8 + windows.encode()),
        ("little.txt", codecs.BOM_UTF16_LE + windows.encode("utf-16-le")),
        ("latin.txt", windows.encode("cp1252")),
    )
    expect(row(tab, "latin.txt")).to_contain_text("not UTF-8")
    tab.field("Encoding of latin.txt").select_option(label="Western European")
    tab.button("Read again: latin.txt").click()
    expect(tab("#files-note")).to_have_text("3 files read.")
    tab.ask("When does the café open?")
    assert [file["text"] for file in sent[0]["files"]] == [TEXT] * 3


def test_a_warning_about_a_file_is_shown_with_it(visit, greeter):
    tab = visit(greeter)
    tab.choose("Add files", DOCUMENTS / "partly-scanned.pdf")
    expect(tab("#files-note")).to_have_text("1 file read.")
    expect(tab("#files p")).to_contain_text(re.compile(r"^\d pages · .*scanned"))
