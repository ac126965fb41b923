//! A reply reduced to what exactness promises: its tokens, and the bits of their log-probabilities.

use std::fmt;

use rekindle_engine::Token;
use serde::Serialize;

/// A token is its id, or its spelling where a server gives no more.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Output<T = u32>(Vec<Generated<T>>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Generated<T> {
    token: T,
    /// The token's own log-probability, then the likeliest tokens with theirs.
    logprob_bits: Vec<(T, u64)>,
}

/// The first place at which two outputs part. Positions count from the reply's start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", content = "position", rename_all = "snake_case")]
pub enum Difference {
    Token(usize),
    Logprobs(usize),
    Length(usize),
}

impl Output {
    pub fn new(tokens: &[Token]) -> Self {
        let mut output = Self::empty();
        for token in tokens {
            let logprobs = token.logprobs.iter();
            let logprobs = logprobs.flat_map(|all| [(token.id, all.chosen)].into_iter().chain(all.top.iter().copied()));
            output.push(token.id, logprobs.map(|(id, value)| (id, value.into())));
        }
        output
    }
}

impl<T: Eq> Output<T> {
    pub fn empty() -> Self {
        Self(Vec::new())
    }

    pub fn push(&mut self, token: T, logprobs: impl Iterator<Item = (T, f64)>) {
        self.0
            .push(Generated { token, logprob_bits: logprobs.map(|(token, value)| (token, value.to_bits())).collect() });
    }

    pub fn tokens(&self) -> usize {
        self.0.len()
    }

    pub fn difference(&self, other: &Self) -> Option<Difference> {
        match self.0.iter().zip(&other.0).position(|(ours, theirs)| ours != theirs) {
            Some(at) if self.0[at].token != other.0[at].token => Some(Difference::Token(at)),
            Some(at) => Some(Difference::Logprobs(at)),
            None => (self != other).then(|| Difference::Length(self.0.len().min(other.0.len()))),
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Token(at) => write!(f, "another token at position {at}"),
            Self::Logprobs(at) => write!(f, "other log-probability bits at position {at}"),
            Self::Length(at) => write!(f, "one of the replies ends at position {at}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use rekindle_engine::Logprobs;

    use super::*;

    fn output(tokens: &[(u32, f32, f32)]) -> Output {
        let token = |&(id, chosen, other): &(u32, f32, f32)| {
            let logprobs = Some(Logprobs { chosen, top: vec![(9, other)], rank: None });
            Token { id, text: String::new(), logprobs }
        };
        Output::new(&tokens.iter().map(token).collect::<Vec<_>>())
    }

    #[test]
    fn one_bit_is_a_difference() {
        let first = (1, -0.5, -2.0);
        let against = |second| output(&[first, (2, 0.0, -3.0)]).difference(&output(&[first, second]));
        assert_eq!(against((2, 0.0, -3.0)), None);
        assert_eq!(against((3, 0.0, -3.0)), Some(Difference::Token(1)));
        assert_eq!(against((2, -0.0, -3.0)), Some(Difference::Logprobs(1)));
        assert_eq!(against((2, 0.0, (-3.0_f32).next_up())), Some(Difference::Logprobs(1)));
        assert_eq!(output(&[first]).difference(&output(&[first, first])), Some(Difference::Length(1)));
    }
}
