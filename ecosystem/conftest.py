"""Servers for the tests. Each is killed when its fixture ends."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness.scripted import GREETING_PIECES, QWEN, WITHOUT_TOOLS, Style, write_model
from harness.server import Server

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Otherwise the agents' SDKs send traces and version checks to their vendors.
os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", PYDANTIC_AI_NO_VERSION_CHECK="1")


class Launcher(ExitStack):
    def __init__(self, folders: pytest.TempPathFactory) -> None:
        super().__init__()
        self._folders = folders

    def __call__(self, model: str | Path, *flags: str, env: Mapping[str, str] | None = None) -> Server:
        server = Server(model, *flags, folder=self._folders.mktemp("server"), env=env)
        self.callback(server.kill)
        return server

    def scripted(
        self,
        *flags: str,
        script: Sequence[str] = GREETING_PIECES,
        style: Style = QWEN,
        env: Mapping[str, str] | None = None,
    ) -> Server:
        """A server whose model answers everything with `script`."""
        return self(write_model(self._folders.mktemp("model"), style, script), "--threads", "1", *flags, env=env)


@pytest.fixture
def launch(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Launcher]:
    """Starts servers for one test."""
    with Launcher(tmp_path_factory) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def launch_shared(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Launcher]:
    with Launcher(tmp_path_factory) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def smol(launch_shared: Launcher) -> Server:
    """A real model, for what depends on real weights or a real tokenizer."""
    return launch_shared(REAL_MODEL)


@pytest.fixture(scope="session")
def greeter(launch_shared: Launcher) -> Server:
    """A model that answers everything with `GREETING`."""
    return launch_shared.scripted()


@pytest.fixture(scope="session")
def babbler(launch_shared: Launcher) -> Server:
    """A model that wants to stop at once, and when it may not, finds every byte equally likely."""
    return launch_shared.scripted(style=WITHOUT_TOOLS, script=[])
