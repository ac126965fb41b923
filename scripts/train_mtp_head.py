"""Briefly trains the multi-token head of a tiny Qwen3.5 checkpoint to agree with the checkpoint's own logits.

A random head is almost never right, and then no test sees a draft accepted.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import Qwen3_5ForConditionalGeneration
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

TEXTS, BATCH, STEPS, DEPTH = 256, 8, 1200, 2


class Head(torch.nn.Module):
    """Its tensors have the names that they have under `mtp.` in a checkpoint."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([Qwen3_5DecoderLayer(config, config.layer_types.index("full_attention"))])
        self.norm = Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.pre_fc_norm_embedding = Qwen3_5RMSNorm(width, config.rms_norm_eps)
        self.pre_fc_norm_hidden = Qwen3_5RMSNorm(width, config.rms_norm_eps)

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor, rotary: Any) -> torch.Tensor:
        """Each token meets the hidden state of the one before."""
        before = torch.nn.functional.pad(hidden, (0, 0, 1, -1))
        joined = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(before)], -1))
        angles = rotary(joined, torch.arange(joined.shape[1]).expand(3, 1, -1))
        normed: torch.Tensor = self.norm(self.layers[0](joined, angles))
        return normed


def train(folder: Path, text: list[int]) -> dict[str, torch.Tensor]:
    """Each batch has `text` and some random ones. Returns the head's tensors in bf16."""
    torch.manual_seed(0)
    model: Any = Qwen3_5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    target = model.model.language_model
    texts = torch.cat([torch.tensor([text]), torch.randint(target.config.vocab_size, (TEXTS, len(text)))])
    embedded, hidden = (
        target.embed_tokens(texts),
        torch.cat([target(some).last_hidden_state for some in texts.split(32)]),
    )

    head, stored = Head(target.config), load_file(folder / "model.safetensors")
    head.load_state_dict({name: stored[f"mtp.{name}"] for name in head.state_dict()})
    optimizer = torch.optim.Adam(head.parameters(), lr=5e-3)
    for _ in range(STEPS):
        chosen = torch.randint(1, len(texts), (BATCH,))
        chosen[:2] = 0
        guessed, wanted, losses = hidden[chosen], model.lm_head(hidden[chosen]).softmax(-1), []
        # Later tokens of a draft come from the head's own hidden states.
        for _ in range(DEPTH):
            guessed = head(embedded[chosen], guessed, target.rotary_emb)
            losses.append(torch.nn.functional.cross_entropy(model.lm_head(guessed).flatten(0, 1), wanted.flatten(0, 1)))
        optimizer.zero_grad()
        torch.autograd.backward(losses)
        optimizer.step()
    return {f"mtp.{name}": tensor.bfloat16() for name, tensor in head.state_dict().items()}
