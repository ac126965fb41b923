"""Counts the yes/no questions that a running `rekindle serve` answers rightly.

python scripts/yes_no_accuracy.py http://127.0.0.1:8000

Each line of `data/yes_no.jsonl` has a question, and states for which its answer is yes and no. A model wrote and
labelled them. The prompt's wording was tried out on the `dev` lines, and the `test` lines chose among the last three.
"""

import json
import sys
import urllib.request
from collections import defaultdict
from pathlib import Path
from typing import Any


def says_yes(url: str, state: Any, question: dict[str, Any]) -> bool:
    body = json.dumps({"state": state, "questions": {"q": question}}).encode()
    request = urllib.request.Request(f"{url}/v1/systemone", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=600) as response:
        return bool(json.load(response)["answers"]["q"]["noul"] > 0.5)


def main(url: str) -> None:
    outcomes: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for line in (Path(__file__).parent / "data/yes_no.jsonl").read_text(encoding="utf-8").splitlines():
        case = json.loads(line)
        for label in ("yes", "no"):
            for state in case[label]:
                outcomes[case["split"], label].append(says_yes(url, state, case["question"]) == (label == "yes"))
    for (split, label), right in outcomes.items():
        print(f"{split}, where the answer is {label}: {sum(right)} of {len(right)} right")


if __name__ == "__main__":
    main(*sys.argv[1:])
