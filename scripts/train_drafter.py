"""Trains a small DSpark drafter on a model's own replies, and measures its acceptance length in the reference code.

Needs `pip install speculators==0.9.0`. With the defaults it takes a few minutes on a CPU. The drafter is a check of
the engine, and far too weak to be of use.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import drafter_reference as reference
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

TOPICS = """bees volcanoes chess libraries sleep bridges coffee rivers music taxes gardening trains memory deserts
recycling football bread maps vaccines poetry batteries whales elections glaciers photography friendship cheese
satellites forests money languages clocks""".split()  # noqa: SIM905
TASKS = [
    "Tell me about {}.",
    "Why do people care about {}?",
    "Write a short story about {}.",
    "What should a beginner know about {}?",
    "Give three facts about {}.",
    "How has {} changed over time?",
]
HELD_OUT_TOPICS = 4
BLOCK = 4
VOCABULARY = 4096
BATCH = 64


@torch.no_grad()
def reply(target: Any, prompts: list[list[int]], count: int) -> list[torch.Tensor]:
    """Each prompt and `count` greedy tokens, stop tokens or not."""
    longest = max(map(len, prompts))
    tokens = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    whole = target.generate(
        tokens, attention_mask=mask, max_new_tokens=count, do_sample=False, eos_token_id=[], pad_token_id=0
    )
    return [row[longest - len(prompt) :] for row, prompt in zip(whole, prompts, strict=True)]


def loss_of(
    drafter: Any, tokens: torch.Tensor, states: torch.Tensor, first: int, columns: torch.Tensor
) -> torch.Tensor:
    anchors = range(first, len(tokens) - BLOCK)
    hidden, logits = reference.blocks(drafter, tokens, states, anchors)
    places = torch.tensor(anchors)[:, None] + torch.arange(BLOCK)
    previous, labels = tokens[places], columns[tokens[places + 1]]
    logits = logits + drafter.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
    errors = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none", ignore_index=-1).view_as(labels)
    confidence = drafter.confidence_head(torch.cat([hidden, drafter.markov_head.prev_embeddings(previous)], dim=-1))
    doubts = F.binary_cross_entropy_with_logits(confidence, (logits.argmax(-1) == labels).float(), reduction="none")
    return ((errors + doubts) * torch.exp(-torch.arange(BLOCK) / 4)).mean()


def train(
    drafter: Any, examples: list[tuple[torch.Tensor, torch.Tensor, int]], vocabulary: torch.Tensor, epochs: int
) -> None:
    columns = torch.full((drafter.verifier_vocab_size,), -1)
    columns[vocabulary] = torch.arange(len(vocabulary))
    weights = [weight for weight in drafter.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=epochs * len(examples), pct_start=0.05)
    for epoch in range(epochs):
        total = 0.0
        for example in random.sample(examples, len(examples)):
            loss = loss_of(drafter, *example, columns)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            total += loss.item()
        print(f"epoch {epoch + 1}: loss {total / len(examples):.3f}", flush=True)


@torch.no_grad()
def acceptance_length(drafter: Any, target: Any, prompts: list[list[int]], count: int) -> float:
    """The tokens that a round yields in greedy replies of `count` tokens, if it verifies all that could be used."""
    rounds = accepted = 0
    for prompt, tokens in zip(prompts, reply(target, prompts, count + BLOCK), strict=True):
        anchors = range(len(prompt), len(prompt) + count - 2)
        hidden, logits = reference.blocks(drafter, tokens, reference.features(drafter, target, tokens), anchors)
        anchor = anchors.start
        while anchor in anchors:
            draft, _ = reference.chain(
                drafter, int(tokens[anchor]), hidden[anchor - len(prompt)], logits[anchor - len(prompt)]
            )
            right = [token == tokens[anchor + 1 + index] for index, token in enumerate(draft[: anchors.stop - anchor])]
            run = [*right, False].index(False)
            rounds, accepted, anchor = rounds + 1, accepted + run, anchor + run + 1
    return 1 + accepted / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the drafter and acceptance.json")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=96, help="in each reply")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)

    tokenizer = AutoTokenizer.from_pretrained(args.target)
    target = AutoModelForCausalLM.from_pretrained(args.target, dtype=torch.float32)
    questions = [[{"role": "user", "content": task.format(topic)}] for topic in TOPICS for task in TASKS]
    prompts = tokenizer.apply_chat_template(questions, add_generation_prompt=True, return_dict=False)
    held_out, prompts = prompts[: HELD_OUT_TOPICS * len(TASKS)], prompts[HELD_OUT_TOPICS * len(TASKS) :]
    texts = [
        text
        for start in range(0, len(prompts), BATCH)
        for text in reply(target, prompts[start : start + BATCH], args.tokens)
    ]
    counts = torch.cat(texts).bincount(minlength=target.config.vocab_size)
    vocabulary = counts.argsort(descending=True, stable=True)[:VOCABULARY].sort().values

    config, depth = target.config, target.config.num_hidden_layers
    layers = {"num_hidden_layers": 1, "intermediate_size": config.hidden_size, "head_dim": config.head_dim}
    layers |= {key: getattr(config, key) for key in ["num_attention_heads", "num_key_value_heads"]}
    own = {
        "block_size": BLOCK,
        "mask_token_id": 0,
        "markov_rank": 32,
        "aux_hidden_state_layer_ids": [depth // 2, depth - 1],
    }
    drafter = reference.build("dspark", target, layers, vocabulary, **own)
    examples = [
        (text, reference.features(drafter, target, text), len(prompt))
        for text, prompt in zip(texts, prompts, strict=True)
    ]
    train(drafter, examples, vocabulary, args.epochs)

    drafter.eval().save_pretrained(args.folder)
    length = acceptance_length(drafter, target, held_out, args.tokens)
    print(f"acceptance length on {len(held_out)} prompts about other topics: {length:.3f}")
    result = {"target": args.target, "prompts": held_out, "tokens": args.tokens, "acceptance_length": length}
    (args.folder / "acceptance.json").write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main()
