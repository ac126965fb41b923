//! Drives a page group against simulated page memory, in which each slot holds a hash of the tokens up to it.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rekindle_cache::{Hits, Key, LowerTiers, Owner, PageGroup, PageTable, TierStores};
use rekindle_kernels::{Error, HostMemory, PAGE_TOKENS, PageId, PageIo, Result};

pub const PAGE_BYTES: usize = PAGE_TOKENS * size_of::<u64>();

struct Memory {
    slots: Mutex<Vec<u64>>,
    copies_fail: AtomicBool,
}

impl Memory {
    fn check(&self) -> Result<()> {
        if self.copies_fail.load(SeqCst) { Err(Error::Device("it fell off the bus".into())) } else { Ok(()) }
    }
}

impl PageIo for Memory {
    fn page_bytes(&self) -> usize {
        PAGE_BYTES
    }

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        Ok(Box::new(vec![0; bytes]))
    }

    fn read(&self, page: PageId, tokens: usize, into: &mut [u8]) -> Result<()> {
        self.check()?;
        let slots = &self.slots.lock().unwrap()[page as usize * PAGE_TOKENS..][..tokens];
        into.fill(0);
        into[..size_of_val(slots)].copy_from_slice(bytemuck::cast_slice(slots));
        Ok(())
    }

    fn write(&self, page: PageId, from: &[u8]) -> Result<()> {
        self.check()?;
        let slots = &mut self.slots.lock().unwrap()[page as usize * PAGE_TOKENS..][..PAGE_TOKENS];
        bytemuck::cast_slice_mut(slots).copy_from_slice(from);
        Ok(())
    }
}

pub struct Sequence {
    pub root: Key,
    pub tokens: Vec<u32>,
    pub table: PageTable,
}

impl Sequence {
    fn expected(&self, slot: usize) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.root, &self.tokens[..=slot]).hash(&mut hasher);
        hasher.finish()
    }

    fn address(&self, slot: usize) -> usize {
        self.table.pages()[slot / PAGE_TOKENS] as usize * PAGE_TOKENS + slot % PAGE_TOKENS
    }
}

pub struct Simulation {
    pub group: PageGroup,
    pub open: Vec<Sequence>,
    /// Of the sequences that are opened from now on.
    pub owner: Option<Owner>,
    root: Key,
    memory: Arc<Memory>,
}

impl Simulation {
    pub fn new(pages: usize) -> Self {
        Self::with_tiers(pages, TierStores::default())
    }

    pub fn with_tiers(pages: usize, storage: TierStores) -> Self {
        Self::of_model(Key::root("test"), pages, storage)
    }

    pub fn of_model(root: Key, pages: usize, storage: TierStores) -> Self {
        let memory = Arc::new(Memory { slots: Mutex::new(vec![0; pages * PAGE_TOKENS]), copies_fail: false.into() });
        let group = PageGroup::new(pages, LowerTiers::new(memory.clone(), root, storage));
        Self { group, open: Vec::new(), owner: None, root, memory }
    }

    pub fn fail_copies(&self) {
        self.memory.copies_fail.store(true, SeqCst);
    }

    pub fn tiers(&self) -> &LowerTiers {
        self.group.tiers().unwrap()
    }

    /// Returns how many tokens were reused, if there was room.
    pub fn open(&mut self, root: Key, tokens: &[u32]) -> Option<usize> {
        let index = self.start_opening(root, tokens)?;
        Some(self.finish_opening(index).total())
    }

    /// Returns the new sequence's index while its load is still under way.
    pub fn start_opening(&mut self, root: Key, tokens: &[u32]) -> Option<usize> {
        let mut copies = Vec::new();
        let mut table = self.group.open(root, &tokens[..tokens.len() - 1], tokens.len(), &mut copies)?;
        for copy in copies {
            let from = copy.from as usize * PAGE_TOKENS;
            self.memory.slots.lock().unwrap().copy_within(from..from + copy.tokens, copy.to as usize * PAGE_TOKENS);
        }
        table.set_owner(self.owner.clone());
        self.group.start_load(&mut table, root, tokens, tokens.len() - 1);
        self.open.push(Sequence { root, tokens: tokens.to_vec(), table });
        Some(self.open.len() - 1)
    }

    pub fn finish_opening(&mut self, index: usize) -> Hits {
        let Sequence { table, tokens, .. } = &mut self.open[index];
        self.group.finish_load(table, tokens, Instant::now() + Duration::from_secs(60));
        assert!(!table.is_loading(), "the load hangs");
        table.hits()
    }

    pub fn compute(&mut self, index: usize, count: usize) {
        let sequence = &mut self.open[index];
        let end = sequence.tokens.len().min(sequence.table.computed() + count);
        for slot in sequence.table.computed()..end {
            self.memory.slots.lock().unwrap()[sequence.address(slot)] = sequence.expected(slot);
        }
        self.group.commit(&mut sequence.table, &sequence.tokens[..end]);
    }

    pub fn append(&mut self, index: usize, token: u32) {
        let sequence = &mut self.open[index];
        if self.group.reserve(&mut sequence.table, sequence.tokens.len() + 1) {
            sequence.tokens.push(token);
        }
    }

    /// Returns the root and the tokens that the sequence had computed.
    pub fn close(&mut self, index: usize) -> (Key, Vec<u32>) {
        let Sequence { root, mut tokens, table } = self.open.remove(index);
        tokens.truncate(table.computed());
        self.group.close(table, &tokens);
        (root, tokens)
    }

    /// Runs `tokens` to their end, checks every slot, and returns where the reused ones came from.
    pub fn hits(&mut self, tokens: &[u32]) -> Hits {
        let index = self.start_opening(self.root, tokens).unwrap();
        let hits = self.finish_opening(index);
        self.compute(index, tokens.len());
        self.check();
        self.close(index);
        hits
    }

    pub fn run(&mut self, tokens: &[u32]) -> usize {
        self.hits(tokens).total()
    }

    pub fn check(&self) {
        let memory = self.memory.slots.lock().unwrap();
        for sequence in &self.open {
            for slot in 0..sequence.table.computed() {
                assert_eq!(memory[sequence.address(slot)], sequence.expected(slot), "slot {slot} is not its own");
            }
        }
        let held: BTreeSet<_> = self.open.iter().flat_map(|sequence| sequence.table.pages()).collect();
        assert_eq!(self.group.usage().held, held.len());
    }
}
