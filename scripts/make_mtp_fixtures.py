"""Writes tests/fixtures/mtp: what llama.cpp drafts with the multi-token heads of the Qwen3.5 fixtures.

NAME.json is for tests/fixtures/families/NAME. trained.json is for qwen3_5 with the head in trained.safetensors.
Needs what make_gguf_fixtures.py needs, with llama.cpp built as shared libraries, and a C++ compiler.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from make_fixtures import FIXTURES, write_json
from make_gguf_fixtures import convert
from safetensors.torch import load_file, save_file
from train_mtp_head import train

OUT = FIXTURES / "mtp"
# The reply crosses from the first page of 64 tokens into the third.
PROMPT, REPLY, DEPTH = 50, 100, 7
# The reply's tokens at which the logits of a whole draft are kept, of every eighth token.
ANCHORS, COLUMN_STEP = (0, 11, 60), 8
# The selector rounds logits to bf16, and rounding must not be able to change the target's choice either.
DRAFT_MARGIN, TARGET_MARGIN = 2.0**-7, 1e-3
EXACT = "-t 1 -c 256 -fa off -ctk f32 -ctv f32 --spec-draft-type-k f32 --spec-draft-type-v f32"
WHOLE_DRAFTS = f"--spec-type draft-mtp --spec-draft-n-max {DEPTH} --spec-draft-p-min 0 --no-spec-draft-backend-sampling"


def build(llama_cpp: Path, program: Path) -> None:
    includes = [f"-I{llama_cpp / folder}" for folder in ("include", "common", "ggml/include", "vendor")]
    libraries = [f"-L{llama_cpp}/build/bin", f"-Wl,-rpath,{llama_cpp}/build/bin"]
    libraries += ["-lllama-common", "-lllama", "-lggml", "-lggml-base"]
    source = Path(__file__).with_name("mtp_reference.cpp")
    subprocess.run(["c++", "-std=c++17", source, *includes, *libraries, "-o", program], check=True)


def run(program: Path, file: Path, prompt: list[int]) -> torch.Tensor:
    """For each token of the reply, the target's logits that gave it, and then the head's for the draft after it."""
    command = [str(program), "-m", str(file), "-n", str(REPLY), *EXACT.split(), *WHOLE_DRAFTS.split()]
    output = subprocess.run(command, input=" ".join(map(str, prompt)), stdout=subprocess.PIPE, text=True, check=True)
    labels, rows = zip(*(line.split(" ", 1) for line in output.stdout.splitlines()), strict=True)
    assert list(labels) == ["target", *["head"] * DEPTH] * REPLY
    return torch.tensor([list(map(float, row.split())) for row in rows]).view(REPLY, 1 + DEPTH, -1)


def expected(prompt: list[int], logits: torch.Tensor) -> dict[str, Any]:
    (best, second), tokens = logits.topk(2).values.unbind(-1), logits.argmax(-1)
    assert (best - second)[:, 0].min() > TARGET_MARGIN, "the reply has a near tie; change the prompt"
    clear = ((best - second) > DRAFT_MARGIN * best.abs())[:, 1:].cumprod(1).sum(1)
    kept = [
        {"anchor": anchor, "logits": logits[anchor, 1:, ::COLUMN_STEP].double().round(decimals=5).tolist()}
        for anchor in ANCHORS
    ]
    drafts = tokens[:, 1:].tolist()
    return {"prompt": prompt, "reply": tokens[:, 0].tolist(), "drafts": drafts, "clear": clear.tolist(), "kept": kept}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    llama_cpp = parser.parse_args().llama_cpp.resolve()
    OUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        program, file = Path(work, "mtp_reference"), Path(work, "model.gguf")
        build(llama_cpp, program)

        def write(name: str, folder: Path) -> list[int]:
            prompt: list[int] = json.loads((folder / "expected.json").read_text(encoding="utf-8"))["tokens"][:PROMPT]
            convert(llama_cpp, folder, "qwen35", "f32", file)
            fields = expected(prompt, run(program, file, prompt))
            write_json(OUT / f"{name}.json", fields)
            return [*prompt, *fields["reply"]]

        write("qwen3_5_moe", FIXTURES / "families" / "qwen3_5_moe")
        folder = Path(shutil.copytree(FIXTURES / "families" / "qwen3_5", Path(work, "trained")))
        head = train(folder, write("qwen3_5", folder))
        save_file(head, OUT / "trained.safetensors")
        save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
        write("trained", folder)


if __name__ == "__main__":
    main()
