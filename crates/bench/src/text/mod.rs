//! Natural text for prompts, as tokens of whatever model is measured.

use anyhow::{Result, ensure};
use rekindle_engine::Model;
use rekindle_models::Tokenizer;

/// One to a line.
pub(crate) const PASSAGES: &str = include_str!("passages.txt");

pub(crate) const QUESTIONS: [&str; 7] = [
    "\n\nIn one sentence, this text says that",
    "\n\nQuestion: Which numbers are mentioned?\nAnswer:",
    "\n\nA good title would be",
    "\n\nWhat happened next? Nobody expected that",
    "\n\nEn français, on dirait plutôt :",
    "\n\nThree things to remember:\n1.",
    "\n\nThe same facts as JSON: {\"",
];

/// A prompt whose continuation any trained model is sure of.
pub(crate) const PREDICTABLE: &str = "The days of the week are Monday, Tuesday, Wednesday,";

pub(crate) fn encode(model: &Model, text: &str) -> Result<Vec<u32>> {
    let tokens = model.tokenizer.encode_text(text)?;
    ensure!(!tokens.is_empty(), "the tokenizer of {} gives no tokens for English text", model.name);
    Ok(tokens)
}

/// A few passages on unrelated subjects.
pub(crate) struct Passages {
    tokens: Vec<u32>,
    /// Where prompts start: at first, where each passage does.
    starts: Vec<usize>,
}

impl Passages {
    pub fn new(model: &Model) -> Result<Self> {
        let (mut tokens, mut starts) = (Vec::new(), Vec::new());
        for passage in PASSAGES.lines().filter(|line| !line.is_empty()) {
            starts.push(tokens.len());
            tokens.extend(encode(model, &format!("{passage}\n\n"))?);
        }
        Ok(Self { tokens, starts })
    }

    /// With 256 starts, of which any first few are spread over the whole text.
    pub fn with_many_starts(self) -> Self {
        let start = |index: u8| usize::from(index.reverse_bits()) * self.tokens.len() / 256;
        Self { starts: (0..=u8::MAX).map(start).collect(), ..self }
    }

    /// The number of prompts with different starts. Beyond it, [`prompt`](Self::prompt) repeats them.
    pub fn count(&self) -> usize {
        self.starts.len()
    }

    /// `length` tokens, from the start of this `index` and round and round through all passages.
    pub fn prompt(&self, index: usize, length: usize) -> Vec<u32> {
        self.tokens.iter().cycle().skip(self.starts[index % self.count()]).take(length).copied().collect()
    }
}

/// The text of `tokens` as a completion shows it, without special tokens.
pub(crate) fn spell(tokenizer: &Tokenizer, tokens: &[u32]) -> String {
    let shown = tokens.iter().filter(|&&token| !tokenizer.is_special(token));
    let bytes: Vec<u8> = shown.flat_map(|&token| tokenizer.token_bytes(token)).copied().collect();
    String::from_utf8_lossy(&bytes).into_owned()
}
