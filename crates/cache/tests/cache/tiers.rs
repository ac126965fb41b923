//! The lower tiers' policy, over stores in memory that a test can stall, slow down or damage.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex, RwLock};
use std::thread::ThreadId;
use std::time::{Duration, SystemTime};
use std::{fmt, io, thread};

use rekindle_cache::{Change, Hits, Key, NameFilter, Store, TierStores};
use rekindle_kernels::PAGE_TOKENS;

use crate::simulation::{PAGE_BYTES, Simulation};

#[derive(Clone, Default)]
pub struct FakeStore {
    pub entries: Arc<Mutex<BTreeMap<String, Vec<u8>>>>,
    /// Calls wait while a test holds these for writing.
    reads: Arc<RwLock<()>>,
    pub writes: Arc<RwLock<()>>,
    delay: Duration,
    callers: Arc<Mutex<HashSet<ThreadId>>>,
}

impl FakeStore {
    fn boxed(&self) -> Option<Box<dyn Store>> {
        Some(Box::new(self.clone()))
    }

    pub fn as_disk(&self) -> TierStores {
        TierStores { disk: self.boxed(), ..TierStores::default() }
    }

    pub fn holding(tokens: &[u32]) -> Self {
        let store = Self::default();
        Simulation::with_tiers(40, store.as_disk()).run(tokens);
        store
    }
}

impl Store for FakeStore {
    fn get(&self, name: &str, into: &mut [u8]) -> io::Result<Option<usize>> {
        drop(self.reads.read());
        self.callers.lock().unwrap().insert(thread::current().id());
        let entry = self.entries.lock().unwrap().get(name).cloned();
        if let Some(entry) = entry.as_ref().filter(|entry| entry.len() == into.len()) {
            thread::sleep(self.delay);
            into.copy_from_slice(entry);
        }
        Ok(entry.map(|entry| entry.len()))
    }

    fn put(&self, name: &str, bytes: &[u8], _last_used: SystemTime) -> io::Result<()> {
        drop(self.writes.read());
        self.entries.lock().unwrap().insert(name.to_owned(), bytes.to_vec());
        Ok(())
    }

    fn remove_matching(&self, prefixes: &BTreeSet<&str>, filter: NameFilter) -> io::Result<usize> {
        let matches = |name: &str| prefixes.iter().any(|prefix| name.starts_with(prefix)) && filter(name);
        Ok(self.entries.lock().unwrap().extract_if(.., |name, _| matches(name)).count())
    }

    fn touch(&self, _name: &str, _last_used: SystemTime) {
        self.callers.lock().unwrap().insert(thread::current().id());
    }
}

impl fmt::Display for FakeStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("memory")
    }
}

pub fn text(first: u32, length: usize) -> Vec<u32> {
    (first..).take(length).collect()
}

#[test]
fn reuse_after_a_restart_is_exact_to_the_token() {
    for (stored, shared) in [(200, 199), (200, 195), (200, 130), (200, 128), (192, 191), (30, 29), (30, 1), (64, 63)] {
        let store = FakeStore::holding(&text(0, stored));
        let tokens = [text(0, shared), vec![9999]].concat();
        let hits = Simulation::with_tiers(40, store.as_disk()).hits(&tokens);
        assert_eq!(hits, Hits { disk: shared, ..Hits::default() }, "of {stored} stored");
    }
}

#[test]
fn tokens_that_are_kept_private_reach_no_store() {
    let (store, tokens) = (FakeStore::default(), text(0, 100));
    let mut simulation = Simulation::with_tiers(4, store.as_disk());
    simulation.open(Key::root("test"), &tokens);
    simulation.compute(0, 80);
    simulation.compute_privately(0, 20);
    simulation.close(0);
    drop(simulation);
    assert_eq!(Simulation::with_tiers(4, store.as_disk()).open(Key::root("test"), &tokens), Some(80));
}

#[test]
fn one_prefix_is_put_together_from_every_tier_and_moves_nearer() {
    let tokens = text(0, 8 * PAGE_TOKENS + 1);
    let pages = |count: usize| &tokens[..count * PAGE_TOKENS];
    let (disk, remote) = (FakeStore::holding(pages(5)), FakeStore::holding(pages(8)));
    let storage = TierStores { host_bytes: 40 * PAGE_BYTES, remote: remote.boxed(), ..disk.as_disk() };
    let mut simulation = Simulation::with_tiers(10, storage);
    simulation.run(pages(3));
    assert!(simulation.cache.clear(false));
    simulation.run(pages(1));

    assert_eq!(simulation.hits(&tokens), Hits { device: 64, host: 128, disk: 128, remote: 192 });
    assert!(simulation.cache.clear(false));
    assert_eq!(simulation.hits(&tokens), Hits { host: 512, ..Hits::default() });
    drop(simulation);
    assert_eq!(Simulation::with_tiers(10, disk.as_disk()).hits(&tokens).disk, 512);
}

#[test]
fn what_the_device_evicts_comes_back_from_the_host_within_its_budget() {
    let mut simulation = Simulation::with_tiers(4, TierStores { host_bytes: 10 * PAGE_BYTES, ..TierStores::default() });
    let document = |number: u32| text(1000 * number, 4 * PAGE_TOKENS);
    for number in 0..30 {
        simulation.run(&document(number));
        simulation.tiers().flush();
        let (used, budget) = simulation.tiers().monitor().stats()[0].fill.unwrap();
        assert!(used <= budget && budget == 10 * PAGE_BYTES as u64);
    }
    // Ten pages are the last two documents and the start of the one before them.
    assert_eq!(simulation.hits(&document(27)), Hits { host: 2 * PAGE_TOKENS, ..Hits::default() });
}

#[test]
fn any_one_damaged_entry_costs_only_the_pages_from_it_on() {
    let tokens = text(0, 3 * PAGE_TOKENS + 20);
    let whole = FakeStore::holding(&tokens).entries.lock().unwrap().clone();
    let names: Vec<&String> = whole.keys().collect();
    let damages: [fn(&mut Vec<u8>); 4] =
        [|entry| entry[7] ^= 1, |entry| entry.truncate(100), |entry| entry.push(0), |entry| entry.fill(0)];
    for damage in damages {
        let reuse_without = |name: &&String| {
            let store = FakeStore { entries: Arc::new(Mutex::new(whole.clone())), ..FakeStore::default() };
            damage(store.entries.lock().unwrap().get_mut(*name).unwrap());
            let reused = Simulation::with_tiers(10, store.as_disk()).run(&tokens);
            assert_eq!(Simulation::with_tiers(10, store.as_disk()).run(&tokens), 211, "it was not repaired");
            reused
        };
        let mut reused: Vec<usize> = names.iter().map(reuse_without).collect();
        reused.sort_unstable();
        // Each page has an index entry, and only the last, partly filled page is found through that.
        assert_eq!(reused, [0, 64, 128, 192, 192, 211, 211, 211]);
    }
}

#[test]
fn an_entry_under_another_name_is_a_miss() {
    let tokens = text(0, 3 * PAGE_TOKENS);
    let store = FakeStore::holding(&tokens);
    {
        let mut entries = store.entries.lock().unwrap();
        let mut pages: Vec<&mut Vec<u8>> = entries.values_mut().filter(|entry| entry.len() > PAGE_BYTES).collect();
        let [a, b, c] = &mut pages[..] else { panic!("three pages were stored") };
        std::mem::swap(*a, *b);
        std::mem::swap(*b, *c);
    }
    let mut simulation = Simulation::with_tiers(10, store.as_disk());
    assert_eq!(simulation.run(&tokens), 0);
    assert!(simulation.tiers().monitor().stats()[0].faults > 0);
}

#[test]
fn models_and_kernel_versions_share_a_store_but_no_entry() {
    let (store, tokens) = (FakeStore::default(), text(0, 100));
    let model = |version: &str| {
        Simulation::of_model(Key::root("target").with("arithmetic", version.as_bytes()), 10, store.as_disk())
    };
    assert_eq!(["v1", "v2", "v1", "v2"].map(|version| model(version).run(&tokens)), [0, 0, 99, 99]);
    assert!(model("v1").cache.clear(true));
    assert_eq!(["v1", "v2"].map(|version| model(version).run(&tokens)), [0, 99]);
}

#[test]
fn a_load_holds_up_no_other_sequence_and_can_be_cancelled() {
    let stored = text(0, 20 * PAGE_TOKENS);
    let store = FakeStore::holding(&stored);
    let mut simulation = Simulation::with_tiers(30, store.as_disk());
    simulation.open(Key::root("test"), &text(5000, 100));

    let stall = store.reads.write();
    let loading = simulation.start_opening(Key::root("test"), &stored).unwrap();
    simulation.compute(0, 100);
    assert!(simulation.is_loading(loading));
    simulation.open[loading].pages.cancel_load();
    drop(stall);
    assert!(simulation.finish_opening(loading).total() <= PAGE_TOKENS);
    simulation.check();
    simulation.close(loading);
    assert_eq!(simulation.run(&stored), stored.len() - 1);
}

#[test]
fn loads_and_hits_on_the_device_share_a_fixed_set_of_threads() {
    let tokens = text(0, 20 * PAGE_TOKENS);
    let store = FakeStore::holding(&tokens);
    store.callers.lock().unwrap().clear();
    let mut simulation = Simulation::with_tiers(40, store.as_disk());
    for _ in 0..20 {
        assert_eq!([simulation.hits(&tokens).disk, simulation.hits(&tokens).device], [tokens.len() - 1; 2]);
        assert!(simulation.cache.clear(false));
    }
    drop(simulation);
    let threads = store.callers.lock().unwrap().len();
    assert!(threads <= 16, "{threads} threads");
}

#[test]
fn requests_do_not_wait_for_writes_but_the_end_of_the_process_does() {
    let store = FakeStore::default();
    let mut simulation = Simulation::with_tiers(4, store.as_disk());
    let stall = store.writes.write();
    (0..5).for_each(|number| assert_eq!(simulation.run(&text(1000 * number, 200)), 0));
    assert!(store.entries.lock().unwrap().is_empty());
    drop((stall, simulation));
    let mut restarted = Simulation::with_tiers(4, store.as_disk());
    (0..5).for_each(|number| assert_eq!(restarted.run(&text(1000 * number, 200)), 199));
}

#[test]
fn a_tier_that_proves_slower_than_recomputing_is_passed_over() {
    let tokens = text(0, 30 * PAGE_TOKENS);
    let reuse_once_measured = |token_time: Duration, always_load: bool| {
        let store = FakeStore { delay: Duration::from_millis(2), ..FakeStore::holding(&tokens) };
        let mut simulation = Simulation::with_tiers(40, TierStores { always_load, ..store.as_disk() });
        simulation.run(&tokens);
        simulation.tiers().record_step(100, 100 * token_time);
        assert!(simulation.cache.clear(false));
        simulation.run(&tokens)
    };
    assert_eq!(reuse_once_measured(Duration::from_micros(1), false), 0);
    assert_eq!(reuse_once_measured(Duration::from_micros(1), true), tokens.len() - 1);
    assert_eq!(reuse_once_measured(Duration::from_secs(1), false), tokens.len() - 1);
}

#[test]
fn a_watcher_learns_of_full_pages_as_they_come_and_go() {
    let mut simulation = Simulation::new(3);
    let (watcher, changes) = flume::unbounded();
    simulation.cache.watch(watcher);
    let tokens = text(0, 150);
    simulation.run(&tokens);
    simulation.run(&tokens);
    let seen: Vec<Change> = changes.drain().collect();
    let [Change::Stored { key: first, parent: None, tokens: head }, Change::Stored { key: second, parent, .. }] =
        &seen[..]
    else {
        panic!("{seen:?}")
    };
    assert_eq!((&head[..], *parent), (&tokens[..PAGE_TOKENS], Some(*first)));

    simulation.open(Key::root("test"), &text(1000, 2 * PAGE_TOKENS));
    simulation.close(0);
    assert!(simulation.cache.clear(false));
    assert_eq!(changes.drain().collect::<Vec<_>>(), [Change::Removed(*second), Change::Cleared]);
}

#[test]
fn a_failed_copy_to_or_from_the_device_is_a_miss_and_is_counted() {
    let tokens = text(0, PAGE_TOKENS + 1);
    let mut loading = Simulation::with_tiers(4, FakeStore::holding(&tokens).as_disk());
    loading.fail_copies();
    assert_eq!(loading.open(Key::root("test"), &tokens), Some(0));
    assert!(loading.tiers().monitor().copy_faults() > 0);

    let store = FakeStore::default();
    let mut saving = Simulation::with_tiers(4, store.as_disk());
    saving.fail_copies();
    saving.run(&tokens);
    saving.tiers().flush();
    assert_eq!(saving.tiers().monitor().copy_faults(), 2);
    assert!(store.entries.lock().unwrap().is_empty());
}
