"""Tiny tokenizers with the pipelines of Llama 3, Qwen, Mistral and Gemma, trained on the project's licence."""

import json
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast

CORPUS = [" ".join((Path(__file__).parent.parent / "LICENSE").read_text(encoding="utf-8").split())]


def byte_level(size: int, digits: str, marks: bool = False) -> Tokenizer:
    """`digits` is the pattern of a number's pieces, in which Llama 3 and Qwen differ. `marks` keeps accents in words."""
    letter, mark = (r"[\p{L}\p{M}]", r"\p{M}") if marks else (r"\p{L}", "")
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|{digits}|"
    rest = rf" ?[^\s\p{{L}}{mark}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words + rest), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False))
    return tokenizer


def start_with(tokenizer: Tokenizer, bos: str) -> None:
    special_tokens = [(bos, tokenizer.token_to_id(bos))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=special_tokens)


def llama() -> PreTrainedTokenizerFast:
    tokenizer = byte_level(505, r"\p{N}{1,3}")
    names = ["begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag"]
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    start_with(tokenizer, "<|begin_of_text|>")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>")


def qwen(tags: list[str], marks: bool = False) -> PreTrainedTokenizerFast:
    """As in Qwen, `tags` are added tokens that are not special, and the embedding has rows to spare."""
    tokenizer = byte_level(496, r"\p{N}", marks)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(f"<{slash}{tag}>", normalized=False) for tag in tags for slash in ("", "/")])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>")


def byte_fallback(specials: list[str]) -> Tokenizer:
    """Pieces that mark a space with "▁", and bytes for what the vocabulary lacks."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = specials + [f"<0x{byte:02X}>" for byte in range(256)]
    trained.train_from_iterator(CORPUS, BpeTrainer(vocab_size=512, special_tokens=reserved, show_progress=False))
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    return Tokenizer(models.BPE(trained.get_vocab(), merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))


def mistral() -> PreTrainedTokenizerFast:
    """As in SentencePiece, a space goes before the text."""
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    tokenizer = byte_fallback(specials)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.add_special_tokens(specials)
    start_with(tokenizer, "<s>")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def gemma() -> PreTrainedTokenizerFast:
    """No space goes before the text, and the text is not split into words."""
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>"]
    tokenizer = byte_fallback(specials)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(specials)
    start_with(tokenizer, "<bos>")
    names = {"bos_token": "<bos>", "eos_token": "<turn|>", "unk_token": "<unk>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, extra_special_tokens=["<eos>", "<|turn>"], **names)
