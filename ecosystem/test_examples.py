"""The examples, run as their READMEs say."""

import csv
import os
import re
import shlex
import shutil
import subprocess
import sys

from conftest import REAL_MODEL
from harness.scripted import REPOSITORY
from harness.server import WAIT_SECONDS, environment

EXAMPLES = REPOSITORY / "examples"


def run(*command, env=None, cwd=None):
    env = env or {"NO_PROXY": "127.0.0.1"}
    result = subprocess.run(
        command, env=env, cwd=cwd, capture_output=True, text=True, timeout=WAIT_SECONDS, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_second_agent_answers_without_reading_the_document(smol, launch):
    answerer = launch(REAL_MODEL)
    said = run(sys.executable, EXAMPLES / "handoff/agents.py", smol.url, answerer.url)
    assert "from the file's kv" in said
    counts = [(int(read), int(total)) for read, total in re.findall(r"\[(\d+) of (\d+) tokens read\]", said)]
    assert len(counts) == 2
    assert all(read < 30 and total > 250 for read, total in counts)


def test_the_triage_commands_sort_every_ticket(tmp_path):
    folder = shutil.copytree(EXAMPLES / "triage", tmp_path / "triage")
    commands = re.findall(r"^rekindle ((?:calibrate|decide) .*)$", (folder / "README.md").read_text(), re.MULTILINE)
    env = environment(tmp_path, {"REKINDLE_MODEL": REAL_MODEL})
    for command in commands:
        run(os.environ["REKINDLE_BIN"], *shlex.split(command), env=env, cwd=folder)
    rows = list(csv.DictReader((folder / "triaged.csv").read_text().splitlines()))
    assert [row["id"] for row in rows] == ["101", "102", "103", "104", "105"]
    assert {row["team.choice"] for row in rows} <= {"billing", "bug", "login", "shipping"}


def test_the_triage_client_answers_its_questions(smol):
    said = run(sys.executable, EXAMPLES / "triage/client.py", smol.url, "My parcel has not been delivered.")
    assert [line.split(":")[0] for line in said.splitlines()] == ["team", "refund", "mood"]
