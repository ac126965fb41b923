//! The tokens that end a reply, besides those that a checkpoint names by id.

/// The tokens at which llama.cpp ends a turn, by their spellings. A GGUF file names only some of its own.
pub(crate) const END_OF_TURN: [&str; 21] = [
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
    "<end_of_utterance>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "<｜end▁of▁sentence｜>",
];

/// The tokens with which a code model ends an infill by padding it, or by going on to another repository or file.
/// Each kind has llama.cpp's name, under which a GGUF file may give its id, and the spellings that llama.cpp knows.
pub(crate) const END_OF_INFILL: [(&str, &[&str]); 3] = [
    ("fim_pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", &["<|file_sep|>", "<|plamo:file_separator|>"]),
];
