//! Drafts what followed an earlier occurrence of the text's end, and learns how far one reply bears such drafts out.

use std::collections::VecDeque;

use rekindle_kernels::selection::MAX_DEPTH;

use super::corpus::{Corpus, Match};
use super::record::Guess;

/// With the token before them they make 32 rows, which a GPU computes almost as fast as one.
pub(super) const MAX_DRAFT: usize = MAX_DEPTH;

/// After a match of `n` tokens the next is wrong about this many times in `n`, until the reply has shown otherwise.
const MISSES: f32 = 1.6;
/// The number of misses that this estimate is worth.
const PRIOR_WEIGHT: f32 = 1.5;
/// What is left of the evidence after each further guess.
const MEMORY: f32 = 0.99;
/// Shorter matches are mostly chance, and say little of how longer ones fare.
const LONG_MATCH: usize = 6;
/// A match of this length is a quotation. After an edit it is likely to go on near the place where it broke off.
const QUOTATION: usize = 8;
/// The most tokens that an edit is expected to add, and to skip.
const EDIT: usize = 16;
/// There a match counts three times its length, but at most this much more.
const MOST_CREDIT: usize = 6;

/// The earlier replies under the same salt, if there are any, and the reply's own text.
pub type Sources<'a> = [Option<&'a Corpus>; 2];

#[derive(Debug, Clone, Copy)]
struct Place {
    source: usize,
    position: usize,
}

/// A drafted token that is still to be seen. Those that are not verified count too.
struct Open {
    token: u32,
    place: Place,
    /// Of the match before it.
    length: usize,
}

/// Its ratio corrects the odds of a miss.
#[derive(Default)]
struct Evidence {
    against: f32,
    in_favour: f32,
}

#[derive(Default)]
pub struct Suffix {
    /// For short matches and for long ones.
    evidence: [Evidence; 2],
    open: VecDeque<Open>,
    /// Where the last quotation broke off, and the tokens since.
    broken: Option<(Place, usize)>,
}

impl Suffix {
    pub fn draft(&mut self, sources: Sources, text: &[u32]) -> Vec<Guess> {
        self.open.clear();
        let Some((source, found, resumed)) = self.best_match(sources, text) else { return Vec::new() };
        let (tokens, mut survival) = (sources[source].into_iter().flat_map(|corpus| corpus.continuation(found)), 1.0);
        let guess = |(index, token)| {
            let length = credited(found.length + index, resumed);
            let (Evidence { against, in_favour }, miss) = (&self.evidence[kind(length)], prior_miss(length));
            survival /= 1.0 + miss / (1.0 - miss) * (against + PRIOR_WEIGHT) / (in_favour + PRIOR_WEIGHT);
            self.open.push_back(Open { token, place: Place { source, position: found.position + index }, length });
            Guess { token, survival, drawn: None }
        };
        tokens.take(MAX_DRAFT).enumerate().map(guess).collect()
    }

    /// Learns from the reply's next token, and returns whether it was guessed.
    pub fn observe(&mut self, token: u32) -> bool {
        self.broken = self.broken.map(|(place, since)| (place, since + 1)).filter(|&(_, since)| since <= EDIT);
        let Some(Open { token: guessed, place, length }) = self.open.pop_front() else { return false };
        let (hit, miss, evidence) = (guessed == token, prior_miss(length), &mut self.evidence[kind(length)]);
        // Each outcome weighs as much as it was unexpected.
        evidence.against = MEMORY * evidence.against + if hit { 0.0 } else { 1.0 - miss };
        evidence.in_favour = MEMORY * evidence.in_favour + if hit { miss } else { 0.0 };
        if !hit {
            self.open.clear();
            if length >= QUOTATION {
                self.broken = Some((place, 1));
            }
        }
        hit
    }

    /// With its source, and whether it resumes a quotation.
    fn best_match(&self, sources: Sources, text: &[u32]) -> Option<(usize, Match, bool)> {
        let resumed = self.broken.and_then(|(Place { source, position }, _)| {
            Some((source, sources[source]?.longest_match_within(text, position..position + EDIT)?, true))
        });
        let anywhere =
            (0..sources.len()).filter_map(|source| Some((source, sources[source]?.longest_match(text)?, false)));
        resumed.into_iter().chain(anywhere).max_by_key(|&(_, found, resumed)| credited(found.length, resumed))
    }
}

fn credited(length: usize, resumed: bool) -> usize {
    length + if resumed { MOST_CREDIT.min(2 * length) } else { 0 }
}

fn prior_miss(length: usize) -> f32 {
    MISSES / length as f32
}

fn kind(length: usize) -> usize {
    usize::from(length >= LONG_MATCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The draft after `reply`, for which a draft was made before each token.
    fn draft_after(prompt: &[u32], reply: &[u32]) -> Vec<Guess> {
        let (mut suffix, mut text) = (Suffix::default(), Corpus::default());
        text.extend(prompt);
        for &token in reply {
            suffix.draft([None, Some(&text)], text.tokens());
            suffix.observe(token);
            text.extend(&[token]);
        }
        suffix.draft([None, Some(&text)], text.tokens())
    }

    #[test]
    fn a_quotation_is_taken_up_one_token_after_an_edit_and_not_where_that_token_stood_last() {
        let (passage, decoy) = (Vec::from_iter(0..100), [21, 22, 200, 25, 26, 201]);
        let prompt = [&passage[..], &decoy].concat();
        let first =
            |edit: &[u32]| draft_after(&prompt, &[&passage[..20], edit].concat()).first().map(|guess| guess.token);
        let replaced_inserted_and_deleted = [&[300, 21][..], &[300, 21, 22], &[300, 301, 20], &[25], &[25, 26]];
        assert_eq!(replaced_inserted_and_deleted.map(first), [22, 23, 21, 26, 27].map(Some));
        let long_detour = Vec::from_iter((300..300 + EDIT as u32).chain([21]));
        assert_eq!(first(&long_detour), None);
    }

    #[test]
    fn trust_grows_with_a_quotation_and_falls_with_each_edit() {
        let passage = Vec::from_iter(0..400);
        let last_survival = |reply: &[u32]| draft_after(&passage, reply)[MAX_DRAFT - 1].survival;
        let [short, long] = [10, 100].map(|length| last_survival(&passage[..length]));
        let edited =
            Vec::from_iter((0..300).map(|token| if token < 200 && token % 10 == 9 { 500 + token } else { token }));
        assert!(short < 0.5 && long > 0.8 && last_survival(&edited) < last_survival(&passage[..300]), "{short} {long}");
    }
}
