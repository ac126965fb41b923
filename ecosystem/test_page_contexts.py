"""Named contexts on the page: their names, their files, and what happens when one goes away."""

import re

from harness.scripted import FIXTURES
from playwright.sync_api import expect

pytest_plugins = ["harness.browser"]

TEXT = "\n".join(f"Line {line} says that the café opens at {line}." for line in range(12))


def stored(server):
    return server.http.get("/v1/contexts").json()["data"]


def context_file(server, text):
    id = server.post("/v1/contexts", text=text)["id"]
    file = server.http.get(f"/v1/contexts/{id}/file").content
    server.http.delete(f"/v1/contexts/{id}").raise_for_status()
    return file


def test_a_context_is_stored_downloaded_imported_elsewhere_and_deleted(visit, launch):
    sender, receiver = launch.scripted(), launch.scripted()
    here, there = visit(sender), visit(receiver)
    here.drop(("notes.txt", TEXT.encode()))
    expect(here("#files > li")).to_have_count(1)
    here("#recipe").select_option(label="KV in 4 bits")
    here.store("notes")
    with here.page.expect_download() as download:
        here.button("Download notes").click()
    [context] = stored(sender)
    file = download.value.path().read_bytes()
    assert (download.value.suggested_filename, context["bits"]) == ("notes.ctx", 4)
    assert file == sender.http.get(f"/v1/contexts/{context['id']}/file").content

    there.drop(("renamed", file))
    expect(there("#chosen-name")).to_have_text("renamed")
    reply = there.ask("Why?")
    assert (reply["From"], reply["Tokens reused"].split()[0]) == ("context", str(context["tokens"]))

    there.button("Delete renamed").click()
    expect(there("#contexts > li")).to_have_count(0)
    expect(there("#text")).to_be_visible()
    assert stored(receiver) == []


def test_names_are_the_users_and_another_browser_sees_and_changes_them(visit, launch):
    server = launch.scripted()
    tab = visit(server)
    tab("#text").fill(f"{TEXT} In spring.")
    tab.button("Store the documents").click()
    expect(tab("#contexts-note")).to_have_text("Give the context a name.")
    tab.store("Spring")
    tab("#text").fill(f"{TEXT} In autumn.")
    tab.field("Name of the new context").fill("Spring")
    tab.button("Store the documents").click()
    expect(tab("#contexts-note")).to_contain_text("already a context “Spring”")
    tab.store("Autumn")
    tab.button("Use Autumn").click()

    other = visit(server)
    expect(other("#contexts > li")).to_have_count(2)
    assert sorted(other("#contexts h3").all_text_contents()) == ["Autumn", "Spring"]
    for key in ["Escape", "Enter"]:
        other.button("Rename Autumn").click()
        other.field("New name for Autumn").fill(f"Fall & {key}")
        other.page.keyboard.press(key)
    expect(other.button("Rename Fall & Enter")).to_be_focused()
    assert sorted(context["name"] for context in stored(server)) == ["Fall & Enter", "Spring"]

    # A headless browser's tabs all have the focus all the time.
    tab.page.evaluate("window.dispatchEvent(new Event('focus'))")
    expect(tab("#chosen-name")).to_have_text("Fall & Enter")


def test_contexts_of_other_clients_appear_a_page_at_a_time(visit, launch):
    server = launch.scripted()
    tab = visit(server)
    ids = [server.post("/v1/contexts", text=f"Note {number}", method="text")["id"] for number in range(23)]
    expect(tab("#storage")).to_contain_text("23 contexts")
    expect(tab("#contexts > li")).to_have_count(20)
    tab.button("Show more").click()
    expect(tab("#contexts > li")).to_have_count(23)
    assert sorted(tab("#contexts code").all_text_contents()) == sorted(ids)


def test_when_the_chosen_context_is_deleted_elsewhere_no_question_goes_to_another_document(visit, launch):
    server = launch.scripted()
    tab = visit(server)
    sent = tab.record("/v1/chat/completions")
    tab("#text").fill(TEXT)
    tab.store("Café")
    tab.button("Use Café").click()
    tab.ask("When?")
    server.http.delete(f"/v1/contexts/{sent[0]['context']}").raise_for_status()
    notice = "The context “Café” was deleted or has expired."
    expect(tab("#chosen-note")).to_contain_text(notice)

    tab.reload()
    tab.send("Why?")
    expect(tab("#ask-note")).to_contain_text(notice)
    expect(tab("#question")).to_have_value("Why?")
    assert len(sent) == 1

    tab.button("Back to the documents").click()
    tab.ask("Why?")
    expect(tab(".change").last).to_contain_text("questions are about the typed text")


def test_a_deletion_that_a_question_finds_first_gets_the_same_notice(visit, launch):
    server = launch.scripted()
    id = server.post("/v1/contexts", text=TEXT, name="Café")["id"]
    tab = visit(server)
    tab.button("Use Café").click()
    tab.hold("/status").wait_for(1)
    server.http.delete(f"/v1/contexts/{id}").raise_for_status()
    tab.send("Why?")
    for note in ["#ask-note", "#chosen-note"]:
        expect(tab(note)).to_contain_text("“Café” was deleted")


def test_documents_that_are_out_of_sight_are_neither_used_nor_stored(visit, launch):
    server = launch.scripted()
    id = server.post("/v1/contexts", text=TEXT, name="Café")["id"]
    tab = visit(server)
    sent = tab.record("/v1/chat/completions")
    tab("#text").fill("A secret.")
    tab.button("Use Café").click()
    expect(tab("#text")).to_be_hidden()
    expect(tab("#create")).to_be_hidden()
    tab.ask("When?")
    assert (sent[0]["context"], "files" in sent[0]) == (id, False)

    tab.drop(("notes.txt", b"A note."))
    expect(tab("#text")).to_be_visible()
    expect(tab("#subject")).to_have_text("About notes.txt and the typed text")
    posted = tab.record("/v1/contexts")
    tab.store("Both")
    assert [file["text"] for file in posted[0]["files"]] == ["A note.", "A secret."]


def test_imports_are_queued_and_each_failure_names_its_file(visit, launch):
    server = launch.scripted()
    first, second = context_file(server, TEXT), context_file(server, "Another text.")
    tab = visit(server)
    held = tab.hold("/v1/contexts/import")
    tab.drop(("notes.ctx", first))
    held.wait_for(1)
    tab.choose("Import", {"name": "notes.md", "mimeType": "text/markdown", "buffer": b"# Notes\n\nSome words."})
    tab.drop(("cut.ctx", first[:-9]), ("notes.ctx", second))
    expect(tab("#imports > p")).to_contain_text(["Importing notes.ctx", "waiting", "waiting", "waiting"])
    assert len(held.routes) == 1

    held.release()
    expect(tab("#imports > p")).to_have_text(
        [
            "Imported notes.ctx as “notes”.",
            re.compile("^notes.md was not imported. It is not a context file."),
            re.compile("^cut.ctx was not imported.*cut short"),
            "Imported notes.ctx as “notes (2)”.",
        ]
    )
    assert sorted(context["name"] for context in stored(server)) == ["notes", "notes (2)"]


def test_documents_too_long_to_read_whole_are_stored_to_be_searched(visit, launch):
    tab = visit(launch(FIXTURES / "qwen3", "--threads", "1"))
    tab("#text").fill("\n\n".join([TEXT] * 60))
    tab.open_tab("Decide")
    tab.field("Type").select_option(label="Yes or no")
    tab.field("Typed question").fill("Is it open?")
    tab.button("Decide").click()
    expect(tab("#decide-note")).to_contain_text("cannot read all of the typed text")

    tab("#recipe").select_option(label="KV in 4 bits")
    tab.field("Name of the new context").fill("Long")
    tab.button("Store the documents").click()
    expect(tab("#contexts-note")).to_contain_text("too long to be read whole")
    tab("#recipe").select_option(label="Text only")
    tab.store("Long")
    expect(tab("#contexts > li")).to_contain_text("searched")
    tab.button("Use Long").click()
    tab.button("Decide").click()
    expect(tab("#decide-note")).to_contain_text("“Long” is searched by section")


def test_a_name_that_only_the_browser_holds_moves_to_the_server(visit, launch):
    server = launch.scripted()
    id = server.post("/v1/contexts", text=TEXT)["id"]
    tab = visit(server)
    tab.page.evaluate("id => localStorage.setItem('rekindle.names', JSON.stringify({[id]: 'notes.md'}))", id)
    tab.reload()
    expect(tab("#contexts h3")).to_have_text("notes.md")
    assert stored(server)[0]["name"] == "notes.md"
