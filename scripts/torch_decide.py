"""transformers as the peer of `rekindle bench batching`, for a decision encoder's folder:

    rekindle bench batching --model FOLDER --peer-command python scripts/torch_decide.py FOLDER

Needs `pip install torch transformers`, and `laya` for a Laya checkpoint. All rows of a call run as one batch. Its time
runs from token ids to logits on the host, so unlike Rekindle's it leaves out tokenizing.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import decision_oracle
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

Network = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def load(folder: Path, device: str, dtype: torch.dtype) -> Network:
    if not (folder / "rl_agent_config.json").exists():
        return decision_oracle.Decision.load(folder).to(device, dtype)
    import laya

    model = laya.Agent(str(folder), device="cpu").model.to(device, dtype)

    def run(kind: str, tokens: torch.Tensor, mask: torch.Tensor, markers: torch.Tensor) -> torch.Tensor:
        types = torch.full((len(tokens),), laya.common.QTYPES[kind], device=device)
        return model(tokens, mask, markers, torch.ones_like(markers, dtype=torch.bool), types)[0]

    return run


def decide(network: Network, device: str, kind: str, rows: list[dict[str, list[int]]]) -> dict[str, Any]:
    def padded(lists: list[list[int]]) -> torch.Tensor:
        return pad_sequence([torch.tensor(one) for one in lists], batch_first=True).to(device)

    start = time.perf_counter()
    tokens, mask = padded([row["tokens"] for row in rows]), padded([[1] * len(row["tokens"]) for row in rows])
    logits = network(kind, tokens, mask, padded([row["markers"] for row in rows])).tolist()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "logits": [own[: len(row["markers"])] for own, row in zip(logits, rows, strict=True)]}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    args = parser.parse_args()
    answers, sys.stdout = sys.stdout, sys.stderr
    network = load(args.folder, args.device, getattr(torch, args.dtype))
    versions = f"{transformers.__version__} on PyTorch {torch.__version__}"
    description = f"{versions}, {args.dtype}, {args.device}, {torch.get_num_threads()} threads"
    for request in map(json.loads, sys.stdin):
        if request["work"] == "describe":
            answer: dict[str, Any] = {"name": "transformers", "description": description}
        else:
            answer = decide(network, args.device, request["type"], request["rows"])
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
