//! What is to be measured.

use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;

const LENGTHS: [usize; 7] = [1024, 2048, 4096, 8192, 16384, 32768, 65536];

/// The state that a request finds its prompt in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Measured in any case, because it fills the tiers
    Cold,
    /// Cold, on an engine that has no lower tiers to write.
    #[value(skip)]
    ColdNoTiers,
    Device,
    Host,
    Disk,
    Remote,
}

impl Mode {
    pub fn is_lower_tier(self) -> bool {
        self > Self::Device
    }

    /// What the counters should show.
    pub(super) fn expected(self) -> &'static str {
        match self {
            Self::Cold | Self::ColdNoTiers => "cold",
            Self::Device => "device",
            Self::Host => "host",
            Self::Disk => "disk",
            Self::Remote => "remote",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::ColdNoTiers { "cold, no tiers" } else { self.expected() })
    }
}

#[derive(Debug, Clone)]
pub struct Plan {
    /// [`Mode::Cold`] is measured whether it is here or not, since it is what fills the tiers.
    pub modes: Vec<Mode>,
    /// If empty, the powers of two from 1,024 to 65,536 that fit the context.
    pub lengths: Vec<usize>,
    /// Prompts of each length, rounded up to an even number.
    pub repetitions: usize,
    /// The tokens of each reply, which are compared with the cold run's.
    pub tokens: usize,
}

impl Plan {
    pub(super) fn has(&self, mode: Mode) -> bool {
        self.modes.contains(&mode)
    }

    /// Nearest first.
    pub(super) fn lower_tiers(&self) -> Vec<Mode> {
        [Mode::Host, Mode::Disk, Mode::Remote].into_iter().filter(|&tier| self.has(tier)).collect()
    }

    pub(super) fn prompts_per_length(&self) -> usize {
        self.repetitions.next_multiple_of(2)
    }

    /// The lengths for a context of `context` tokens, shortest first. There is at least one.
    pub(super) fn lengths_within(&self, context: usize) -> Result<Vec<usize>> {
        let longest_prompt = context.saturating_sub(self.tokens);
        let mut lengths = self.lengths.clone();
        if lengths.is_empty() {
            lengths.extend(LENGTHS.into_iter().filter(|&length| length <= longest_prompt));
        }
        if lengths.is_empty() {
            lengths.push(longest_prompt.max(1));
        }
        lengths.sort_unstable();
        lengths.dedup();
        let (longest, reply) = (lengths[lengths.len() - 1], self.tokens);
        ensure!(
            longest <= longest_prompt,
            "a prompt of {longest} tokens and a reply of {reply} exceed the context of {context}; ask for fewer"
        );
        Ok(lengths)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_lengths_shrink_and_given_ones_must_fit() {
        let lengths = |lengths: &[usize], context| {
            Plan { modes: vec![], lengths: lengths.into(), repetitions: 4, tokens: 4 }.lengths_within(context)
        };
        assert_eq!(lengths(&[], usize::MAX).unwrap(), LENGTHS);
        assert_eq!(lengths(&[], 8192).unwrap(), [1024, 2048, 4096]);
        assert_eq!(lengths(&[], 512).unwrap(), [508]);
        assert_eq!(lengths(&[508, 100, 508], 512).unwrap(), [100, 508]);
        assert!(lengths(&[509], 512).unwrap_err().to_string().contains("exceed the context of 512"));
        assert!(lengths(&[], 4).is_err());
    }
}
