//! Earlier replies, kept apart by cache salt and by owner, and within a budget.

use std::collections::{BTreeMap, HashMap};

use rekindle_cache::{Key, OwnerId};

use super::corpus::{BREAK, Corpus};

/// The most tokens under one salt, and under all. A token takes up to 24 bytes.
const OWN_TOKENS: usize = 1 << 18;
const ALL_TOKENS: usize = 1 << 21;
/// What a salt takes besides its text, in tokens.
const OVERHEAD: usize = 16;

#[derive(Default)]
pub(crate) struct History {
    /// Each with the time of its last reply.
    corpora: HashMap<Key, (Corpus, u64)>,
    by_time: BTreeMap<u64, Key>,
    owners: HashMap<Key, OwnerId>,
    tokens: usize,
}

impl History {
    pub(super) fn of(&self, tenant: Key) -> Option<&Corpus> {
        self.corpora.get(&tenant).map(|(corpus, _)| corpus)
    }

    pub(super) fn add(&mut self, tenant: Key, owner: Option<OwnerId>, reply: &[u32]) {
        let now = self.by_time.last_key_value().map_or(0, |(time, _)| time + 1);
        let mut corpus = self.remove(tenant).unwrap_or_default();
        corpus.extend(reply);
        corpus.extend(&[BREAK]);
        if corpus.tokens().len() > OWN_TOKENS {
            let whole = std::mem::take(&mut corpus);
            corpus.extend(&whole.tokens()[whole.tokens().len() - OWN_TOKENS / 2..]);
        }
        self.tokens += OVERHEAD + corpus.tokens().len();
        self.corpora.insert(tenant, (corpus, now));
        self.by_time.insert(now, tenant);
        self.owners.extend(owner.map(|owner| (tenant, owner)));
        while let Some((_, &oldest)) = self.by_time.first_key_value().filter(|_| self.tokens > ALL_TOKENS) {
            self.remove(oldest);
        }
    }

    pub(crate) fn erase(&mut self, owner: OwnerId) {
        for (tenant, _) in Vec::from_iter(self.owners.extract_if(|_, own| *own == owner)) {
            self.remove(tenant);
        }
    }

    fn remove(&mut self, tenant: Key) -> Option<Corpus> {
        let (corpus, time) = self.corpora.remove(&tenant)?;
        self.by_time.remove(&time);
        self.owners.remove(&tenant);
        self.tokens -= OVERHEAD + corpus.tokens().len();
        Some(corpus)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_text_and_the_idlest_tenants_give_way() {
        let (mut history, tenant) =
            (History::default(), |number: u32| Key::root("test").with("salt", &number.to_le_bytes()));
        let reply = |number: u32| Vec::from_iter(number * 100_000..(number + 1) * 100_000);
        for number in 1..40 {
            history.add(tenant(number), None, &reply(number));
            history.add(tenant(0), None, &reply(number));
            assert!(history.tokens <= ALL_TOKENS);
        }
        let knows = |own, number| {
            history.of(tenant(own)).and_then(|corpus| corpus.longest_match(&reply(number)[..9])).is_some()
        };
        assert_eq!(
            [knows(0, 39), knows(39, 39), knows(0, 1), knows(1, 1), knows(38, 39)],
            [true, true, false, false, false]
        );
    }
}
