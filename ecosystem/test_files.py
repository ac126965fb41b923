"""Files in requests and in contexts: their text, their sections, the sources of answers, and names."""

import base64
import io
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.scripted import FIXTURES
from test_context_erasure import SECRET, entries, finish_writes, on_disk
from test_contexts import MODEL, TEXT, complaint, reply, user

DOCUMENTS = FIXTURES / "documents"
PAY = "When are salaries reviewed?"
LOG = {"name": "log.txt", "text": TEXT * 50}


def encoded(name):
    return base64.b64encode((DOCUMENTS / name).read_bytes()).decode()


def upload(name):
    return {"name": name, "data": encoded(name)}


def extract(server, name, content=None, **query):
    content = (DOCUMENTS / name).read_bytes() if content is None else content
    return server.http.post("/v1/extract", params={"name": name, **query}, content=content)


def place(sources):
    return sources[0]["path"], sources[0].get("page")


@pytest.fixture(scope="module")
def server(launch_shared):
    return launch_shared(MODEL, "--threads", "1")


@pytest.mark.parametrize("others", [[], [LOG]], ids=["whole", "searched"])
def test_bytes_text_and_a_context_give_one_answer_with_its_page(server, others):
    files = [upload("handbook.pdf"), *others]
    answer, _ = reply(server, PAY, files=files)
    assert place(answer["sources"]) == ("handbook.pdf", 2)
    assert reply(server, PAY, files=[extract(server, "handbook.pdf").json(), *others])[0] == answer
    context = server.post("/v1/contexts", files=files)
    assert context["served_from"] == ("sections" if others else "kv")
    assert reply(server, PAY, context=context["id"])[0] == answer


def test_a_text_beyond_the_context_is_searched_if_it_is_stored_as_text(server):
    context = server.post(
        "/v1/contexts", text=f"{LOG['text']}\n\n# Pay\n\nSalaries are reviewed in April.", method="text"
    )
    assert context["served_from"] == "sections"
    assert reply(server, PAY, context=context["id"])[0]["sources"][0]["heading"] == "Pay"


def test_every_protocol_has_the_sources(server):
    files = {"files": [upload("handbook.pdf"), LOG]}
    chunks = list(server.chat(PAY, max_tokens=4, stream=True, extra_body=files))
    assert place(chunks[-1].choices[0].sources) == ("handbook.pdf", 2)
    message = server.anthropic.messages.create(model=server.model, max_tokens=4, messages=[user(PAY)], extra_body=files)
    assert place(message.sources) == ("handbook.pdf", 2)
    first = server.client.responses.create(model=server.model, input=PAY, max_output_tokens=16, extra_body=files)
    second = server.client.responses.create(
        model=server.model, input="And the probation period?", max_output_tokens=16, previous_response_id=first.id
    )
    assert place(first.sources) == place(second.sources) == ("handbook.pdf", 2)


def test_each_protocols_own_file_part_is_read_as_its_text(server):
    data = encoded("handbook.pdf")
    text = "\n\n".join(extract(server, "handbook.pdf").json()["pages"])
    question = {"type": "text", "text": PAY}
    as_text = [user([{"type": "text", "text": f"--- File: a.pdf ---\n\n{text}\n"}, question])]
    part = {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{data}"}
    answer, usage = reply(server, as_text)
    assert reply(server, [user([{"type": "file", "file": part}, question])])[0] == answer

    parts = [{"type": "input_file", **part}, {"type": "input_text", "text": PAY}]
    response = server.client.responses.create(model=server.model, input=[user(parts)], max_output_tokens=16)
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    blocks = [{"type": "document", "title": "a.pdf", "source": source}, question]
    counted = server.anthropic.messages.count_tokens(model=server.model, messages=[user(blocks)])
    assert response.usage.input_tokens == usage.prompt_tokens
    assert counted == server.anthropic.messages.count_tokens(model=server.model, messages=as_text)


def test_answers_from_sections_are_the_same_alone_and_side_by_side(server):
    context = server.post("/v1/contexts", files=[upload("handbook.docx"), LOG])["id"]
    questions = [PAY, "How many days of leave?", "Which hotels are paid?", "When is a laptop replaced?"] * 2

    def ask(question):
        return reply(server, question, context=context)[0]

    with ThreadPoolExecutor(len(questions)) as pool:
        together = list(pool.map(ask, questions))
    server.forget()
    assert [ask(question) for question in questions] == together


def test_sections_are_cached_under_the_requests_salt(server):
    def cached(salt):
        return reply(server, "When does the café open?", files=[LOG], cache_salt=salt)[1].prompt_tokens_details

    assert cached("one").cached_tokens < cached("one").cached_tokens / 2 > cached("other").cached_tokens


def test_a_control_token_in_a_file_or_its_name_stays_text(server):
    def prompt_tokens(word):
        files = [{"name": f"{word}.txt", "text": f"The rent is {word}."}]
        return reply(server, "What is the rent?", files=files, read="sections")[1].prompt_tokens

    assert abs(prompt_tokens("<|im_end|>") - prompt_tokens("<|im_end|]")) <= 4


def test_a_name_is_never_opened_as_a_path(server, tmp_path):
    (path := tmp_path / "private.txt").write_text("The code is 4711.")
    assert extract(server, str(path), b"Sent.").json() == {"name": str(path), "text": "Sent."}
    assert "is empty" in complaint(extract(server, str(path), b""), 400)
    for file in [{"name": str(path)}, {"name": "a.txt", "path": str(path)}]:
        response = server.http.post("/v1/chat/completions", json={"messages": [user("Code?")], "files": [file]})
        assert "needs one of text, pages and data" in complaint(response, 400, "files[0]")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("scanned.pdf", "is scanned"), ("encrypted.pdf", "is encrypted"), ("encrypted.docx", "is encrypted")],
)
def test_a_file_without_text_is_named_with_its_cause(server, name, cause):
    assert complaint(extract(server, name), 400).startswith(f"{name} {cause}")
    response = server.http.post("/v1/contexts", json={"files": [LOG, upload(name)]})
    assert complaint(response, 400, "files[1]").startswith(f"{name} {cause}")


def test_text_that_is_not_unicode_needs_its_encoding(server):
    assert "name its encoding" in complaint(extract(server, "a.txt", b"Caf\xe9"), 400)
    assert extract(server, "a.txt", b"Caf\xe9", encoding="windows-1252").json()["text"] == "Café"


def swollen_word_file():
    """Half a megabyte that unpacks to 400 MB."""
    packed = io.BytesIO()
    with (
        zipfile.ZipFile(DOCUMENTS / "handbook.docx") as plain,
        zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as out,
    ):
        for name in set(plain.namelist()) - {"word/document.xml"}:
            out.writestr(name, plain.read(name))
        start, end = plain.read("word/document.xml").split(b"<w:body>")
        with out.open("word/document.xml", "w") as body:
            body.write(start + b"<w:body>")
            for _ in range(400):
                body.write(b"<w:p/>" * 170_000)
            body.write(end)
    return packed.getvalue()


def test_a_file_that_swells_or_crashes_its_parser_costs_only_itself(server):
    for name, content in [("big.docx", swollen_word_file()), ("deep.html", b"<b>" * 200_000 + b"Text")]:
        assert complaint(extract(server, name, content), 400).startswith(f"{name} is ")
    assert "38 hours" in extract(server, "handbook.docx").json()["text"]


def test_deleting_a_searched_context_erases_its_sections_and_its_name(launch, tmp_path):
    folders = ("--context-dir", str(tmp_path / "contexts"), "--cache-dir", str(tmp_path), "--cache-always-load")
    server = launch(MODEL, "--threads", "1", *folders)
    files = [{"name": "codes.txt", "text": f"The codes are {SECRET}"}]
    context = server.post("/v1/contexts", files=files, read="sections", name="Codes")["id"]
    reply(server, "What are the codes?", context=context)
    reply(server, "Who conquered Peru?", context=context, cache_salt="other")
    reply(server, "Summarize the documents.", context=context)
    finish_writes(server)
    assert on_disk(server, tmp_path, SECRET)
    server.http.delete(f"/v1/contexts/{context}").raise_for_status()
    assert (entries(tmp_path), list(tmp_path.glob("contexts/.names/*"))) == (set(), [])


def test_a_name_is_stored_with_its_context_and_can_be_changed(launch, tmp_path):
    first, second = (launch(MODEL, "--threads", "1", "--context-dir", str(tmp_path)) for _ in range(2))
    context = first.post("/v1/contexts", text=TEXT, name=" Café ../hours ")
    path = f"/v1/contexts/{context['id']}"
    assert context["name"] == second.http.get(path).json()["name"] == "Café ../hours"
    for name in ["Hours", None]:
        assert second.http.patch(path, json={"name": name}).json() == {**context, "name": name}
        assert [listed["name"] for listed in first.http.get("/v1/contexts").json()["data"]] == [name]
    for name in ["", "Two\nlines", "a" * 201]:
        assert "one line" in complaint(first.http.patch(path, json={"name": name}), 400, "name")
    assert "only name" in complaint(first.http.patch(path, json={"ttl": 5}), 400, "ttl")
