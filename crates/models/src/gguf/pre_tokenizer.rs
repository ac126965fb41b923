//! How text is cut into words before merging. A GGUF file holds only llama.cpp's name for that.

use serde_json::{Value, json};

use crate::Result;
use crate::json::Settings;

const SUPPORTED: &str = "a model with the tokenizer of Llama, Mistral, Qwen or SmolLM, or its safetensors checkpoint";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Split {
    SentencePiece,
    Llama3,
    Qwen2,
    SmolLm,
    Tekken,
}

#[derive(Debug, Clone, Copy)]
pub struct PreTokenizer {
    pub split: Split,
    /// Whether a word that is in the vocabulary is one token, whatever the merges would make of it.
    pub ignores_merges: bool,
    pub adds_bos: bool,
    pub normalizes_nfc: bool,
    adds_space_prefix: bool,
}

impl PreTokenizer {
    pub fn read(settings: &Settings) -> Result<Self> {
        let name = settings.get("tokenizer.ggml.pre")?.unwrap_or("default");
        let (split, ignores_merges) = match settings.require("tokenizer.ggml.model")? {
            "llama" => (Split::SentencePiece, false),
            "gpt2" => match name {
                "default" => return Err(settings.unsupported("a BPE tokenizer without a name", "a newer conversion")),
                "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "falcon-h1" | "midm-2.0" | "jina-v5-nano"
                | "lfm2" => (Split::Llama3, true),
                "smaug-bpe" | "dbrx" => (Split::Llama3, false),
                "qwen2" | "deepseek-r1-qwen" | "kormo" | "f2llmv2" | "domyn-edge" | "megrez" | "stablelm2"
                | "hunyuan" | "solar-open" => (Split::Qwen2, false),
                "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" | "mellum2" => {
                    (Split::SmolLm, false)
                }
                "tekken" | "pixtral" => (Split::Tekken, true),
                _ => return Err(settings.unsupported("tokenizer.ggml.pre", SUPPORTED)),
            },
            _ => return Err(settings.unsupported("tokenizer.ggml.model", SUPPORTED)),
        };
        refuse_unimplemented(settings, split)?;
        // In llama.cpp, the byte-level tokenizers that ignore merges are also those that add BOS by default.
        let adds_bos = split == Split::SentencePiece || ignores_merges;
        // Qwen's files from before the key existed do not say that their tokenizer normalizes.
        let is_qwen = split == Split::Qwen2 && matches!(name, "qwen2" | "deepseek-r1-qwen");
        Ok(Self {
            split,
            ignores_merges,
            adds_bos: settings.get("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos),
            normalizes_nfc: settings.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(is_qwen),
            adds_space_prefix: settings.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
        })
    }

    /// The pre-tokenizer and the decoder, as the family's own `tokenizer.json` has them.
    pub fn stages(self) -> (Value, Value) {
        const WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
        const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        let split = |words: &str, number: &str, after_signs: &str| {
            let pattern = format!(r"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+");
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
        };
        let first = match self.split {
            Split::Llama3 => split(WORDS, r"\p{N}{1,3}", r"\r\n"),
            Split::Qwen2 => split(WORDS, r"\p{N}", r"\r\n"),
            Split::Tekken => {
                let lead = r"[^\r\n\p{L}\p{N}]?";
                split(&format!("{lead}{UPPER}*{LOWER}+|{lead}{UPPER}+{LOWER}*"), r"\p{N}", r"\r\n/")
            }
            Split::SmolLm => json!({"type": "Digits", "individual_digits": true}),
            Split::SentencePiece => {
                // A space is added only where there is none, which suits the templates of both Llama 2 and Mistral.
                let scheme = if self.adds_space_prefix { "always" } else { "never" };
                let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
                return (spaces.clone(), json!({"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spaces]}));
            }
        };
        let use_regex = self.split == Split::SmolLm;
        let bytes =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
        (json!({"type": "Sequence", "pretokenizers": [first, bytes]}), bytes)
    }
}

fn refuse_unimplemented(settings: &Settings, split: Split) -> Result<()> {
    for key in ["tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"] {
        if settings.get(key)? == Some(true) {
            return Err(settings.unsupported(key, SUPPORTED));
        }
    }
    let scheme = "tokenizer.ggml.metaspace.prepend_scheme";
    if split != Split::SentencePiece && !matches!(settings.get(scheme)?, None | Some("never")) {
        return Err(settings.unsupported(scheme, SUPPORTED));
    }
    Ok(())
}
