"""PyTorch as the peer of `rekindle bench speed`, on a GPU:

    rekindle bench speed --model FOLDER --peer-command python scripts/torch_speed.py FOLDER

Needs `pip install torch transformers accelerate`. Decoding is compiled into a CUDA graph over a static cache, and never
waits for a token to reach the host. Each shape takes about a minute to compile.
"""

import argparse
import contextlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers


class Peer:
    def __init__(self, folder: str, device: str, max_streams: int, compile_prefill: bool) -> None:
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto", device_map=device)
        self.max_streams = max_streams
        self.compile_prefill = compile_prefill
        self.caches: dict[tuple[int, int], Any] = {}
        self.compiled_prefill = torch.compile(self.prefill, dynamic=False)
        self.compiled_step = torch.compile(self.step, mode="reduce-overhead", fullgraph=True, dynamic=False)

    def step(self, tokens: torch.Tensor, positions: torch.Tensor, cache: Any) -> torch.Tensor:
        output = self.model(tokens, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        return output.logits.argmax(-1)

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=True, logits_to_keep=1).logits.argmax(-1)

    def random_tokens(self, streams: int, length: int) -> torch.Tensor:
        return torch.randint(self.model.config.vocab_size, (streams, length), device=self.model.device)

    def time_prefill(self, tokens: int) -> float:
        prompt = self.random_tokens(1, tokens)
        prefill = self.compiled_prefill if self.compile_prefill else self.prefill
        return seconds(lambda: prefill(prompt), after=prompt)

    def time_decode(self, streams: int, depth: int, tokens: int) -> float | None:
        if streams > self.max_streams:
            return None
        length = depth + 1 + tokens
        # A graph is tied to its cache's memory, so each shape keeps one cache.
        if (streams, length) not in self.caches:
            self.caches[streams, length] = transformers.StaticCache(self.model.config, max_cache_len=length)
        cache = self.caches[streams, length]
        cache.reset()
        positions = torch.arange(length, device=self.model.device)[None]
        first = self.step(self.random_tokens(streams, depth + 1), positions[:, : depth + 1], cache)
        later = [positions[:, [position]] for position in range(depth + 1, length)]

        def decode() -> torch.Tensor:
            token = first
            for position in later:
                token = self.compiled_step(token, position, cache).clone()
            return token

        return seconds(decode, after=first)

    def continuation(self, prompt: list[int], tokens: int) -> list[int]:
        sequence = list(prompt)
        for _ in range(tokens):
            sequence.append(int(self.prefill(torch.tensor([sequence], device=self.model.device))))
        return sequence[len(prompt) :]

    def describe(self) -> str:
        prefill = "compiled" if self.compile_prefill else "eager"
        return (
            f"PyTorch {torch.__version__} and transformers {transformers.__version__} in {self.model.dtype}: "
            f"{prefill} prefill, compiled decoding with a static cache"
        )

    def answer(self, work: str, **request: Any) -> dict[str, Any]:
        match work:
            case "describe":
                return {"name": "PyTorch", "description": self.describe()}
            case "continue":
                return {"tokens": self.continuation(**request)}
            case "prefill":
                return {"seconds": self.time_prefill(**request)}
            case "decode":
                return {"seconds": self.time_decode(**request)}
            case _:
                return {"seconds": None}


def seconds(work: Callable[[], torch.Tensor], after: torch.Tensor) -> float:
    """The time from when `after` is ready until the result of `work` is on the host."""
    after.cpu()
    start = time.perf_counter()
    work().cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, or a Hugging Face name")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--max-streams", type=int, default=1, help="decline decoding with more streams than this")
    parser.add_argument("--compile-prefill", action="store_true", help="compile for each prompt length too")
    args = parser.parse_args()

    answers = sys.stdout
    with contextlib.redirect_stdout(sys.stderr), torch.no_grad():
        peer = Peer(args.model, args.device, args.max_streams, args.compile_prefill)
        for line in sys.stdin:
            print(json.dumps(peer.answer(**json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
