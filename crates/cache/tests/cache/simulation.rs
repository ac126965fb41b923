//! Drives a cache manager against simulated memory, in which each slot holds a hash of its group and of the tokens up
//! to it. A state page holds that of its last token.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_cache::{
    CacheManager, GroupKind, GroupSpec, GroupStorage, Hits, Key, LoadState, Lookup, LowerTiers, Owner, PageOp, Retry,
    SequencePages, SlabLayout, TierStores,
};
use rekindle_kernels::{Error, HostMemory, PAGE_TOKENS, PageId, PageIo, Result};

/// Of a page with one word for each slot.
pub const PAGE_BYTES: usize = PAGE_TOKENS * size_of::<u64>();
/// The low bits of a word name the group that wrote it.
const GROUP_BITS: u64 = 0xF;

pub const fn group(kind: GroupKind, words: usize) -> GroupSpec {
    GroupSpec { kind, page_bytes: words * PAGE_BYTES, optional: false }
}

pub struct Memory {
    layout: SlabLayout,
    words: Mutex<Vec<u64>>,
    copies_fail: AtomicBool,
}

impl Memory {
    fn check(&self) -> Result<()> {
        if self.copies_fail.load(SeqCst) { Err(Error::Device("it fell off the bus".into())) } else { Ok(()) }
    }

    /// The words of some `slots` of a page.
    fn place(&self, group: usize, page: PageId, slots: Range<usize>) -> Range<usize> {
        let page_bytes = self.layout.groups[group].page_bytes;
        let (start, width) = (self.layout.slabs.offset(page, page_bytes) / size_of::<u64>(), page_bytes / PAGE_BYTES);
        start + slots.start * width..start + slots.end * width
    }

    fn slot(&self, group: usize, table: &[PageId], slot: usize) -> Range<usize> {
        self.place(group, table[slot / PAGE_TOKENS], slot % PAGE_TOKENS..slot % PAGE_TOKENS + 1)
    }

    fn apply(&self, op: PageOp) {
        let mut words = self.words.lock().unwrap();
        match op {
            PageOp::Copy { group, copy } => {
                let [from, to] = [copy.from, copy.to].map(|page| self.place(group, page, 0..copy.tokens));
                words.copy_within(from, to.start);
            }
            PageOp::Zero { group, pages } => {
                pages.for_each(|page| words[self.place(group, page, 0..PAGE_TOKENS)].fill(0))
            }
        }
    }
}

struct GroupIo(Arc<Memory>, usize);

impl PageIo for GroupIo {
    fn page_bytes(&self) -> usize {
        self.0.layout.groups[self.1].page_bytes
    }

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        Ok(Box::new(vec![0; bytes]))
    }

    fn read(&self, page: PageId, tokens: usize, into: &mut [u8]) -> Result<()> {
        self.0.check()?;
        let tokens = if self.0.layout.state_group() == Some(self.1) { PAGE_TOKENS } else { tokens };
        let words = &self.0.words.lock().unwrap()[self.0.place(self.1, page, 0..tokens)];
        into.fill(0);
        into[..size_of_val(words)].copy_from_slice(bytemuck::cast_slice(words));
        Ok(())
    }

    fn write(&self, page: PageId, from: &[u8]) -> Result<()> {
        self.0.check()?;
        let words = &mut self.0.words.lock().unwrap()[self.0.place(self.1, page, 0..PAGE_TOKENS)];
        bytemuck::cast_slice_mut(words).copy_from_slice(from);
        Ok(())
    }
}

pub struct Sequence {
    pub root: Key,
    pub tokens: Vec<u32>,
    pub pages: SequencePages,
    retry: Retry,
}

impl Sequence {
    /// The word of each slot in one group.
    fn expected(&self, group: usize) -> Vec<u64> {
        let mut hasher = DefaultHasher::new();
        self.root.hash(&mut hasher);
        let word = |token: &u32| {
            token.hash(&mut hasher);
            hasher.finish() & !GROUP_BITS | (group as u64 + 1)
        };
        self.tokens.iter().map(word).collect()
    }

    /// The word that fills a `layer`'s page of the state `group` after so many `tokens`.
    fn expected_state(&self, group: usize, layer: usize, tokens: usize) -> u64 {
        tokens.checked_sub(1).map_or(0, |last| self.expected(group)[last] ^ (layer as u64) << 32)
    }
}

pub struct Simulation {
    pub cache: CacheManager,
    pub layout: SlabLayout,
    pub open: Vec<Sequence>,
    /// Of the sequences that are opened from now on.
    pub owner: Option<Owner>,
    pub resume_points: BTreeSet<usize>,
    pub forks: BTreeSet<usize>,
    /// Of each group.
    pub roots: Vec<Key>,
    pub memory: Arc<Memory>,
}

impl Simulation {
    pub fn new(pages: usize) -> Self {
        Self::with_tiers(pages, TierStores::default())
    }

    pub fn with_tiers(pages: usize, storage: TierStores) -> Self {
        Self::of_model(Key::root("test"), pages, storage)
    }

    pub fn of_model(root: Key, pages: usize, storage: TierStores) -> Self {
        Self::build(root, SlabLayout::within(pages * PAGE_BYTES, &[group(GroupKind::Full, 1)]), vec![storage])
    }

    pub fn of_groups(groups: &[GroupSpec], bytes: usize, storage: impl Fn() -> TierStores) -> Self {
        Self::build(Key::root("test"), SlabLayout::within(bytes, groups), groups.iter().map(|_| storage()).collect())
    }

    fn build(root: Key, layout: SlabLayout, storage: Vec<TierStores>) -> Self {
        let words = Mutex::new(vec![0; layout.bytes() / size_of::<u64>()]);
        let memory = Arc::new(Memory { layout: layout.clone(), words, copies_fail: false.into() });
        let roots =
            Vec::from_iter(std::iter::successors(Some(root), |root| Some(root.with("next", &[]))).take(storage.len()));
        let storage = storage.into_iter().zip(roots.clone()).enumerate().map(|(group, (stores, root))| GroupStorage {
            root,
            tiers: LowerTiers::new(Arc::new(GroupIo(memory.clone(), group)), root, stores),
        });
        let cache = CacheManager::new(layout.clone(), storage.collect());
        Self {
            cache,
            layout,
            open: Vec::new(),
            owner: None,
            resume_points: BTreeSet::new(),
            forks: BTreeSet::new(),
            roots,
            memory,
        }
    }

    pub fn fail_copies(&self) {
        self.memory.copies_fail.store(true, SeqCst);
    }

    /// The first group's.
    pub fn tiers(&self) -> &LowerTiers {
        self.cache.tiers().next().unwrap()
    }

    /// Returns how many tokens were reused, if there were pages.
    pub fn open(&mut self, root: Key, tokens: &[u32]) -> Option<usize> {
        let index = self.start_opening(root, tokens)?;
        self.try_to_finish_opening(index).map(|hits| hits.total())
    }

    /// Returns the new sequence's index while its load is still under way.
    pub fn start_opening(&mut self, root: Key, tokens: &[u32]) -> Option<usize> {
        self.attempt(root, tokens, Retry::default())
    }

    pub fn is_loading(&mut self, index: usize) -> bool {
        matches!(self.poll(index, Duration::ZERO), LoadState::Loading)
    }

    pub fn finish_opening(&mut self, index: usize) -> Hits {
        self.try_to_finish_opening(index).unwrap()
    }

    fn try_to_finish_opening(&mut self, mut index: usize) -> Option<Hits> {
        loop {
            match self.poll(index, Duration::from_secs(60)) {
                LoadState::Loading => panic!("the load hangs"),
                LoadState::Ready => break,
                LoadState::Retry(retry) => {
                    let Sequence { root, tokens, pages, .. } = self.open.remove(index);
                    self.cache.close(pages, &tokens);
                    index = self.attempt(root, &tokens, retry)?;
                }
            }
        }
        let pages = &self.open[index].pages;
        assert!(pages.tables().iter().all(|table| table.computed() == pages.hits().total()));
        Some(pages.hits())
    }

    fn attempt(&mut self, root: Key, tokens: &[u32], retry: Retry) -> Option<usize> {
        let lookup = Lookup {
            owner: self.owner.as_ref(),
            resume_points: &self.resume_points,
            forks: &self.forks,
            retry,
            ..Lookup::new(root, tokens)
        };
        let mut pages = self.cache.open(&lookup)?;
        self.cache.take_ops().into_iter().for_each(|op| self.memory.apply(op));
        self.cache.start_load(&mut pages, &lookup);
        self.open.push(Sequence { root, tokens: tokens.to_vec(), pages, retry });
        Some(self.open.len() - 1)
    }

    fn poll(&mut self, index: usize, patience: Duration) -> LoadState {
        let Sequence { root, tokens, pages, retry } = &mut self.open[index];
        let lookup = Lookup {
            owner: self.owner.as_ref(),
            resume_points: &self.resume_points,
            forks: &self.forks,
            retry: *retry,
            ..Lookup::new(*root, tokens)
        };
        self.cache.finish_load(pages, &lookup, Instant::now() + patience)
    }

    /// Computes up to `count` tokens in one step, as far as there are pages.
    pub fn compute(&mut self, index: usize, count: usize) {
        let end = self.write(index, count.min(self.open[index].tokens.len() - self.open[index].pages.computed()), true);
        let Sequence { tokens, pages, .. } = &mut self.open[index];
        self.cache.commit(pages, tokens, end);
    }

    pub fn compute_privately(&mut self, index: usize, count: usize) {
        let (public, end) = (self.open[index].pages.computed(), self.write(index, count, true));
        let Sequence { tokens, pages, .. } = &mut self.open[index];
        self.cache.commit(pages, &tokens[..public], end);
    }

    /// Fills the next slots with wrong words, and commits none of them.
    pub fn reject_draft(&mut self, index: usize, count: usize) {
        self.write(index, count, false);
    }

    fn write(&mut self, index: usize, count: usize, right: bool) -> usize {
        let sequence = &mut self.open[index];
        let start = sequence.pages.computed();
        let end = self.cache.reserve_towards(&mut sequence.pages, start + count);
        let state = (right && end > start).then(|| {
            let mut spare_snapshots = 4;
            self.cache.plan_state(&mut sequence.pages, &sequence.tokens, end, &mut spare_snapshots)
        });
        self.cache.take_ops().into_iter().for_each(|op| self.memory.apply(op));
        let mut words = self.memory.words.lock().unwrap();
        for (group, table) in sequence.pages.tables().iter().enumerate() {
            let expected = if right { sequence.expected(group) } else { vec![group as u64 + 1; end] };
            (start..end).for_each(|slot| words[self.memory.slot(group, table.pages(), slot)].fill(expected[slot]));
        }
        if let Some((group, state)) = self.layout.state_group().zip(state.flatten()) {
            let snapshots = state.snapshots.iter().map(|snapshot| (&snapshot.pages, 0, snapshot.position));
            for (pages, before, after) in snapshots.chain([(&state.pages, start, end)]) {
                for (layer, &page) in pages.iter().enumerate() {
                    let page = &mut words[self.memory.place(group, page, 0..PAGE_TOKENS)];
                    assert!(page.iter().eq(&vec![sequence.expected_state(group, layer, before); page.len()]));
                    page.fill(sequence.expected_state(group, layer, after));
                }
            }
        }
        end
    }

    pub fn append(&mut self, index: usize, token: u32) {
        self.open[index].tokens.push(token);
    }

    /// Returns the root and the tokens that the sequence had computed.
    pub fn close(&mut self, index: usize) -> (Key, Vec<u32>) {
        let Sequence { root, mut tokens, pages, .. } = self.open.remove(index);
        tokens.truncate(pages.computed());
        self.cache.close(pages, &tokens);
        (root, tokens)
    }

    /// Runs `tokens` to their end, checks every slot on the way, and returns where the reused ones came from.
    pub fn hits(&mut self, tokens: &[u32]) -> Hits {
        let index = self.start_opening(self.roots[0], tokens).unwrap();
        let hits = self.finish_opening(index);
        while let before = self.open[index].pages.computed()
            && before < tokens.len()
        {
            self.check();
            self.compute(index, 512);
            assert!(self.open[index].pages.computed() > before, "it has run out of pages");
        }
        self.check();
        self.close(index);
        hits
    }

    pub fn run(&mut self, tokens: &[u32]) -> usize {
        self.hits(tokens).total()
    }

    /// Every sequence has all that its next token attends to, nothing that lies behind it, and no other group's bytes.
    pub fn check(&self) {
        let (words, mut held) = (self.memory.words.lock().unwrap(), BTreeSet::new());
        for sequence in &self.open {
            for (group, table) in sequence.pages.tables().iter().enumerate() {
                let (first, expected) = (table.kind().pages_before(table.computed()).start, sequence.expected(group));
                assert_eq!(table.held(), &table.pages()[first..]);
                for (slot, own) in expected.iter().enumerate().take(table.computed()).skip(first * PAGE_TOKENS) {
                    let found = &words[self.memory.slot(group, table.pages(), slot)];
                    assert!(found.iter().all(|word| word == own), "slot {slot} of group {group} is not its own");
                }
                let pages =
                    table.held().iter().flat_map(|&page| &words[self.memory.place(group, page, 0..PAGE_TOKENS)]);
                assert!(pages.into_iter().all(|word| [0, group as u64 + 1].contains(&(word & GROUP_BITS))));
                held.extend(table.held().iter().map(|&page| (group, page)));
            }
            for (group, state) in self.layout.state_group().into_iter().zip(sequence.pages.state()) {
                for (layer, &page) in state.pages().iter().enumerate() {
                    let own = sequence.expected_state(group, layer, state.computed());
                    assert!(words[self.memory.place(group, page, 0..PAGE_TOKENS)].iter().all(|&word| word == own));
                }
                held.extend(state.held_pages().map(|&page| (group, page)));
            }
        }
        let bytes: usize = held.iter().map(|&(group, _)| self.layout.groups[group].page_bytes).sum();
        assert_eq!(self.cache.usage().held, bytes.div_ceil(self.layout.page_bytes()).min(self.layout.pages()));
    }
}
