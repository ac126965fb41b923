//! How text is cut into words before merging. A GGUF file holds only llama.cpp's name for that.

use serde_json::{Value, json};

use crate::Result;
use crate::json::Settings;

const SUPPORTED: &str = "a model of a supported family, or its safetensors checkpoint";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Split {
    /// Text is not cut. Spaces become `▁`, and a character that the vocabulary lacks becomes its bytes.
    SentencePiece,
    Gpt2,
    Gpt4o,
    Llama3,
    Qwen2,
    /// The same, but combining marks stay with their letters.
    Qwen35,
    SmolLm,
    Tekken,
    /// The same, with digits in groups of three from the right.
    TekkenThousands,
}

#[derive(Debug, Clone, Copy)]
pub struct PreTokenizer {
    pub split: Split,
    /// Whether a word that is in the vocabulary is one token, whatever the merges would make of it.
    pub ignores_merges: bool,
    /// Whether the merges follow from the tokens' scores instead of being listed.
    pub merges_by_score: bool,
    /// Converters give some tokens of these two vocabularies the wrong type.
    pub is_gemma3: bool,
    pub is_gemma4: bool,
    is_phi: bool,
    pub adds_bos: bool,
    pub normalizes_nfc: bool,
    adds_space_prefix: bool,
}

impl PreTokenizer {
    /// `usual_name` stands in if the file names none.
    pub fn read(settings: &Settings, usual_name: &str) -> Result<Self> {
        let name = settings.get("tokenizer.ggml.pre")?.filter(|&name| name != "default").unwrap_or(usual_name);
        let (model, architecture) = (settings.require("tokenizer.ggml.model")?, settings.get("general.architecture")?);
        let (split, ignores_merges) = match model {
            "llama" | "gemma4" => (Split::SentencePiece, false),
            "gpt2" => match name {
                "gemma4" => (Split::SentencePiece, false),
                "default" => return Err(settings.unsupported("a BPE tokenizer without a name", "a newer conversion")),
                // The converter names a tokenizer by its tokens for one sample. These two get the name of another,
                // from which their tokenizer.json differs on other texts.
                "smaug-bpe" if architecture == Some("smollm3") => (Split::Llama3, true),
                "refact" if matches!(architecture, Some("granite" | "granitemoe")) => (Split::Gpt2, false),
                "gpt-2" | "phi-2" => (Split::Gpt2, false),
                "gpt-4o" | "llama4" => (Split::Gpt4o, true),
                "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "falcon-h1" | "midm-2.0" | "jina-v5-nano"
                | "lfm2" => (Split::Llama3, true),
                "smaug-bpe" | "dbrx" => (Split::Llama3, false),
                "qwen2" | "deepseek-r1-qwen" | "kormo" | "f2llmv2" | "domyn-edge" | "megrez" | "stablelm2"
                | "hunyuan" | "solar-open" => (Split::Qwen2, false),
                "qwen35" => (Split::Qwen35, false),
                "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" | "mellum2" => {
                    (Split::SmolLm, false)
                }
                "tekken" | "pixtral" => (Split::Tekken, true),
                "tekken-num3" => (Split::TekkenThousands, true),
                _ => return Err(settings.unsupported("tokenizer.ggml.pre", SUPPORTED)),
            },
            _ => return Err(settings.unsupported("tokenizer.ggml.model", SUPPORTED)),
        };
        refuse_unimplemented(settings, split)?;
        // What llama.cpp does if the file does not say.
        let adds_bos = match split {
            Split::SentencePiece | Split::Tekken | Split::TekkenThousands => true,
            Split::Llama3 => !matches!(name, "smaug-bpe" | "dbrx"),
            Split::Gpt2 | Split::Gpt4o | Split::Qwen2 | Split::Qwen35 | Split::SmolLm => false,
        };
        let is_pieces = split == Split::SentencePiece;
        // Ollama calls both `llama`, and lists their merges. Its scores for Gemma 4 are only the tokens' ids.
        let (is_gemma3, is_gemma4) = (is_pieces && name == "gemma3", is_pieces && [model, name].contains(&"gemma4"));
        let lists_merges = is_gemma4 || (is_gemma3 && settings.mentions("tokenizer.ggml.merges"));
        // Qwen's files from before the key existed do not say that their tokenizer normalizes.
        let is_qwen = !is_pieces && matches!(name, "qwen2" | "deepseek-r1-qwen" | "qwen35");
        Ok(Self {
            split,
            ignores_merges,
            merges_by_score: is_pieces && !lists_merges,
            is_gemma3,
            is_gemma4,
            is_phi: architecture == Some("phi3"),
            // Gemma 4 needs its BOS, although its first files say otherwise.
            adds_bos: is_gemma4 || settings.get("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos),
            normalizes_nfc: settings.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(is_qwen),
            adds_space_prefix: settings.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(!is_gemma3 && !is_gemma4),
        })
    }

    /// Whether an added token takes the blank space before it, and that after it. The file does not say that Phi's do.
    pub fn strips(self, added_token: &str) -> (bool, bool) {
        let strips_right = self.is_phi && !["<unk>", "<s>", "<|endoftext|>"].contains(&added_token);
        (strips_right && added_token.starts_with("<|im_"), strips_right)
    }

    /// The pre-tokenizer and the decoder, as the family's own `tokenizer.json` has them.
    pub fn stages(self) -> (Value, Value) {
        const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
        const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        let letters = if self.split == Split::Qwen35 { r"\p{L}\p{M}" } else { r"\p{L}" };
        let split = |words: &str, number: &str, after_signs: &str| {
            let pattern =
                format!(r"{words}|{number}| ?[^\s{letters}\p{{N}}]+[{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+");
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
        };
        let words = format!(r"{CONTRACTION}|{LEAD}[{letters}]+");
        let cased_words = |ending: &str| format!("{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}");
        let first = match self.split {
            Split::Gpt2 => None,
            Split::Gpt4o => Some(split(&cased_words(&format!("{CONTRACTION}?")), r"\p{N}{1,3}", r"\r\n/")),
            Split::Llama3 => Some(split(&words, r"\p{N}{1,3}", r"\r\n")),
            Split::Qwen2 | Split::Qwen35 => Some(split(&words, r"\p{N}", r"\r\n")),
            Split::Tekken => Some(split(&cased_words(""), r"\p{N}", r"\r\n/")),
            Split::TekkenThousands => {
                Some(split(&cased_words(""), r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}", r"\r\n/"))
            }
            Split::SmolLm => Some(json!({"type": "Digits", "individual_digits": true})),
            Split::SentencePiece => {
                // A space is added only where there is none, which suits the templates of both Llama 2 and Mistral.
                let scheme = if self.adds_space_prefix { "always" } else { "never" };
                let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
                return (spaces.clone(), json!({"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spaces]}));
            }
        };
        let use_regex = matches!(self.split, Split::Gpt2 | Split::SmolLm);
        let bytes =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
        let stages: Vec<&Value> = first.iter().chain([&bytes]).collect();
        (json!({"type": "Sequence", "pretokenizers": stages}), bytes)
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
