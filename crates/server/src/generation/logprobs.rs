//! Log-probabilities in the two shapes that OpenAI gives them, and in vLLM's for a prompt.

use rekindle_engine::Logprobs;
use rekindle_models::Tokenizer;
use serde::{Serialize, Serializer};

/// What OpenAI reports for a token that cannot occur. JSON has no infinity.
const IMPOSSIBLE: f64 = -9999.0;

/// How tokens are written beside their log-probabilities.
#[derive(Clone)]
pub struct Speller {
    pub tokenizer: Tokenizer,
    /// vLLM's `return_tokens_as_token_ids`.
    pub as_ids: bool,
}

impl Speller {
    /// A token that is part of a character is written in escapes, so that different ones stay different.
    fn spell(&self, token: u32) -> String {
        let bytes = self.tokenizer.token_bytes(token);
        match str::from_utf8(bytes) {
            _ if self.as_ids => format!("token_id:{token}"),
            Ok(text) => text.to_owned(),
            Err(_) => bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}")),
        }
    }
}

#[derive(Serialize)]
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
    /// `None` if there are no `tokens`.
    pub fn of(tokens: &[(u32, Logprobs)], speller: &Speller) -> Option<Self> {
        let scored = |&(token, logprob): &(u32, f32)| Scored {
            token: speller.spell(token),
            logprob: number(logprob),
            bytes: speller.tokenizer.token_bytes(token).to_vec(),
        };
        let chosen = |(token, logprobs): &(u32, Logprobs)| Chosen {
            token: scored(&(*token, logprobs.chosen)),
            top_logprobs: logprobs.top.iter().map(scored).collect(),
        };
        (!tokens.is_empty()).then(|| Self { content: tokens.iter().map(chosen).collect(), refusal: () })
    }
}

#[derive(Default, Serialize)]
pub struct TextLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<OrderedMap<String, f64>>>,
    text_offset: Vec<usize>,
}

/// A JSON object whose keys stay in order, and in which a key that comes again is left out.
pub struct OrderedMap<K, V>(Vec<(K, V)>);

impl<K: PartialEq, V> FromIterator<(K, V)> for OrderedMap<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut unique: Vec<(K, V)> = Vec::new();
        for (key, value) in entries {
            if unique.iter().all(|(earlier, _)| *earlier != key) {
                unique.push((key, value));
            }
        }
        Self(unique)
    }
}

impl<K: Serialize, V: Serialize> Serialize for OrderedMap<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl TextLogprobs {
    /// Adds a token with its `top` likeliest alternatives. The first token of a prompt has no `logprobs`.
    pub fn push(&mut self, speller: &Speller, token: u32, logprobs: Option<&Logprobs>, top: usize, offset: usize) {
        self.tokens.push(speller.spell(token));
        self.token_logprobs.push(logprobs.map(|logprobs| number(logprobs.chosen)));
        self.text_offset.push(offset);
        self.top_logprobs.push(logprobs.map(|logprobs| {
            let listed = logprobs.top.iter().take(top).copied().chain([(token, logprobs.chosen)]);
            listed.map(|(token, logprob)| (speller.spell(token), number(logprob))).collect()
        }));
    }
}

/// vLLM's `prompt_logprobs`: for each token but the first, itself and the likeliest ones by their ids.
pub type PromptLogprobs = Vec<Option<OrderedMap<u32, Ranked>>>;

#[derive(Serialize)]
pub struct Ranked {
    logprob: f64,
    rank: Option<usize>,
    decoded_token: String,
}

pub fn prompt_logprobs(tokens: &[u32], scores: &[Logprobs], top: usize, speller: &Speller) -> PromptLogprobs {
    let position = |(&token, score): (&u32, &Logprobs)| {
        let ranked = |token, logprob, rank| {
            let decoded_token = String::from_utf8_lossy(speller.tokenizer.token_bytes(token)).into_owned();
            (token, Ranked { logprob: number(logprob), rank, decoded_token })
        };
        let likeliest =
            score.top.iter().take(top).zip(1..).map(|(&(token, logprob), rank)| ranked(token, logprob, Some(rank)));
        Some([ranked(token, score.chosen, score.rank)].into_iter().chain(likeliest).collect())
    };
    [None].into_iter().chain(tokens[1..].iter().zip(scores).map(position)).collect()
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
