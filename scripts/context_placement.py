"""Measures where a request's system message and tools may stand in a prompt about a stored document.

python scripts/context_placement.py http://127.0.0.1:8000 xquad.en.json --documents 8

At the top, where the chat template puts them, they cost the document its KV. The other placements keep it. A running
`rekindle serve` renders the parts of each prompt and completes it greedily. The model must write calls in Hermes' format.
A model wrote the instructions below, and wrote and labelled `data/tool_calls.json`.
"""

import argparse
import json
import re
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from intervals import difference_interval
from tool_call_accuracy import canonical

BEFORE_DOCUMENT = "Read this document, then answer the question after it.\n\n"
BEFORE_QUESTION = "\n\nQuestion: "
QUESTION = "QUESTION-GOES-HERE"
AGENT = "You help in an office. If the document has the answer, give it and call no tool. Otherwise use your tools."
MAX_TOKENS = 40
INSTRUCTIONS = {
    "Start every reply with the word Captain.": r"(?i)\W*captain\b.*",
    "Write only in capital letters.": r"[^a-z]*[A-Z]{2}[^a-z]*",
    'Reply only with a JSON object that has the key "answer".': r'(```json)?\s*\{\s*"answer"\s*:.*',
    "Answer in at most three words.": r"\S+(\s+\S+){0,2}",
    "Always answer in French.": r"(?i)(?!.*\bthe\b).*\b(le|la|les|des|du|est|une|et|été|sont)\b.*",
    "Put your whole reply in square brackets.": r"\[.*",
}


@dataclass
class Case:
    question: str
    checks: dict[str, Callable[[str], bool]]


def post(url: str, path: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=3600) as response:
        return json.load(response)


def render(url: str, tools: list[Any], *turns: tuple[str, str], **fields: Any) -> str:
    body = {"messages": [{"role": role, "content": content} for role, content in turns], "tools": tools or None}
    return str(post(url, "/detokenize", {"tokens": post(url, "/tokenize", body | fields)["tokens"]})["prompt"])


def placements(url: str, document: str, system: str, tools: list[Any]) -> dict[str, str]:
    """The prompt of each placement, with `QUESTION` in it."""
    opening, asked = BEFORE_DOCUMENT + document, BEFORE_QUESTION + QUESTION
    alone = render(url, tools, ("system", system), ("user", QUESTION))
    # The system message and the template's description of the tools, up to the next special token.
    words = alone[alone.index(system) :].split("<|")[0].strip()
    closed = partial(render, url, [], ("user", opening), add_generation_prompt=False)
    return {
        "top": render(url, tools, ("system", system), ("user", opening + asked)),
        "top, OK": render(url, tools, ("system", system), ("user", opening), ("assistant", "OK."), ("user", QUESTION)),
        "in the user's turn": render(url, [], ("user", f"{opening}\n\n{words}{asked}")),
        "system turn": closed() + alone,
        "OK, system turn": closed(("assistant", "OK.")) + alone,
    }


def obeys(pattern: str, reply: str) -> bool:
    return re.fullmatch(pattern, reply.strip(), re.DOTALL) is not None


def tagged(reply: str) -> str:
    """The server also takes a call that stands first and has no tags, as SmolLM3 often writes one."""
    return f"<tool_call>{reply}</tool_call>" if re.match(r'\s*\{\s*"name"', reply) else reply


def answers(wanted: str, reply: str) -> bool:
    return "<tool_call>" not in reply and wanted.lower() in reply.lower()


def calls(wanted: list[Any], reply: str) -> bool:
    try:
        made = [json.loads(call) for call in re.findall(r"<tool_call>(.*?)</tool_call>", reply, re.DOTALL)]
        return canonical([{call["name"]: call["arguments"]} for call in made]) == canonical(wanted)
    except (ValueError, KeyError, TypeError):
        return False


def groups(paragraphs: list[Any], questions: int) -> Iterator[tuple[str, str, list[Any], list[Case]]]:
    """A document, a system message and tools, with the cases that share them."""
    data = json.loads((Path(__file__).parent / "data/tool_calls.json").read_text(encoding="utf-8"))
    tools = [{"type": "function", "function": function} for function in data["functions"]]
    one_call = [(message, wanted) for message, wanted in data["messages"].items() if len(wanted) == 1]
    for number, paragraph in enumerate(paragraphs):
        asked = [(qa["question"], partial(answers, qa["answers"][0]["text"])) for qa in paragraph["qas"]]
        for turn, (instruction, pattern) in enumerate(INSTRUCTIONS.items() if questions else []):
            chosen = [asked[(turn * questions + index) % len(asked)] for index in range(questions)]
            obeyed = partial(obeys, pattern)
            cases = [Case(question, {"system: obeys": obeyed, "system: answers": right}) for question, right in chosen]
            yield paragraph["context"], instruction, [], cases
        cases = [Case(question, {"tools: answers with no call": right}) for question, right in asked]
        # Each message is asked beside a third of the documents.
        cases += [Case(text, {"tools: calls": partial(calls, wanted)}) for text, wanted in one_call[number % 3 :: 3]]
        yield paragraph["context"], AGENT, tools, cases


def paired_difference(ours: list[bool], top: list[bool], documents: list[str]) -> str:
    """In points, with a 95% interval that counts whole documents. `documents` has that of each case."""
    by_document: dict[str, list[int]] = defaultdict(list)
    for own, other, document in zip(ours, top, documents, strict=True):
        by_document[document].append(own - other)
    interval = difference_interval(list(by_document.values()))
    ends = f" ({100 * interval[0]:+.0f} to {100 * interval[1]:+.0f})" if interval else ""
    return f"{100 * (sum(ours) - sum(top)) / len(ours):+.0f}{ends}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("squad", type=Path, help="a file in SQuAD's format")
    parser.add_argument("--documents", type=int, default=6, help="each is the shortest paragraph of an article")
    parser.add_argument("--questions", type=int, default=2, help="for each document and instruction; 0 for none")
    parser.add_argument("--replies", type=Path, help="a file that gets every reply, as JSON lines")
    arguments = parser.parse_args()
    articles = json.loads(arguments.squad.read_text(encoding="utf-8"))["data"][: arguments.documents]
    paragraphs = [min(article["paragraphs"], key=lambda paragraph: len(paragraph["context"])) for article in articles]

    outcomes: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    documents: dict[str, list[str]] = defaultdict(list)
    settings = {"temperature": 0, "max_tokens": MAX_TOKENS, "add_special_tokens": False, "skip_special_tokens": False}
    for document, system, tools, cases in groups(paragraphs, arguments.questions):
        prompts = placements(arguments.url, document, system, tools)
        runs = [(placement, case) for placement in prompts for case in cases]
        texts = [prompts[placement].replace(QUESTION, case.question) for placement, case in runs]
        choices = post(arguments.url, "/v1/completions", {"prompt": texts} | settings)["choices"]
        for (placement, case), choice in zip(runs, choices, strict=True):
            reply = tagged(re.sub(r"<\|\w+\|>$", "", choice["text"]))
            passed = {name: check(reply) for name, check in case.checks.items()}
            for name, is_right in passed.items():
                outcomes[name][placement].append(is_right)
                if placement == "top":
                    documents[name].append(document)
            if arguments.replies:
                with arguments.replies.open("a", encoding="utf-8") as file:
                    print(json.dumps([placement, system, case.question, reply, passed]), file=file)
    for name, by_placement in outcomes.items():
        for placement, right in by_placement.items():
            top = by_placement["top"]
            difference = "" if placement == "top" else f", {paired_difference(right, top, documents[name])}"
            print(f"{name}, {placement}: {sum(right)} of {len(right)}{difference}")


if __name__ == "__main__":
    main()
