"""Two agents, each behind its own `rekindle serve`: one reads a document, and the other answers without reading it.

python examples/handoff/agents.py http://127.0.0.1:8000 http://127.0.0.1:8001
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

HANDBOOK = Path(__file__).parents[1] / "handbook.md"
QUESTIONS = ["How many days of leave do I get?", "How long is the probation period?"]
# Both servers delete their copy after this long.
TTL_SECONDS = 600


def send(url: str, body: bytes | None = None) -> bytes:
    """Posts `body`, or gets `url` if there is none."""
    headers = {"authorization": f"Bearer {os.environ.get('REKINDLE_API_KEY', 'unused')}"}
    try:
        # Straight to the server, so that no proxy of the environment sees the document or the key.
        with build_opener(ProxyHandler({})).open(Request(url, body, headers), timeout=600) as response:
            return response.read()
    except HTTPError as refusal:
        sys.exit(f"{url} answered {refusal.code}: {refusal.read().decode(errors='replace')}")
    except URLError as failure:
        sys.exit(f"cannot reach {url} ({failure.reason}); start `rekindle serve` there")


def post(url: str, **fields: Any) -> Any:
    return json.loads(send(url, json.dumps(fields).encode()))


def read(reader: str, text: str) -> bytes:
    """The first agent reads the text, and gives what its model made of it, in 4 bits, as a file."""
    start = time.monotonic()
    context = post(f"{reader}/v1/contexts", text=text, bits=4, ttl=TTL_SECONDS)
    print(f"The reader read {context['tokens']} tokens in {time.monotonic() - start:.1f} s.")
    return send(f"{reader}/v1/contexts/{context['id']}/file")


def answer(answerer: str, file: bytes, questions: list[str]) -> None:
    """The second agent takes the file, and reads only the questions."""
    context = json.loads(send(f"{answerer}/v1/contexts/import?ttl={TTL_SECONDS}", file))
    print(f"The answerer took {len(file) / 1e6:.1f} MB, and serves from the file's {context['served_from']}.")
    for question in questions:
        messages = [{"role": "user", "content": question}]
        url = f"{answerer}/v1/chat/completions"
        reply = post(url, context=context["id"], messages=messages, temperature=0, max_tokens=48)
        total, reused = reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        print(f"\n{question}\n{reply['choices'][0]['message']['content']}\n[{total - reused} of {total} tokens read]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", help="the first server's address")
    parser.add_argument("answerer", help="the second server's address")
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--document", type=Path, default=HANDBOOK, help="a text file in UTF-8")
    arguments = parser.parse_args()
    file = read(arguments.reader.rstrip("/"), arguments.document.read_text(encoding="utf-8"))
    answer(arguments.answerer.rstrip("/"), file, arguments.questions)


if __name__ == "__main__":
    main()
