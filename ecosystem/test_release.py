"""The release archive, unpacked away from the checkout."""

import hashlib
import os
import subprocess
from pathlib import Path

from harness.scripted import REPOSITORY
from harness.server import WAIT_SECONDS, environment


def test_the_archive_asks_and_serves_on_its_own(greeter, launch, tmp_path, monkeypatch):
    def run(*command):
        env = environment(tmp_path, {"REKINDLE_BIN": os.environ["REKINDLE_BIN"]})
        return subprocess.run(
            command, env=env, stdout=subprocess.PIPE, text=True, timeout=WAIT_SECONDS, check=True
        ).stdout

    monkeypatch.chdir(tmp_path)
    archive = Path(run(REPOSITORY / "scripts/release", "dist").strip())
    assert (
        Path(f"{archive}.sha256").read_text() == f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}\n"
    )
    run("tar", "xf", archive)
    folder = tmp_path / archive.name.removesuffix(".tar.gz")
    assert all((folder / name).stat().st_size for name in ["LICENSE", "docs/http.md", "completions/_rekindle"])

    monkeypatch.setenv("REKINDLE_BIN", str(folder / "rekindle"))
    answer = run(folder / "rekindle", "ask", folder / "examples/handbook.md", "Why?", "--model", greeter.model)
    assert answer == "Hello there, wide world!!\n"
    server = launch.scripted()
    assert server.chat("Hi").choices[0].message.content == answer.strip()
    assert "<title>Rekindle</title>" in server.http.get("/").text
