"""The server's page in headless Chromium. Test modules load this as a plugin, for its fixture `visit`."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from playwright.sync_api import Browser, Dialog, Locator, Route, expect, sync_playwright

from harness.server import Server, wait_for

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


class Visit:
    """One tab.

    `problems` gathers its script errors, its breaches of the page's policy and its requests elsewhere. `dialogs` gathers
    what it asks the user, who answers as `agrees` says.
    """

    def __init__(self, browser: Browser, server: Server, **options: Any) -> None:
        self.problems: list[str] = []
        self.dialogs: list[str] = []
        self.agrees = True
        self.page = browser.new_page(**options)
        self.page.set_default_timeout(WAIT_MS)
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.on("console", lambda message: self._note(message.text, "Failed to load resource" not in message.text))
        self.page.on("request", lambda request: self._note(request.url, not request.url.startswith(f"{server.url}/")))
        self.page.on("dialog", self._answer)
        self.page.goto(server.url)
        self._wait_until_connected()

    def _note(self, text: str, is_problem: bool) -> None:
        if is_problem:
            self.problems.append(text)

    def _answer(self, dialog: Dialog) -> None:
        self.dialogs.append(dialog.message or dialog.type)
        if self.agrees:
            dialog.accept()
        else:
            dialog.dismiss()

    def _wait_until_connected(self) -> None:
        expect(self.page.locator("#activity")).not_to_have_text("Connecting")

    def __call__(self, selector: str) -> Locator:
        return self.page.locator(selector)

    def button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, label: str) -> Locator:
        return self.page.get_by_label(label, exact=True)

    def open_tab(self, name: str) -> None:
        self.page.get_by_role("tab", name=name).click()

    def reload(self) -> None:
        self.page.reload()
        self._wait_until_connected()

    def drop(self, *files: tuple[str, bytes]) -> None:
        self.page.evaluate(DROP, [(name, list(content)) for name, content in files])

    def drop_paths(self, *paths: Path) -> None:
        """A drop from the desktop, which alone can bring a folder."""
        browser = self.page.context.new_cdp_session(self.page)
        data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
        for step in ["dragEnter", "dragOver", "drop"]:
            browser.send("Input.dispatchDragEvent", {"type": step, "x": 100, "y": 30, "data": data})

    def choose(self, button: str, files: Any) -> None:
        with self.page.expect_file_chooser() as chooser:
            self.button(button).click()
        chooser.value.set_files(files)

    def tab_to(self, control: Locator) -> None:
        """Moves the focus there with the Tab key alone."""
        for _ in range(80):
            if control.evaluate("control => control === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        raise AssertionError(f"the Tab key never reaches {control}")

    def record(self, path: str) -> list[Any]:
        """A list that gathers the JSON bodies which are posted to `path` from now on."""
        bodies = []

        def note(request: Any) -> None:
            if request.method == "POST" and request.url.endswith(path):
                bodies.append(request.post_data_json)

        self.page.on("request", note)
        return bodies

    def hold(self, path: str) -> "Held":
        return Held(self, path)

    def send(self, question: str) -> None:
        self("#question").fill(question)
        self("#question").press("Enter")

    def ask(self, question: str) -> dict[str, str]:
        earlier = self("#turns > li").count()
        self.send(question)
        return self.reply(earlier + 1)

    def reply(self, number: int) -> dict[str, str]:
        """Waits for the end of so many replies, and gives the last one's answer, note and figures."""
        expect(self("#turns > li:not([aria-busy])")).to_have_count(number)
        reply = self("#turns > li").last
        facts = dict(zip(*(reply.locator(tag).all_text_contents() for tag in ["dt", "dd"]), strict=True))
        return facts | {part: reply.locator(f".{part}").text_content() or "" for part in ["answer", "note"]}

    def store(self, name: str) -> None:
        self.field("Name of the new context").fill(name)
        self.button("Store the documents").click()
        expect(self("#contexts-note")).to_contain_text(f"as “{name}”")


class Held:
    """Holds a tab's requests to one route back, as a slow server would."""

    def __init__(self, tab: Visit, path: str) -> None:
        self.routes: list[Route] = []
        self._page = tab.page
        self._is_holding = True
        tab.page.route(f"**{path}*", lambda route: self.routes.append(route) if self._is_holding else route.fallback())

    def wait_for(self, count: int) -> None:
        # Playwright hands over requests only while it is called.
        wait_for(lambda: self._page.wait_for_timeout(10) or len(self.routes) >= count, "requests", WAIT_MS / 1000)

    def release(self) -> None:
        self._is_holding = False
        for route in self.routes:
            route.fallback()


# Playwright runs an event loop, which must have ended before another module's tests start their own.
@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if not program:
        raise RuntimeError("put chromium on the PATH, or name it in CHROMIUM")
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as browser:
        yield browser


@pytest.fixture
def visit(browser: Browser) -> Iterator[Callable[..., Visit]]:
    """Opens tabs that share no storage. The test fails if any of them has `problems`."""
    tabs: list[Visit] = []

    def open_page(server: Server, **options: Any) -> Visit:
        tabs.append(Visit(browser, server, **options))
        return tabs[-1]

    yield open_page
    for tab in tabs:
        tab.page.close()
    assert [problem for tab in tabs for problem in tab.problems] == []
