//! Imports and exports on the [`Fake`]'s memory. The KV of a text is its tokens.

use std::sync::Mutex;

use rekindle_cache::SlabLayout;
use rekindle_executor::{Export, Import, KvTransfer, PreparedPrefix, SequenceKv};
use rekindle_kernels::{DenseKv, Format, PAGE_TOKENS, PackedKv, Result};

use super::fake::Fake;

pub struct SharedFake(pub Mutex<Fake>);

pub fn kv_of(tokens: &[u32], layout: &SlabLayout) -> SequenceKv {
    let bytes = Vec::from_iter(tokens.iter().flat_map(|token| token.to_le_bytes()));
    let groups = layout.groups.iter().filter(|group| !group.optional && group.kind.state_layers().is_none());
    let groups = groups.map(|group| DenseKv {
        format: Format::F32,
        tokens: tokens.len() - group.kind.pages_before(tokens.len()).start * PAGE_TOKENS,
        keys: bytes.clone().into(),
        values: Vec::new().into(),
    });
    SequenceKv { tokens: tokens.len(), groups: groups.collect(), states: Vec::new() }
}

pub fn tokens_in(kv: &SequenceKv) -> Vec<u32> {
    kv.groups[0].keys.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes)).collect()
}

impl KvTransfer for SharedFake {
    fn import(&self, Import { kv, groups, state }: &Import) -> Result<()> {
        let mut fake = self.0.lock().unwrap();
        let histories = fake.histories_of(0, &tokens_in(kv));
        for (group, pages) in groups.iter().enumerate() {
            let own = &histories[kv.tokens - kv.groups[group].tokens..];
            for &(depth, page) in pages {
                // As on a device, the rest of the last page is zeroed.
                let history = |slot| own.get(depth * PAGE_TOKENS + slot).copied().unwrap_or(0);
                (0..PAGE_TOKENS).for_each(|slot| fake.write(group, &[page], slot, history(slot)));
            }
        }
        for &page in state {
            let group = fake.layout.state_group().unwrap();
            fake.replace_state(group, page, histories[kv.tokens - 1], kv.tokens);
        }
        Ok(())
    }

    fn export(&self, Export { tokens, groups, state }: &Export) -> Result<SequenceKv> {
        let fake = self.0.lock().unwrap();
        let last = |group: usize| fake.history_at(group, &groups[group].0, groups[group].1 - 1);
        let text = fake.tokens_of(last(0));
        assert_eq!(text.len(), *tokens);
        for (group, (pages, held)) in groups.iter().enumerate() {
            let has_own = |slot| fake.tokens_of(fake.history_at(group, pages, slot)) == text[..=tokens - held + slot];
            assert!((0..*held).all(has_own), "group {group} has a page of another sequence");
        }
        let is_own = |&page| fake.history_at(fake.layout.state_group().unwrap(), &[page], 0) == last(0);
        assert!(state.iter().all(is_own), "the state is another's");
        Ok(kv_of(&text, &fake.layout))
    }

    fn prepare_packed(&self, _: &PackedKv) -> Result<PreparedPrefix> {
        unreachable!("the scheduler has no part in it")
    }
}
