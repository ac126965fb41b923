//! How llama-server must be laid out for some work. It keeps KV in a fixed number of slots, one for each stream.

use super::work::{Case, Work};

/// llama.cpp rounds each slot's context to this.
const CONTEXT_STEP: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Slots {
    pub count: usize,
    /// The tokens of all slots together.
    pub context: usize,
    /// Only in one buffer for all slots can they share a prefix's KV. Otherwise each has its own, which spares attention
    /// from picking a slot's tokens out of the others'.
    pub unified: bool,
}

impl Slots {
    /// Enough for each of `works`, of which there is at least one.
    pub fn for_all(works: &[Work]) -> Self {
        let most = |size: fn(&Case) -> usize| works.iter().flat_map(|work| &work.cases).map(size).max().unwrap_or(0);
        // A slot must have a token to spare.
        let room = |tokens: usize| (tokens + 2).next_multiple_of(CONTEXT_STEP);
        let count = most(|case| case.streams);
        let unified = works.iter().any(Work::shares_document);
        let context = match unified {
            true => room(most(|case| case.document)) + count * room(most(|case| case.prompt + case.reply())),
            false => count * room(most(Case::length)),
        };
        Self { count, context, unified }
    }
}

#[cfg(test)]
mod tests {
    use super::super::plan::{Limits, groups};
    use super::*;
    use crate::speed::plan::{Kind, ON_GPU, Plan};

    #[test]
    fn only_a_shared_prefix_gets_a_unified_cache_and_is_counted_once() {
        let limits = Limits { context: 131_072, holds: &|_, _| true, runs: 10 };
        let groups = groups(&Plan { kinds: vec![Kind::Served], ..Plan::default() }, false, &ON_GPU, limits).unwrap();
        assert_eq!(
            Vec::from_iter(groups.iter().map(|works| Slots::for_all(works))),
            [
                Slots { count: 8, context: 8 * 33_024, unified: false },
                Slots { count: 32, context: 32 * 1280, unified: false },
                Slots { count: 32, context: 16_640 + 32 * 256, unified: true }
            ]
        );
    }
}
