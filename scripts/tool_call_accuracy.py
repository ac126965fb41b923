"""Counts the messages to which a running `rekindle serve` responds with the right tool call, or rightly with none.

python scripts/tool_call_accuracy.py http://127.0.0.1:8000

`data/tool_calls.json` has the tools, and for each message the calls that it asks for. A model wrote and labelled them.
A reply is right if it makes exactly those calls, with the listed arguments, in any order and any case.
"""

import json
import sys
import urllib.request
from collections import defaultdict
from pathlib import Path
from typing import Any


def calls_made(url: str, tools: list[Any], message: str) -> list[dict[str, Any]]:
    body = {"messages": [{"role": "user", "content": message}], "tools": tools, "temperature": 0, "max_tokens": 128}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=600) as response:
        calls = json.load(response)["choices"][0]["message"].get("tool_calls") or []
    return [{call["function"]["name"]: json.loads(call["function"]["arguments"])} for call in calls]


def canonical(calls: list[dict[str, Any]]) -> list[str]:
    # Parsing integers as floats makes 20 equal 20.0.
    return sorted(json.dumps(json.loads(json.dumps(call), parse_int=float), sort_keys=True).lower() for call in calls)


def main(url: str) -> None:
    data = json.loads((Path(__file__).parent / "data/tool_calls.json").read_text(encoding="utf-8"))
    tools = [{"type": "function", "function": function} for function in data["functions"]]
    outcomes: dict[int, list[bool]] = defaultdict(list)
    for message, wanted in data["messages"].items():
        made = calls_made(url, tools, message)
        is_right = canonical(made) == canonical(wanted)
        outcomes[len(wanted)].append(is_right)
        if not is_right:
            print(f"wrong: {message} -> {json.dumps(made)}", file=sys.stderr)
    for count, right in sorted(outcomes.items()):
        print(f"messages that ask for {count} calls: {sum(right)} of {len(right)} right")


if __name__ == "__main__":
    main(*sys.argv[1:])
