"""Calls that fail the test unless they end as expected."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx2

from harness.server import WAIT_SECONDS


def refusal(response: httpx2.Response, status: int) -> Any:
    """The error of a response that has this status and OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert (set(error), error["type"]) == ({"message", "type", "param", "code"}, "invalid_request_error")
    assert len(error["message"]) < 1000
    return error


def output_of(*command: str | Path, env: Mapping[str, str], cwd: Path | None = None) -> str:
    """The standard output of a command that succeeds."""
    result = subprocess.run(
        command, env=env, cwd=cwd, capture_output=True, text=True, timeout=WAIT_SECONDS, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
