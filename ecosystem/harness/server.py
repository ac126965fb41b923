"""A `rekindle serve` process on a free loopback port."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import openai
from anthropic import Anthropic, DefaultHttpxClient
from prometheus_client.parser import text_string_to_metric_families

T = TypeVar("T")

# These only keep a broken server from hanging the suite. A first start may download its model.
START_SECONDS = 900
WAIT_SECONDS = 180


def wait_for(probe: Callable[[], T | None], what: str, seconds: float = WAIT_SECONDS) -> T:
    """Returns the first result of `probe` that is true."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.01)
    return result


def environment(folder: Path, extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """The caller's environment without its Rekindle settings, and with all of the server's state in `folder`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("REKINDLE_", "RUST_LOG"))}
    own = {"REKINDLE_CACHE_DIR": str(folder / "cache"), "REKINDLE_CACHE_DEVICE": "256MiB", "REKINDLE_PORT": "0"}
    own["REKINDLE_CONTEXT_DIR"] = str(folder / "contexts")
    return inherited | own | dict(extra or {})


class Metrics:
    """One scrape of `/metrics`."""

    def __init__(self, text: str) -> None:
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __call__(self, name: str, **labels: str) -> float:
        """The sum of the series `vllm:NAME` that have these labels. There must be one."""
        values = [s.value for s in self.samples if s.name == f"vllm:{name}" and labels.items() <= s.labels.items()]
        if not values:
            raise KeyError(f"there is no series vllm:{name} with {labels}")
        return sum(values)


class Server:
    """Starts a server and waits until it listens. `client` is OpenAI's, and `http` is for everything else."""

    def __init__(self, model: str | Path, *flags: str, folder: Path, env: Mapping[str, str] | None = None) -> None:
        self.model = str(model)
        self._log = folder / "server.log"
        command = [os.environ["REKINDLE_BIN"], "serve", "--model", self.model, *flags]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, env=environment(folder, env), stdout=log, stderr=log)
        try:
            self.url = wait_for(self._announced_url, "the server to listen", START_SECONDS)
        except BaseException:
            self.kill()
            raise
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx2.Client(base_url=self.url, trust_env=False, timeout=WAIT_SECONDS)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            max_retries=0,
            timeout=WAIT_SECONDS,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @cached_property
    def anthropic(self) -> Anthropic:
        http = DefaultHttpxClient(trust_env=False)
        return Anthropic(base_url=self.url, api_key="unused", max_retries=0, timeout=WAIT_SECONDS, http_client=http)

    def _announced_url(self) -> str | None:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited with status {self.process.returncode}:\n{self.log()}")
        found = re.search(r"listening on (http://\S+)\n", self.log())
        return found[1] if found else None

    def log(self) -> str:
        """All that the server has written to standard output and standard error."""
        return self._log.read_text(errors="replace")

    def post(self, path: str, **body: Any) -> Any:
        """The JSON answer to a request that must succeed."""
        response = self.http.post(path, json=body)
        if response.is_error:
            raise RuntimeError(f"{path} answered {response.status_code}: {response.text}")
        return response.json()

    def chat(self, messages: str | list[Any], **options: Any) -> Any:
        """A greedy chat completion through OpenAI's client. A string is one message from the user."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.client.chat.completions.create(model=self.model, messages=messages, **{"temperature": 0} | options)

    def complete(self, prompt: Any, **options: Any) -> Any:
        """A greedy text completion through OpenAI's client."""
        return self.client.completions.create(model=self.model, prompt=prompt, **{"temperature": 0} | options)

    def unread(self, **body: Any) -> socket.socket:
        """The connection of a text completion, of which nothing has been read."""
        text, connection = json.dumps(body), socket.create_connection(("127.0.0.1", self.port), timeout=WAIT_SECONDS)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n"
        connection.sendall((head + text).encode())
        return connection

    def metrics(self) -> Metrics:
        return Metrics(self.http.get("/metrics").raise_for_status().text)

    def wait_for_metrics(self, condition: Callable[[Metrics], bool], what: str) -> Metrics:
        """The first scrape that meets `condition`."""
        return wait_for(lambda: metrics if condition(metrics := self.metrics()) else None, what)

    def wait_until_idle(self) -> Metrics:
        return self.wait_for_metrics(lambda m: m("num_requests_running") + m("num_requests_waiting") == 0, "idleness")

    def forget(self) -> None:
        """Empties every tier of the cache."""
        self.wait_until_idle()
        if not self.post("/reset_prefix_cache?reset_external=true")["success"]:
            raise RuntimeError("the server kept its cache")

    def stop(self) -> int:
        """Ends the server with SIGTERM, and returns its exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(WAIT_SECONDS)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
