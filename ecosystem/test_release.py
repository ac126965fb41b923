"""The release archive, unpacked away from the checkout."""

import hashlib
import os
from pathlib import Path

from harness.checks import output_of
from harness.scripted import GREETING, REPOSITORY
from harness.server import environment


def test_the_archive_asks_and_serves_on_its_own(greeter, launch, tmp_path, monkeypatch):
    env = environment(tmp_path, {"REKINDLE_BIN": os.environ["REKINDLE_BIN"]})
    monkeypatch.chdir(tmp_path)
    archive = Path(output_of(REPOSITORY / "scripts/release", "dist", env=env).strip())
    assert (
        Path(f"{archive}.sha256").read_text() == f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}\n"
    )
    output_of("tar", "xf", archive, env=env)
    folder = tmp_path / archive.name.removesuffix(".tar.gz")
    assert all(
        (folder / name).stat().st_size for name in ["CHANGELOG.md", "LICENSE", "docs/http.md", "completions/_rekindle"]
    )

    monkeypatch.setenv("REKINDLE_BIN", str(folder / "rekindle"))
    asking = ("ask", folder / "examples/handbook.md", "Why?", "--model", greeter.model)
    assert output_of(folder / "rekindle", *asking, env=env) == f"{GREETING}\n"
    server = launch.scripted()
    assert server.chat("Hi").choices[0].message.content == GREETING
    assert "<title>Rekindle</title>" in server.http.get("/").text
