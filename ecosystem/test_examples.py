"""The examples, run as their READMEs say."""

import csv
import os
import re
import shlex
import shutil
import sys

from conftest import REAL_MODEL
from harness.checks import output_of
from harness.scripted import REPOSITORY
from harness.server import environment

EXAMPLES = REPOSITORY / "examples"
NO_PROXY = {"NO_PROXY": "127.0.0.1"}


def test_the_second_agent_answers_without_reading_the_document(smol, launch):
    answerer = launch(REAL_MODEL)
    said = output_of(sys.executable, EXAMPLES / "handoff/agents.py", smol.url, answerer.url, env=NO_PROXY)
    assert "from the file's kv" in said
    counts = [(int(read), int(total)) for read, total in re.findall(r"\[(\d+) of (\d+) tokens read\]", said)]
    assert len(counts) == 2
    assert all(read < 30 and total > 250 for read, total in counts)


def test_the_triage_commands_sort_every_ticket(tmp_path):
    folder = shutil.copytree(EXAMPLES / "triage", tmp_path / "triage")
    commands = re.findall(r"^rekindle ((?:calibrate|decide) .*)$", (folder / "README.md").read_text(), re.MULTILINE)
    env = environment(tmp_path, {"REKINDLE_MODEL": REAL_MODEL})
    for command in commands:
        output_of(os.environ["REKINDLE_BIN"], *shlex.split(command), env=env, cwd=folder)
    rows = list(csv.DictReader((folder / "triaged.csv").read_text().splitlines()))
    assert [row["id"] for row in rows] == ["101", "102", "103", "104", "105"]
    assert {row["team.choice"] for row in rows} <= {"billing", "bug", "login", "shipping"}


def test_the_triage_client_answers_its_questions(smol):
    said = output_of(
        sys.executable, EXAMPLES / "triage/client.py", smol.url, "My parcel has not been delivered.", env=NO_PROXY
    )
    assert [line.split(":")[0] for line in said.splitlines()] == ["team", "refund", "mood"]
