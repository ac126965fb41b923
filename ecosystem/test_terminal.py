"""`rekindle chat` in a terminal, whose screen an emulator draws."""

import json
import os
from contextlib import suppress

import pexpect
import pyte
import pytest
from backports import zstd
from conftest import REAL_MODEL
from harness.scripted import FIXTURES, GREETING, GREETING_PIECES, QWEN, write_model
from harness.server import environment, wait_for
from safetensors import safe_open

LEFT, UP, ENTER, CTRL_C, CTRL_D = "\x1b[D", "\x1b[A", "\r", "\x03", "\x04"
ROWS, COLUMNS = 200, 120


class Terminal:
    def __init__(self, folder, model, *flags):
        self.screen = pyte.Screen(COLUMNS, ROWS)
        self.stream = pyte.ByteStream(self.screen)
        env = environment(folder, {"TERM": "xterm", "LANG": "C.UTF-8"})
        arguments = ["chat", "--model", str(model), *flags]
        self.child = pexpect.spawn(
            os.environ["REKINDLE_BIN"], arguments, cwd=folder, env=env, dimensions=(ROWS, COLUMNS)
        )
        self.wait_for_prompt("/help lists")

    def text(self):
        with suppress(pexpect.TIMEOUT):
            self.stream.feed(self.child.read_nonblocking(1 << 16, timeout=0))
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def wait_for_prompt(self, after):
        return wait_for(lambda: text if after in (text := self.text()) and text.endswith("\n>") else None, after)

    def enter(self, keys, until):
        """Returns what the screen has gained by the next prompt."""
        self.screen.reset()
        self.child.send(keys)
        return self.wait_for_prompt(until)

    def end(self, keys):
        self.child.send(keys)
        self.child.expect(pexpect.EOF, timeout=180)
        self.child.close()
        return self.child.exitstatus


@pytest.fixture
def terminal(tmp_path):
    opened = []
    yield lambda *arguments: opened.append(Terminal(tmp_path, *arguments)) or opened[-1]
    for each in opened:
        each.child.close(force=True)


def questions_in(context_file):
    with safe_open(context_file, "np") as file:
        tensors = {name: file.get_tensor(name) for name in {"text", "text.zst"} & set(file.keys())}
    text = zstd.decompress(tensors["text.zst"].tobytes()) if "text.zst" in tensors else tensors["text"].tobytes()
    return [turn["content"] for turn in json.loads(text)["messages"] if turn["role"] == "user"]


def test_arrows_edit_and_recall_and_a_paste_is_one_turn(terminal, tmp_path):
    model = write_model(tmp_path, QWEN, GREETING_PIECES)
    chat = terminal(model)
    assert GREETING in chat.enter(f"Whre?{LEFT * 3}e{ENTER}", "first token")
    chat.enter(f"{UP} Here?{ENTER}", "first token")
    assert chat.enter(f"\x1b[200~one\rtwo\rthree\x1b[201~{ENTER}", "first token").count(GREETING) == 1
    chat.enter(f"Forget this.{ENTER}", "first token")
    chat.enter(f"/undo{ENTER}", "forgotten")
    assert "/save FILE" in chat.enter(f"/help{ENTER}", "Ctrl-C")
    assert "/help" in chat.enter(f"/sve{ENTER}", "there is no command /sve")
    chat.enter(f"/save talk.ctx{ENTER}", "Saved")
    assert chat.end(CTRL_D) == 0
    assert questions_in(tmp_path / "talk.ctx") == ["Where?", "Where? Here?", "one\ntwo\nthree"]
    assert f"Resuming after: {GREETING}" in terminal(model, "--document", "talk.ctx").text()


def test_ctrl_c_stops_only_the_reply(terminal, tmp_path):
    chat = terminal(REAL_MODEL, "--save", "talk.ctx")
    chat.enter(f"Hello.{ENTER}", "first token")
    chat.screen.reset()
    chat.child.send(f"Write a very long story about a dragon, in fifty chapters.{ENTER}")
    wait_for(lambda: len(chat.text()) > 100, "the story to start")
    chat.enter(CTRL_C, "[stopped]")
    chat.enter(f"Never sent{CTRL_C}", "Ctrl-D ends")
    assert chat.end(f"/exit{ENTER}") == 0
    assert [question[:5] for question in questions_in(tmp_path / "talk.ctx")] == ["Hello", "Write"]


def test_a_follow_up_about_a_folder_is_answered_with_its_source(terminal, tmp_path):
    (folder := tmp_path / "papers").mkdir()
    (folder / "handbook.pdf").write_bytes((FIXTURES / "documents/handbook.pdf").read_bytes())
    (folder / "log.txt").write_text("".join(f"Parcel {number} went to the depot.\n" for number in range(2000)))
    chat = terminal("HuggingFaceTB/SmolLM2-360M-Instruct", "--document", "papers")
    assert "2 files, searched for each question." in chat.text()
    for question in ["How many days of leave do I get?", "What number did you just say?"]:
        shown = chat.enter(question + ENTER, "first token")
        assert "27" in shown and "Source: papers/handbook.pdf, page 1 (Leave)" in shown, shown
