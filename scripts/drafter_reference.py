"""Builds drafters with the `speculators` package, and drafts with them as that package computes."""

from typing import Any

import torch
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashSpeculatorConfig
from speculators.models.dflash.core import DFlashDraftModel
from speculators.models.dspark.config import DSparkSpeculatorConfig
from speculators.models.dspark.core import DSparkDraftModel
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import Qwen3Config


def build(kind: str, target: Any, layers: dict[str, Any], vocabulary: torch.Tensor | None = None, **fields: Any) -> Any:
    """A drafter for `target`. `vocabulary` lists the tokens that it may draft, rising, if it is not to know them all."""
    size = target.config.vocab_size
    backbone = Qwen3Config(vocab_size=size, hidden_size=target.config.hidden_size, **layers)
    backbone._attn_implementation = "eager"
    kinds = {"dflash": (DFlashSpeculatorConfig, DFlashDraftModel), "dspark": (DSparkSpeculatorConfig, DSparkDraftModel)}
    config_class, model_class = kinds[kind]
    proposals = [GreedyTokenProposalConfig(speculative_tokens=fields["block_size"] - (kind == "dflash"))]
    verifier = VerifierConfig(name_or_path=None, architectures=target.config.architectures)
    config = config_class(
        transformer_layer_config=backbone,
        draft_vocab_size=size if vocabulary is None else len(vocabulary),
        speculators_config=SpeculatorsConfig(
            algorithm=kind, proposal_methods=proposals, default_proposal_method="greedy", verifier=verifier
        ),
        **fields,
    )
    drafter = model_class(config)
    tokens = torch.arange(size) if vocabulary is None else vocabulary
    drafter.load_vocab_mappings(torch.isin(torch.arange(size), tokens), tokens - torch.arange(len(tokens)))
    drafter.embed_tokens.weight.data = target.get_input_embeddings().weight.data.clone()
    for head in [drafter.lm_head, drafter.verifier_lm_head]:
        head.weight.data = target.get_output_embeddings().weight.data[tokens].clone()
    return drafter


@torch.no_grad()
def features(drafter: Any, target: Any, tokens: torch.Tensor) -> torch.Tensor:
    states = target.model(tokens[None], output_hidden_states=True).hidden_states
    return torch.cat([states[layer] for layer in drafter.target_layer_ids], dim=-1)


def blocks(
    drafter: Any, tokens: torch.Tensor, states: torch.Tensor, anchors: range
) -> tuple[torch.Tensor, torch.Tensor]:
    """The hidden states and the logits of a block at each anchor. A whole block of tokens must follow the last."""
    chosen = torch.zeros(1, len(tokens))
    chosen[0, anchors.start : anchors.stop] = 1
    # The teacher's states serve only the package's own loss.
    teacher, documents = torch.zeros(1, len(tokens), drafter.hidden_size), torch.zeros_like(tokens[None])
    hidden, logits, *_ = drafter._backbone_forward(
        states, tokens[None], chosen, teacher, documents, max_anchors=len(anchors)
    )
    shape = (len(anchors), drafter.block_size, -1)
    return hidden.view(shape), logits.view(shape)


def chain(drafter: Any, anchor: int, hidden: torch.Tensor, logits: torch.Tensor) -> tuple[list[int], list[float]]:
    """The greedy tokens of one block, and their confidences if it has a head for those."""
    tokens, confidences = [anchor], []
    markov, confidence = getattr(drafter, "markov_head", None), getattr(drafter, "confidence_head", None)
    for row in range(0 if drafter.config.sample_from_anchor else 1, drafter.block_size):
        scores, inputs = logits[row], hidden[row]
        if markov is not None:
            previous = torch.tensor([[tokens[-1]]])
            scores = scores + markov.block_bias(prev_token_ids=previous, hidden_states=inputs[None, None])[0, 0]
            if drafter.config.confidence_head_with_markov:
                inputs = torch.cat([inputs, markov.prev_embeddings(previous)[0, 0]])
        if confidence is not None:
            confidences.append(float(confidence(inputs).sigmoid()))
        column = int(scores.argmax())
        tokens.append(column + (0 if drafter.d2t is None else int(drafter.d2t[column])))
    return tokens[1:], confidences
