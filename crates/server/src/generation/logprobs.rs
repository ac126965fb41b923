//! Log-probabilities in the two shapes that OpenAI gives them.

use rekindle_engine::Logprobs;
use rekindle_models::Tokenizer;
use serde::{Serialize, Serializer};

/// What OpenAI reports for a token that cannot occur. JSON has no infinity.
const IMPOSSIBLE: f64 = -9999.0;

#[derive(Default, Serialize)]
pub struct ChatLogprobs {
    content: Vec<Chosen>,
    refusal: (),
}

#[derive(Serialize)]
struct Chosen {
    #[serde(flatten)]
    token: Scored,
    top_logprobs: Vec<Scored>,
}

#[derive(Serialize)]
struct Scored {
    token: String,
    logprob: f64,
    bytes: Vec<u8>,
}

impl ChatLogprobs {
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, logprobs: &Logprobs) {
        let scored = |&(token, logprob): &(u32, f32)| {
            let bytes = tokenizer.token_bytes(token);
            Scored { token: spelling(bytes), logprob: number(logprob), bytes: bytes.to_vec() }
        };
        let top_logprobs = logprobs.top.iter().map(scored).collect();
        self.content.push(Chosen { token: scored(&(token, logprobs.chosen)), top_logprobs });
    }
}

#[derive(Default, Serialize)]
pub struct TextLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Ranking>>,
    text_offset: Vec<usize>,
}

/// An object from spelling to log-probability, likeliest first.
struct Ranking(Vec<(String, f64)>);

impl Serialize for Ranking {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(spelling, logprob)| (spelling, logprob)))
    }
}

impl TextLogprobs {
    /// The first token of a prompt has no `logprobs`.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32, logprobs: Option<&Logprobs>, offset: usize) {
        self.tokens.push(spelling(tokenizer.token_bytes(token)));
        self.token_logprobs.push(logprobs.map(|logprobs| number(logprobs.chosen)));
        self.text_offset.push(offset);
        self.top_logprobs.push(logprobs.map(|logprobs| {
            let mut ranking: Vec<(String, f64)> = Vec::new();
            for &(token, logprob) in logprobs.top.iter().chain(&[(token, logprobs.chosen)]) {
                let spelling = spelling(tokenizer.token_bytes(token));
                if ranking.iter().all(|(likelier, _)| *likelier != spelling) {
                    ranking.push((spelling, number(logprob)));
                }
            }
            Ranking(ranking)
        }));
    }
}

/// A token that is part of a character is written in escapes, so that different ones stay different.
fn spelling(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}")),
    }
}

/// Widened, so that a client that reads doubles gets exactly the value that the engine computed.
fn number(logprob: f32) -> f64 {
    if logprob.is_finite() { logprob.into() } else { IMPOSSIBLE }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_impossible_token_gets_a_number() {
        assert_eq!(serde_json::to_string(&number(f32::NEG_INFINITY)).unwrap(), "-9999.0");
    }

    proptest! {
        #[test]
        fn every_bit_survives_json(logprob in f32::MIN..=0.0) {
            let read: f64 = serde_json::to_string(&number(logprob)).unwrap().parse().unwrap();
            prop_assert_eq!(read.to_bits(), f64::from(logprob).to_bits());
        }
    }
}
