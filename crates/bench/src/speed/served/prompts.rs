//! The prompts of served work. Every server gets the same ones, and none has seen them before.

use anyhow::{Result, ensure};
use fastrand::Rng;
use rekindle_models::Tokenizer;

use super::work::{Case, Clock, FIRST_TOKEN_PROMPTS};
use crate::text::PASSAGES;

/// A prompt starts with at least so many random tokens, so that it shares no start with another.
const RANDOM_START: usize = 2;
/// It ends in at most so much prose, so that a trained model goes on as it would for a user. More would be a passage
/// that comes again, which drafts would copy.
const PROSE_ENDING: usize = 48;

pub(super) struct Prompts {
    /// Tokens that are plain text by themselves.
    vocabulary: Vec<u32>,
    prose: Vec<u32>,
    /// New in each run of the benchmark, since a peer's server may outlive one.
    seed: u64,
}

/// What makes one request's reply.
pub(super) struct Prompt {
    pub tokens: Vec<u32>,
    /// llama-server's seeds have 32 bits, and its largest means a random one.
    pub seed: u32,
}

impl Prompts {
    /// `vocab_size` is the model's, which may be less than its tokenizer's.
    pub fn new(tokenizer: &Tokenizer, vocab_size: usize) -> Result<Self> {
        let is_text = |token: u32| str::from_utf8(tokenizer.token_bytes(token)).is_ok_and(|text| !text.is_empty());
        let tokens = 0..tokenizer.vocab_size().min(vocab_size) as u32;
        let vocabulary = Vec::from_iter(tokens.filter(|&token| !tokenizer.is_added(token) && is_text(token)));
        let prose = tokenizer.encode_text(PASSAGES)?;
        ensure!(vocabulary.len() > 1 && prose.len() > PROSE_ENDING, "the tokenizer gives no tokens for English text");
        Ok(Self { vocabulary, prose, seed: fastrand::u64(..) })
    }

    /// The same for all work that has a document of this `length`, so that a server need not read it again.
    pub fn document(&self, length: usize) -> Vec<u32> {
        self.random(&mut self.rng("document", length), length)
    }

    /// The requests of one `run` of `case`. Run 0 is the warm-up.
    pub fn of_run(&self, case: &Case, run: usize) -> Vec<Prompt> {
        let (mut rng, document) = (self.rng(&case.name, run), self.document(case.document));
        let prompt = |length: usize| {
            let prose = length.saturating_sub(RANDOM_START).min(PROSE_ENDING);
            let (start, random) = (rng.usize(..self.prose.len() - prose), self.random(&mut rng, length - prose));
            Prompt {
                tokens: [&document, &random, &self.prose[start..start + prose]].concat(),
                seed: rng.u32(..1 << 31),
            }
        };
        self.lengths(case, run).into_iter().map(prompt).collect()
    }

    /// Of each request's tokens after the document. Cases of the same sizes get the same ones.
    fn lengths(&self, case: &Case, run: usize) -> Vec<usize> {
        if case.clock != Clock::FirstToken {
            return vec![case.prompt; case.streams];
        }
        let mean = case.mean_prompt();
        let Some(timed_run) = run.checked_sub(1) else { return vec![mean] };
        let mut distances = Vec::from_iter(1..=mean - case.shortest_prompt());
        self.rng("lengths", case.prompt).shuffle(&mut distances);
        let pairs = distances.chunks(FIRST_TOKEN_PROMPTS / 2).nth(timed_run).expect("the plan has enough lengths");
        pairs.iter().flat_map(|distance| [mean - distance, mean + distance]).collect()
    }

    fn random(&self, rng: &mut Rng, length: usize) -> Vec<u32> {
        (0..length).map(|_| self.vocabulary[rng.usize(..self.vocabulary.len())]).collect()
    }

    fn rng(&self, purpose: &str, number: usize) -> Rng {
        let hash = blake3::hash(format!("{} {purpose} {number}", self.seed).as_bytes());
        Rng::with_seed(u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes")))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::work::Sampler;
    use super::*;

    fn prompts() -> Prompts {
        Prompts { vocabulary: (0..50_000).collect(), prose: (60_000..60_500).collect(), seed: 1 }
    }

    fn case(name: &str, document: usize, clock: Clock) -> Case {
        let sampler = Sampler::TOP_P;
        Case { name: name.into(), streams: 3, document, shared: true, prompt: 100, tokens: 0, sampler, clock }
    }

    #[test]
    fn a_new_length_comes_once_and_then_as_a_met_one_with_other_tokens() {
        let (prompts, mut lengths) = (prompts(), BTreeSet::new());
        for run in 0..=23 {
            let [new, met] = ["new", "met"].map(|name| prompts.of_run(&case(name, 0, Clock::FirstToken), run));
            for (new, met) in new.iter().zip(&met) {
                assert!(lengths.insert(new.tokens.len()) && new.tokens.len() == met.tokens.len());
                assert_ne!(new.tokens[0], met.tokens[0]);
            }
            assert_eq!(new.iter().map(|prompt| prompt.tokens.len()).sum::<usize>(), 53 * new.len());
        }
        assert_eq!(lengths, BTreeSet::from_iter(7..=99));
    }

    #[test]
    fn runs_share_the_document_and_nothing_after_it() {
        let (prompts, case) = (prompts(), case("shared", 70, Clock::Whole));
        let tokens = |run| Vec::from_iter(prompts.of_run(&case, run).into_iter().map(|prompt| prompt.tokens));
        let all = [tokens(1), tokens(2)].concat();
        assert!(all.iter().all(|tokens| tokens.len() == 170 && tokens[..70] == prompts.document(70)));
        assert_eq!(BTreeSet::from_iter(all.iter().map(|tokens| tokens[70])).len(), 6);
        assert_eq!(tokens(1), all[..3], "each server gets the same");
    }
}
