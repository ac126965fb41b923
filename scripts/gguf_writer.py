"""Writes GGUF files of random weights with numpy alone, as fast as the disk takes them.

Quantized blocks are drawn as random codes under a fixed scale, which is far quicker than quantizing.
"""

import functools
import math
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

ALIGNMENT = 32
# For each type: its number in GGUF, the weights in a block, and a block's bytes.
TYPES = {
    "F32": (0, 1, 4),
    "BF16": (30, 1, 2),
    "Q5_0": (6, 32, 22),
    "Q8_0": (8, 32, 34),
    "Q4_K": (12, 256, 144),
    "Q6_K": (14, 256, 210),
    "MXFP4": (39, 32, 17),
}
# Large tensors repeat this many blocks. It is prime, so that no two rows or experts of a tensor are alike.
DISTINCT_BLOCKS = {1: 16_777_213, 32: 1_048_573, 256: 262_139}


@dataclass
class Tensor:
    name: str
    # As numpy has it, with the inputs last.
    shape: tuple[int, ...]
    kind: str = "F32"
    std: float = 0.0
    # Of a tensor in F32. The others have a mean of zero.
    mean: float = 0.0

    @property
    def size(self) -> int:
        _, weights, block_bytes = TYPES[self.kind]
        return math.prod(self.shape) // weights * block_bytes


@functools.cache
def random_blocks(kind: str, std: float) -> Any:
    """One block in each row of bytes. Scales have random signs, so that lopsided codes average out."""
    # With one seed for all, the head would hold rows of the embedding, and predict their tokens with certainty.
    rng = np.random.default_rng(struct.unpack("<Q", struct.pack("<d", std)))
    _, weights, block_bytes = TYPES[kind]
    count = DISTINCT_BLOCKS[weights]
    if kind == "BF16":
        values = std * rng.standard_normal((count, 1), dtype=np.float32)
        return (values.view(np.uint32) >> 16).astype("<u2").view(np.uint8)

    blocks = rng.integers(0, 256, (count, block_bytes), dtype=np.uint8)
    signs = rng.choice([-1.0, 1.0], (count, 1))

    def scales(levels: int, times: float = 1.0) -> Any:
        """In f16, for codes that are spread evenly over so many levels."""
        return (times * signs * std / (levels / 12**0.5)).astype("<f2").view(np.uint8)

    if kind == "MXFP4":
        # 2.93 is the root mean square of the 16 values that a code stands for.
        blocks[:, 0] = 127 + round(math.log2(std / 2.93))
    elif kind == "Q4_K":
        # Every part of a block has a factor and an offset of 1, and the offset centres the codes.
        parts = np.tile(np.array([1] * 8 + [0x11] * 4, np.uint8), (count, 1))
        blocks[:, :16] = np.hstack([scales(16), scales(16, 7.5), parts])
    elif kind == "Q6_K":
        blocks[:, 192:208], blocks[:, 208:] = 1, scales(64)
    else:
        blocks[:, :2] = scales({"Q5_0": 32, "Q8_0": 256}[kind])
        # llama.cpp's kernels rely on its quantizer, which never writes -128.
        blocks[:, 2:][blocks[:, 2:] == 0x80] = 0
    return blocks


def encode(value: Any) -> tuple[int, bytes]:
    """The number of a metadata value's type, and its bytes. Whole numbers are signed in lists, as llama.cpp has them."""
    if isinstance(value, list):
        kind = encode(value[0])[0]
        return 9, struct.pack("<IQ", 5 if kind == 4 else kind, len(value)) + b"".join(encode(item)[1] for item in value)
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    kind, layout = {bool: (7, "<?"), int: (4, "<I"), float: (6, "<f")}[type(value)]
    return kind, struct.pack(layout, value)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def header(metadata: dict[str, Any], tensors: list[Tensor]) -> tuple[bytes, list[int]]:
    """Also where each tensor starts after the header, and where the last one ends."""
    parts, offsets = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))], [0]
    for key, value in metadata.items():
        kind, encoded = encode(value)
        parts += [encode(key)[1], struct.pack("<I", kind), encoded]
    for tensor in tensors:
        rank = len(tensor.shape)
        place = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), TYPES[tensor.kind][0], offsets[-1])
        parts += [encode(tensor.name)[1], place]
        offsets.append(offsets[-1] + aligned(tensor.size))
    joined = b"".join(parts)
    return joined.ljust(aligned(len(joined)), b"\0"), offsets


def write(path: Path, metadata: dict[str, Any], tensors: list[Tensor], given: dict[str, Any]) -> None:
    """`given` has the values of the F32 tensors that are not random, by name."""
    start, offsets = header(metadata, tensors)

    def fill(index: int) -> None:
        tensor, rng = tensors[index], np.random.default_rng(index)
        with path.open("r+b") as file:
            file.seek(len(start) + offsets[index])
            if tensor.kind == "F32":
                values = given.get(tensor.name, rng.normal(tensor.mean, tensor.std, tensor.shape))
                file.write(np.asarray(values, "<f4").tobytes())
                return
            blocks = random_blocks(tensor.kind, tensor.std)
            first, left = rng.integers(len(blocks)), tensor.size // blocks.shape[1]
            while left:
                run = blocks[first : first + left]
                file.write(run)
                first, left = 0, left - len(run)

    path.write_bytes(start)
    os.truncate(path, len(start) + offsets[-1])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, range(len(tensors))))
