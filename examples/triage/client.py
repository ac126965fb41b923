"""Triages one ticket through TypeSafe's SDK (`pip install typesafe-sdk`), against `rekindle serve`.

python examples/triage/client.py http://127.0.0.1:8000 "I was charged twice."
"""

import json
import sys
from pathlib import Path

from typesafe_sdk import TypeSafeClient

url, ticket = sys.argv[1:]
questions = json.loads(Path(__file__).with_name("questions.json").read_text(encoding="utf-8"))

# The SDK wants a key even if the server has none. Its usual timeout of 10 s is short for a CPU.
with TypeSafeClient(base_url=url, api_key="unused", timeout=120) as client:
    answers = client.system_one(ticket, questions).answers

print(f"team: {answers['team'].choice} (confidence {answers['team'].confidence:.2f})")
print(f"refund: {answers['refund'].noul:.0%}")
print(f"mood: {answers['mood'].score:.1f} of 2")
