"""Measures how CPU time and peak memory grow from a usual size of each job to ten times that, on the tiny test models.

python3 scripts/scaling.py target/release/rekindle
"""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
# A page of the qwen3 fixture and the note that leads to it, in blocks of 4 KiB.
PAGE_AND_NOTE_BYTES = (17 + 1) * 4096
PATIENCE_SECONDS = 600

Call = Callable[..., Any]


class Process:
    """A running command, and the most memory that it was seen to hold."""

    def __init__(self, command: list[str], folder: Path, env: dict[str, str]) -> None:
        self.log, self.peak_bytes = folder / "log", 0
        with self.log.open("wb") as log:
            self.child = subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=log)

    def note_peak(self) -> bool:
        """Returns whether it still runs."""
        # The peak in a child's rusage starts at its parent's, so it is read from /proc while the child lives.
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{self.child.pid}/status").read_text())
        if peak:
            self.peak_bytes = 1024 * int(peak[1])
        return peak is not None

    def watch_until(self, is_done: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.note_peak() and not is_done():
            if time.monotonic() > deadline:
                self.child.kill()
            time.sleep(0.005)

    def port(self) -> int | None:
        found = re.search(r"listening .*:(\d+)\n", self.log.read_text())
        return int(found[1]) if found else None


class Run:
    """The processes of one size, in a folder of their own."""

    def __init__(self, program: str, folder: Path) -> None:
        self.program, self.folder = program, folder
        # Each job's size, CPU seconds and peak megabytes.
        self.costs: dict[str, tuple[int, float, float]] = {}

    def start(self, *arguments: str) -> Process:
        settings = {"MODEL": str(FIXTURES / "qwen3"), "DEVICE": "cpu", "THREADS": "1", "CACHE_DEVICE": "32MiB"}
        settings |= {"CACHE_DIR": "cache", "CONTEXT_DIR": "contexts"}
        env = {f"REKINDLE_{name}": value for name, value in settings.items()}
        return Process([self.program, *arguments], self.folder, env)

    def finish(self, job: str, size: int, process: Process) -> None:
        process.watch_until(lambda: False)
        _, status, usage = os.wait4(process.child.pid, 0)
        if status:
            sys.exit(f"{job} failed:\n{process.log.read_text()}")
        self.costs[job] = (size, usage.ru_utime + usage.ru_stime, process.peak_bytes / 1e6)

    @contextmanager
    def server(self, job: str, size: int, *arguments: str) -> Iterator[Call]:
        process = self.start("serve", "--host=127.0.0.1", "--port=0", *arguments)
        try:
            process.watch_until(process.port)
            port = process.port() or sys.exit(f"{job} failed:\n{process.log.read_text()}")
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)

            def call(method: str, path: str, /, **body: Any) -> Any:
                connection.request(method, path, json.dumps(body).encode() if body else None)
                answer = json.load(connection.getresponse())
                if "error" in answer:
                    sys.exit(f"{job} failed: {answer}")
                return answer

            yield call
            process.note_peak()
        finally:
            process.child.terminate()
        self.finish(job, size, process)


def rows(run: Run, size: int) -> None:
    (run.folder / "questions.json").write_text('{"refund": {"type": "noul", "instructions": "Money back?"}}')
    (run.folder / "rows.csv").write_text("id,text\n" + "".join(f"{n},Order {n} is late.\n" for n in range(size)))
    for kind, model in [("chat model", "qwen3"), ("encoder", "decision")]:
        process = run.start("decide", "questions.json", "rows.csv", "--column=text", f"--model={FIXTURES / model}")
        run.finish(f"Rows in `decide`, {kind}", size, process)


def contexts(run: Run, size: int) -> None:
    with run.server("Contexts: storing them", size) as call:
        ids = [call("POST", "/v1/contexts", text=f"Note {n}", method="text")["id"] for n in range(size)]
    with run.server("Contexts: start-up", size):
        pass
    with run.server("Contexts: start-up, listing and deleting them", size) as call:
        assert len(call("GET", "/v1/contexts")["data"]) == size
        for context in ids:
            call("DELETE", f"/v1/contexts/{context}")
    with run.server("Contexts: a restart right after, which erases them again", size):
        pass


def disk_entries(run: Run, size: int) -> None:
    # In the other folder, a server would spend its time on the contexts that were just deleted.
    options = (f"--cache-disk={size // 2 * PAGE_AND_NOTE_BYTES}", "--context-dir=no-contexts")
    with run.server("Disk entries: filling the tier twice over", size, *options) as call:
        for batch in range(size // 100):
            prompts = [[token, token] for token in range(100)]
            call("POST", "/v1/completions", prompt=prompts, max_tokens=1, cache_salt=str(batch))
    assert len(list(run.folder.glob("cache/kv/*/*.rkv"))) > 0.85 * size
    with run.server("Disk entries: start-up and one request", size, *options) as call:
        call("POST", "/v1/completions", prompt="Hello", max_tokens=1)


def measure(program: str, factor: int) -> dict[str, tuple[int, float, float]]:
    with tempfile.TemporaryDirectory() as folder:
        run = Run(program, Path(folder))
        rows(run, 500 * factor)
        contexts(run, 1000 * factor)
        disk_entries(run, 2000 * factor)
        return run.costs


def main() -> None:
    program = os.path.abspath(sys.argv[1])
    usual, tenfold = measure(program, 1), measure(program, 10)
    print("| Job | Size | CPU seconds | Peak MB |\n|---|---|---|---|")
    for job, (size, seconds, peak) in usual.items():
        more, longer, higher = tenfold[job]
        print(f"| {job} | {size:,} → {more:,} | {seconds:.2f} → {longer:.2f} | {peak:.0f} → {higher:.0f} |")


if __name__ == "__main__":
    main()
