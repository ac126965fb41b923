"""Decision-1.0's encoders, assembled from parts of transformers and PyTorch. They have no installable reference."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import ModernBertConfig, ModernBertModel
from transformers.initialization import no_init_weights

TYPES = ["choice", "noul", "score"]
TRUTH = {
    "false": "No. The statement or question is not satisfied.",
    "true": "Yes. The statement or question is satisfied.",
}
FILES = {role: f"native/{role}.safetensors" for role in ("choice_encoder", "score_encoder", "decision_heads")}
BACKBONE = "native/encoder/model.safetensors"


class Decision(nn.Module):
    """Three ModernBERTs that share their embedding, each under its own head. Load or randomize its weights."""

    def __init__(self, encoder: dict[str, Any]) -> None:
        super().__init__()
        self.settings = encoder
        config = ModernBertConfig(**json.loads(json.dumps(encoder)) | {"attn_implementation": "sdpa"})
        width, heads = config.hidden_size, config.num_attention_heads
        with no_init_weights():
            self.stacks = nn.ModuleDict({kind: ModernBertModel(config) for kind in TYPES})
        for stack in self.stacks.values():
            stack.embeddings = self.stacks["noul"].embeddings

        def head() -> nn.Module:
            options: dict[str, Any] = {"batch_first": True, "norm_first": True}
            return nn.Sequential(*(nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(2)))

        def scorer() -> nn.Module:
            return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))

        self.type_embedding = nn.Embedding(len(TYPES), width)
        self.heads = nn.ModuleDict({kind: head() for kind in TYPES})
        self.scorers = nn.ModuleDict({kind: scorer() for kind in TYPES})
        self.eval()

    def forward(self, kind: str, tokens: torch.Tensor, mask: torch.Tensor, markers: torch.Tensor) -> torch.Tensor:
        """The logits at `markers`, for padded rows of one type."""
        hidden = self.stacks[kind](input_ids=tokens, attention_mask=mask).last_hidden_state
        hidden = hidden + self.type_embedding.weight[TYPES.index(kind)]
        padding = None if mask.all() else ~mask.bool()
        for layer in self.heads[kind].children():
            hidden = layer(hidden, src_key_padding_mask=padding)
        return self.scorers[kind](hidden[torch.arange(len(tokens))[:, None], markers]).squeeze(-1)

    def files(self) -> dict[str, dict[str, torch.Tensor]]:
        """The tensors of each file, by their published names."""
        heads = {name: value for name, value in self.state_dict().items() if not name.startswith("stacks.")}
        files = {BACKBONE: self.stacks["noul"].state_dict(), FILES["decision_heads"]: heads}
        for kind in ("choice", "score"):
            stack: Any = self.stacks[kind]
            tensors = stack.layers.state_dict(prefix=f"{kind}_blocks.")
            files[FILES[f"{kind}_encoder"]] = tensors | stack.final_norm.state_dict(prefix=f"{kind}_final_norm.")
        return files

    def save(self, folder: Path, tokenizer: Any) -> None:
        tokenizer.save_pretrained(folder / "native/tokenizer")
        (folder / "native/encoder").mkdir(exist_ok=True)
        for file, tensors in self.files().items():
            save_file(dict(tensors), folder / file)
        file_map = {
            "model_type": "decision1",
            "decision_format": "vllm-sr-decision",
            "format_version": 1,
            "runtime_family": "vela-encoder",
            "model_config": "native/decision_config.json",
            "backbone": {"config": "native/encoder/config.json", "weights": [BACKBONE]},
            "tokenizer": {"json": "native/tokenizer/tokenizer.json"},
            "decision_weights": FILES,
        }
        head = {"head_layers": 2, "head_heads": self.settings["num_attention_heads"]}
        own = {"arm": "all22", "training_arm": "S22", "type_order": TYPES, "head": head}
        for file, settings in [
            ("config", file_map),
            ("native/decision_config", own),
            ("native/encoder/config", self.settings),
        ]:
            (folder / f"{file}.json").write_text(json.dumps(settings, indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Decision":
        model = cls(json.loads((folder / "native/encoder/config.json").read_text()))
        for file, tensors in model.files().items():
            stored = load_file(folder / file)
            for name, tensor in tensors.items():
                tensor.copy_(stored[name])
        return model


def row(tokenizer: Any, state: Any, question: dict[str, Any]) -> tuple[list[int], list[int]]:
    """A question's tokens, and the positions of its markers."""

    def text(content: Any) -> str:
        compact = json.dumps(content, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
        return content if isinstance(content, str) else compact

    def ids(piece: str) -> list[int]:
        return [*tokenizer(piece, add_special_tokens=False).input_ids, tokenizer.eos_token_id]

    kind, criteria = question["type"], question.get("criteria") or {}
    if kind == "choice":
        candidates = [name if about is None else f"{name}: {text(about)}" for name, about in criteria.items()]
    elif kind == "score":
        candidates = [f"level {level}: {text(about)}" for level, about in enumerate(criteria)]
    else:
        candidates = [text(criteria.get(name) or usual) for name, usual in TRUTH.items()]
    tokens, markers = [tokenizer.bos_token_id, *ids(f"{kind} question: {text(question['instructions'])}")], []
    for candidate in candidates:
        markers.append(len(tokens))
        tokens += [tokenizer.mask_token_id, *ids(candidate)]
    return tokens + ids(text(state)), markers
