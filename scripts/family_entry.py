"""What an entry of family_table.py or hybrid_table.py can say."""

from dataclasses import dataclass, field
from typing import Any

Config = dict[str, Any]


@dataclass
class Wrapper:
    """A multimodal checkpoint around a text model."""

    config: Config
    # What takes the place of `model.` and of `lm_head.` in the text model's tensor names.
    body: str
    head: str
    # A few tensors of the vision and audio parts.
    others: dict[str, tuple[int, ...]]


@dataclass
class Family:
    model_type: str
    config: Config
    # The name of a tokenizer in make_family_fixtures.py.
    tokenizer: str = "qwen3"
    wrapper: Wrapper | None = None
    quantization: Config | None = None
    # Tensors that published checkpoints hold and the model never reads.
    unused: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The ends of the names of tensors that published checkpoints keep in f32, beside the others in bf16.
    in_f32: tuple[str, ...] = ()
    # Whether the model's experts are published as transformers holds them in memory, in one tensor for all.
    stacked_experts: bool = False
    # Why there is no GGUF file with these weights, if there is none.
    no_gguf: str = ""


@dataclass
class Quantized:
    """A file from llama.cpp's quantizer, made from an entry above with other sizes."""

    family: str
    preset: str
    config: Config = field(default_factory=dict)
    # The types of single tensors, by a part of their names.
    types: dict[str, str] = field(default_factory=dict)
    # Most published files of Qwen3.5 are older than the converter's merging of DeltaNet's input projections.
    unmerged: bool = False


def shape(layers: int, hidden: int, heads: int, kv_heads: int, mlp: int, head_dim: int | None = None) -> Config:
    return {
        "vocab_size": 512,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "max_position_embeddings": 4096,
        # Far above any published value, so that a norm which ignores it fails the check.
        "rms_norm_eps": 0.01,
    } | ({"head_dim": head_dim} if head_dim else {})


TIED = {"tie_word_embeddings": True}
UNTIED = {"tie_word_embeddings": False}
