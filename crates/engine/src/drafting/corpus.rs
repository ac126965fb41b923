//! Finds where the end of a text has occurred before, by hash chains over pairs of tokens.

use std::ops::Range;

/// Ends a text. It equals no token, so no match and no continuation crosses it.
pub const BREAK: u32 = u32::MAX;
/// A longer match is no better a guess.
const LONGEST_MATCH: usize = 128;
/// How many occurrences of the last pair are looked at, the latest first.
const PATIENCE: usize = 256;

#[derive(Default)]
pub struct Corpus {
    tokens: Vec<u32>,
    /// By the hash of a pair, the latest position that follows it, or 0.
    latest: Vec<u32>,
    /// For each position, the one that it replaced there.
    earlier: Vec<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Match {
    pub length: usize,
    /// Of the token that followed.
    pub position: usize,
}

impl Corpus {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn extend(&mut self, tokens: &[u32]) {
        self.tokens.extend(tokens);
        if self.tokens.len() > self.latest.len() {
            self.latest = vec![0; self.tokens.len().next_power_of_two()];
            self.earlier.clear();
        }
        for position in self.earlier.len()..self.tokens.len() {
            let chain = self.chain_of(&self.tokens[..position]);
            self.earlier.push(chain.map_or(0, |chain| std::mem::replace(&mut self.latest[chain], position as u32)));
        }
    }

    /// The longest end of `text`, of two tokens or more, that some token follows here. Among equals, the latest.
    pub fn longest_match(&self, text: &[u32]) -> Option<Match> {
        let mut position = *self.latest.get(self.chain_of(text)?)? as usize;
        let mut best = Match { length: 1, position: 0 };
        for _ in 0..PATIENCE {
            if position == 0 || best.length == LONGEST_MATCH {
                break;
            }
            best = self.longer(best, text, position);
            position = self.earlier[position] as usize;
        }
        (best.position > 0).then_some(best)
    }

    /// The longest end of `text`, of one token or more, that a token at one of `positions` follows. Among equals, the first.
    pub fn longest_match_within(&self, text: &[u32], positions: Range<usize>) -> Option<Match> {
        let positions = positions.start..positions.end.min(self.tokens.len());
        let best = positions.fold(Match { length: 0, position: 0 }, |best, position| self.longer(best, text, position));
        (best.length > 0).then_some(best)
    }

    /// What followed a match. One that runs into the corpus' end has found a loop, which goes on.
    pub fn continuation(&self, found: Match) -> impl Iterator<Item = u32> {
        self.tokens[found.position..].iter().copied().cycle().take_while(|&token| token != BREAK)
    }

    /// The match before `position`, if it is longer than `best`.
    fn longer(&self, best: Match, text: &[u32], position: usize) -> Match {
        let backwards = self.tokens[..position].iter().rev().zip(text.iter().rev());
        let length = backwards.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count();
        if length > best.length && self.tokens[position] != BREAK { Match { length, position } } else { best }
    }

    fn chain_of(&self, text: &[u32]) -> Option<usize> {
        let &[first, second] = text.last_chunk()?;
        let hash = (u64::from(first) << 32 | u64::from(second)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        Some((((hash >> 32) * self.latest.len() as u64) >> 32) as usize)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_match_is_the_one_that_a_full_search_finds(
            parts in prop::collection::vec(prop::collection::vec(prop_oneof![20 => 0..3u32, 1 => Just(BREAK)], 0..50), 0..5),
            text in prop::collection::vec(0..3u32, 0..12),
        ) {
            let (mut corpus, tokens) = (Corpus::default(), parts.concat());
            parts.iter().for_each(|part| corpus.extend(part));
            let at = |position: usize| {
                let length = (0..=text.len()).rfind(|&length| tokens[..position].ends_with(&text[text.len() - length..]))?;
                (length >= 2 && tokens[position] != BREAK).then_some(Match { length, position })
            };
            prop_assert_eq!(corpus.longest_match(&text), (0..tokens.len()).filter_map(at).max_by_key(|found| found.length));
        }
    }
}
