//! The tokens that end a reply, besides those that a checkpoint names by id.

/// The tokens at which llama.cpp ends a turn, by their spellings. A GGUF file names only some of its own.
const END_OF_TURN: [&str; 23] = [
    "</s>",
    "<eos>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|ifm|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<end_of_utterance>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "<｜end▁of▁sentence｜>",
];

/// Those of them that end a turn of gpt-oss, Phi or Gemma, but are not the tokenizer's `eos_token`. Only
/// `generation_config.json` names them, and many copies of these models lack it or have an early version.
pub(crate) const OFTEN_UNNAMED: [&str; 6] =
    ["<|return|>", "<|call|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|tool_response>"];

/// The tokens with which a code model ends an infill by padding it, or by going on to another repository or file.
/// Each kind has llama.cpp's name, under which a GGUF file may give its id, and the spellings that llama.cpp knows.
pub(crate) const END_OF_INFILL: [(&str, &[&str]); 3] = [
    ("fim_pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", &["<|file_sep|>", "<|plamo:file_separator|>"]),
];

/// The spellings that end a turn in a vocabulary, which says whether it `has` a token.
pub(crate) fn end_of_turn(has: impl Fn(&str) -> bool) -> Vec<&'static str> {
    let ends_turn = |spelling: &&str| match *spelling {
        // In the harmony format, it only separates the messages of one reply.
        "<|end|>" => !has("<|return|>") && !has("<|flush|>"),
        // Gemma has a token for each tag of HTML.
        "</s>" => !has("<eos>"),
        _ => true,
    };
    END_OF_TURN.into_iter().filter(ends_turn).collect()
}
