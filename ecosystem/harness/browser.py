"""The server's page in headless Chromium."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from playwright.sync_api import Browser, Locator, expect, sync_playwright

from harness.server import Server

WAIT_MS = 30_000
# Left to itself, Chromium calls its maker's servers.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


@contextmanager
def chromium() -> Iterator[Browser]:
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if not program:
        raise RuntimeError("put chromium on the PATH, or name it in CHROMIUM")
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as browser:
        yield browser


class Visit:
    """One tab. `problems` gathers its script errors, its breaches of the page's policy and its requests elsewhere."""

    def __init__(self, browser: Browser, server: Server, **options: Any) -> None:
        self.problems: list[str] = []
        self.page = browser.new_page(**options)
        self.page.set_default_timeout(WAIT_MS)
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.on("console", lambda message: self._note(message.text, "Failed to load resource" not in message.text))
        self.page.on("request", lambda request: self._note(request.url, not request.url.startswith(f"{server.url}/")))
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.goto(server.url)
        expect(self.page.locator("#activity")).not_to_have_text("Connecting")

    def _note(self, text: str, is_problem: bool) -> None:
        if is_problem:
            self.problems.append(text)

    def __call__(self, selector: str) -> Locator:
        return self.page.locator(selector)

    def button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True)

    def drop(self, *files: tuple[str, bytes]) -> None:
        self.page.evaluate(DROP, [(name, list(content)) for name, content in files])

    def tab_to(self, control: Locator) -> None:
        """Moves the focus there with the Tab key alone."""
        for _ in range(80):
            if control.evaluate("control => control === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        raise AssertionError(f"the Tab key never reaches {control}")

    def ask(self, question: str) -> dict[str, str]:
        earlier = self("#replies > li").count()
        self("#question").fill(question)
        self("#question").press("Enter")
        return self.reply(earlier + 1)

    def reply(self, number: int) -> dict[str, str]:
        """Waits for the end of so many replies, and gives the last one's answer, note and figures."""
        expect(self("#replies > li:not([aria-busy])")).to_have_count(number)
        reply = self("#replies > li").first
        facts = dict(zip(*(reply.locator(tag).all_text_contents() for tag in ["dt", "dd"]), strict=True))
        return facts | {part: reply.locator(f".{part}").text_content() or "" for part in ["answer", "note"]}
