"""Context files, read with `safetensors` and NumPy as docs/handoff.md describes them."""

import json
import shutil

import numpy as np
import pytest
from blake3 import blake3
from harness.scripted import FIXTURES
from safetensors import safe_open
from safetensors.numpy import load, load_file, save, save_file

MODEL = FIXTURES / "qwen2"
TEXT = "".join(f"Line {line} says that the café opens at {line * 7 % 24}.\n" for line in range(20))
HEAD_DIM, THETA, EXACT = 64, 1e6, 4


class ContextFile:
    def __init__(self, server, folder, **recipe):
        self.id = server.post("/v1/contexts", text=TEXT, **recipe)["id"]
        self.bytes = server.http.get(f"/v1/contexts/{self.id}/file").content
        (folder / "file.ctx").write_bytes(self.bytes)
        with safe_open(folder / "file.ctx", "numpy") as file:
            self.header = json.loads(file.metadata()["rekindle"])
        self.tensors = load(self.bytes)

    def take(self, name, count):
        taken, self.tensors[name] = np.split(self.tensors[name], [count])
        return taken.astype(np.float64) if taken.dtype != np.uint8 else taken

    def heads(self):
        """Each head's kept positions, rotated keys and values."""
        kv, recipe = self.header["kv"], self.header["recipe"]
        kept = np.ones((kv["layers"] * kv["kv_heads"], kv["positions"]))
        if "kept" in self.tensors:
            kept = np.unpackbits(self.tensors["kept"], axis=-1, bitorder="little").reshape(len(kept), -1)
        for positions in map(np.flatnonzero, kept):
            exact = min(EXACT, len(positions)) if "bits" in recipe else len(positions)
            keys, values = self.take("keys", exact), self.take("values", exact)
            if "bits" in recipe:
                rest, per_channel = positions[exact:], recipe["quantizer"] == "per_channel"
                more = self.restore("key", len(rest), recipe["bits"], per_channel)
                keys = np.vstack([keys, rotate(more + self.take("key_means", 1), rest) if per_channel else more])
                values = np.vstack([values, self.restore("value", len(rest), recipe["bits"], False)])
            yield positions, keys, values

    def restore(self, kind, rows, bits, per_channel):
        digits = np.unpackbits(self.take(f"{kind}_codes", -(-rows * HEAD_DIM * bits // 8)), bitorder="little")
        codes = digits[: rows * HEAD_DIM * bits].reshape(rows, HEAD_DIM, bits) @ (1 << np.arange(bits))
        length, (row, channel) = 32 if bits == 2 else 64, np.indices(codes.shape)
        by_token = row * -(-HEAD_DIM // length) + channel // length
        group = row // length * HEAD_DIM + channel if per_channel else by_token
        offset, step = self.take(f"{kind}_ranges", group.max() + 1).T
        return offset[group] + step[group] * codes


def rotate(keys, positions):
    angles = positions[:, None] * THETA ** -(np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    u, v = np.split(keys, 2, axis=1)
    return np.hstack([u * np.cos(angles) - v * np.sin(angles), v * np.cos(angles) + u * np.sin(angles)])


def checksum_of(file):
    """Where the checksum lies, and what it should be."""
    length = int.from_bytes(file[:8], "little")
    start, end = (8 + length + offset for offset in json.loads(file[8 : 8 + length])["checksum"]["data_offsets"])
    return slice(start, end), blake3(file[:start] + file[end:]).digest()


def logprobs(server, context):
    reply = server.chat("When?", max_tokens=4, logprobs=True, top_logprobs=5, extra_body={"context": context})
    return [top.logprob for token in reply.choices[0].logprobs.content for top in token.top_logprobs]


@pytest.fixture(scope="module")
def server(launch_shared):
    return launch_shared(MODEL, "--weights", "f32", "--threads", "1")


@pytest.mark.parametrize("select", ["replay", "attention", "recent", "stride"])
def test_what_is_kept_is_the_whole_caches_own(server, tmp_path, select):
    whole, part = ContextFile(server, tmp_path), ContextFile(server, tmp_path, keep=0.3, select=select)
    for (_, keys, values), (positions, kept_keys, kept_values) in zip(whole.heads(), part.heads(), strict=True):
        assert np.array_equal(kept_keys, keys[positions]) and np.array_equal(kept_values, values[positions])
        gaps = np.diff(positions)
        assert positions[0] == 0 and (select != "recent" or (gaps > 1).sum() == 1)
        assert select != "stride" or gaps.max() <= 6
        assert select == "replay" or positions[-1] == len(keys) - 1


@pytest.mark.parametrize(
    "recipe", [{"bits": 8}, {"bits": 4, "keep": 0.4}, {"bits": 3}, {"bits": 2}, {"bits": 4, "quantizer": "per_token"}]
)
def test_python_decodes_what_the_server_does_and_writes_a_file_that_it_takes(server, tmp_path, recipe):
    file = ContextFile(server, tmp_path, **recipe)
    place, checksum = checksum_of(file.bytes)
    assert file.bytes[place] == checksum

    _, keys, values = zip(*file.heads(), strict=True)
    tensors = {name: tensor for name, tensor in file.tensors.items() if tensor.size}
    assert set(tensors) <= {"checksum", "kept", "tokens", "text.zst"}
    tensors |= {"keys": np.vstack(keys).astype(np.float32), "values": np.vstack(values).astype(np.float32)}
    header = file.header | {"recipe": {"method": "kv", "keep": recipe.get("keep")}}
    decoded = bytearray(save(tensors, {"rekindle": json.dumps(header)}))
    place, checksum = checksum_of(bytes(decoded))
    decoded[place] = checksum
    imported = server.http.post("/v1/contexts/import", content=bytes(decoded)).raise_for_status().json()
    assert logprobs(server, imported["id"]) == pytest.approx(logprobs(server, file.id), abs=1e-3)


def test_the_key_error_does_not_grow_with_a_key_bias_like_that_of_qwen2_5(launch, tmp_path):
    def key_errors(bias_norm):
        model = shutil.copytree(MODEL, tmp_path / str(bias_norm))
        shard = json.loads((model / "model.safetensors.index.json").read_text())["weight_map"]
        name = "model.layers.0.self_attn.k_proj.bias"
        tensors = load_file(model / shard[name])
        # As in Qwen2.5, a few channels carry nearly all of it.
        tensors[name][[3, 29, 31, 62]] += np.array([1, -1, 1, -1], np.float16) * bias_norm / 2
        save_file(tensors, model / shard[name], {"format": "pt"})
        server = launch(model, "--weights", "f32", "--threads", "1")
        whole, *quantized = (
            next(ContextFile(server, tmp_path, **recipe).heads())[1]
            for recipe in ({}, {"bits": 4}, {"bits": 4, "quantizer": "per_token"})
        )
        return [float(np.sqrt(np.mean((keys - whole) ** 2))) for keys in quantized]

    errors = {bias_norm: key_errors(bias_norm) for bias_norm in (0, 22, 605, 921)}
    print(errors)
    for per_channel, _ in errors.values():
        assert per_channel == pytest.approx(errors[0][0], rel=0.01)
    assert errors[921][1] > 20 * errors[0][1]
