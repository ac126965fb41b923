//! Window groups: what they hold, where they resume, and what they store.

use proptest::prelude::*;
use rekindle_cache::{
    Change, GroupKind, GroupSpec, Hits, Key, Owner, SlabLayout, TextKeys, Tier, TierMonitor, TierStores,
};
use rekindle_kernels::PAGE_TOKENS;

use crate::owners::erase;
use crate::pages::{actions, play};
use crate::simulation::{PAGE_BYTES, Simulation, group};
use crate::tiers::{FakeStore, text};

/// Its window is four pages, so one is kept every 32.
const GROUPS: [GroupSpec; 2] = [group(GroupKind::Full, 1), group(GroupKind::Window(256), 3)];
const INTERVAL: usize = 32 * PAGE_TOKENS;
const PLENTY: usize = 600 * PAGE_BYTES;

fn groups() -> impl Strategy<Value = Vec<GroupSpec>> {
    let full = prop::option::weighted(0.8, (1..5usize).prop_map(|words| group(GroupKind::Full, words)));
    let window = (prop_oneof![2..200usize, 63..67usize], 1..5usize);
    let windows = prop::collection::vec(window.prop_map(|(size, words)| group(GroupKind::Window(size), words)), 1..3);
    (full, windows).prop_map(|(full, windows)| full.into_iter().chain(windows).collect())
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn under_pressure_every_sequence_keeps_its_own_windows_and_no_slab_leaks(
        groups in groups(),
        (pages, host_pages) in (4..80usize, prop_oneof![Just(0), 4..60usize]),
        resume_points in prop::collection::btree_set(0..700usize, 0..3),
        actions in actions(700),
    ) {
        let storage = || TierStores { host_bytes: host_pages * PAGE_BYTES, ..TierStores::default() };
        let mut simulation = Simulation::of_groups(&groups, pages * PAGE_BYTES, storage);
        simulation.resume_points = resume_points;
        play(simulation, actions, |reused, best| assert!(reused <= best));
    }

    #[test]
    fn any_resume_point_and_any_end_serve_to_the_token_from_the_device_and_after_a_restart(
        groups in groups(),
        (point, more) in (1..900usize, 0..600usize),
    ) {
        for (end, restart) in [point, point + more].into_iter().flat_map(|end| [(end, false), (end, true)]) {
            let store = FakeStore::default();
            let start = || Simulation::of_groups(&groups, PLENTY, || store.as_disk());
            let mut simulation = start();
            simulation.resume_points = [point].into();
            simulation.run(&text(0, point + more));
            if restart {
                drop(simulation);
                simulation = start();
            }
            let expected = if restart { Hits { disk: end, ..Hits::default() } } else { Hits { device: end, ..Hits::default() } };
            prop_assert_eq!(simulation.hits(&[text(0, end), text(5000, 100)].concat()), expected);
        }
    }
}

fn asking(document: usize, number: u32) -> Vec<u32> {
    [text(0, document), text(100_000 * (number + 1), 700)].concat()
}

#[test]
fn gemma_4_at_32k_tokens_takes_at_most_a_fifth_more_than_its_full_layers_and_one_window() {
    // 5 layers of 2 × 512 and 25 of 8 × 256 are as 1 to 10.
    let groups = [group(GroupKind::Full, 1), group(GroupKind::Window(1024), 10)];
    let (tokens, store) = (text(0, 32 * 1024), FakeStore::default());
    let allowed = (512 + 16 * 10) * 6 / 5;
    assert!(SlabLayout::within(allowed * PAGE_BYTES, &groups).longest_sequence() >= 512);

    let mut simulation = Simulation::of_groups(&groups, 4 * allowed * PAGE_BYTES, || store.as_disk());
    simulation.open(Key::root("test"), &tokens);
    while simulation.open[0].pages.computed() < tokens.len() {
        simulation.compute(0, 512);
        simulation.cache.tiers().for_each(|tiers| tiers.flush());
        let usage = simulation.cache.usage();
        assert!(usage.held + usage.idle <= allowed, "{usage:?}");
    }
    simulation.check();
}

#[test]
fn only_the_kept_windows_of_a_long_text_are_stored() {
    let store = FakeStore::default();
    let mut simulation = Simulation::of_groups(&GROUPS, PLENTY, || store.as_disk());
    simulation.resume_points = [50 * PAGE_TOKENS].into();
    simulation.run(&text(0, 100 * PAGE_TOKENS));
    drop(simulation);
    let entries = store.entries.lock().unwrap();
    let pages = |group: GroupSpec| {
        entries.values().filter(|entry| entry.len() / PAGE_BYTES * PAGE_BYTES == group.page_bytes).count()
    };
    // Three intervals, the resume point and the end.
    assert_eq!(GROUPS.map(pages), [100, 5 * 4]);
}

#[test]
fn each_new_process_resumes_at_the_last_interval_or_where_earlier_texts_parted() {
    let store = FakeStore::default();
    let reused = |number| Simulation::of_groups(&GROUPS, PLENTY, || store.as_disk()).run(&asking(5000, number));
    assert_eq!([0, 1, 2].map(reused), [0, 2 * INTERVAL, 5000]);
}

#[test]
fn windows_come_back_from_the_host_and_the_remote_store_too() {
    let remote = FakeStore::default();
    let storage = || TierStores { host_bytes: PLENTY, remote: Some(Box::new(remote.clone())), ..TierStores::default() };
    let mut simulation = Simulation::of_groups(&GROUPS, PLENTY, storage);
    simulation.resume_points = [1000].into();
    simulation.run(&asking(1000, 0));
    assert!(simulation.cache.clear(false));
    assert_eq!(simulation.hits(&asking(1000, 1)), Hits { host: 1000, ..Hits::default() });
    drop(simulation);
    let hits = Simulation::of_groups(&GROUPS, PLENTY, storage).hits(&asking(1000, 2));
    assert_eq!(hits, Hits { remote: 1000, ..Hits::default() });
}

#[test]
fn any_damaged_or_missing_entry_costs_at_most_the_way_back_to_a_whole_window() {
    let (whole, document) = (FakeStore::default(), INTERVAL + 600);
    Simulation::of_groups(&GROUPS, PLENTY, || whole.as_disk()).run(&text(0, document));
    let entries = whole.entries.lock().unwrap().clone();
    let mut outcomes = std::collections::BTreeSet::new();
    for (name, missing) in entries.keys().flat_map(|name| [(name, false), (name, true)]) {
        let (store, mut entries) = (FakeStore::default(), entries.clone());
        entries.get_mut(name).unwrap()[9] ^= 1;
        entries.retain(|other, _| !missing || other != name);
        *store.entries.lock().unwrap() = entries;
        outcomes.insert(Simulation::of_groups(&GROUPS, PLENTY, || store.as_disk()).run(&asking(document, 0)));
    }
    assert_eq!(Vec::from_iter(outcomes), [0, INTERVAL, document / PAGE_TOKENS * PAGE_TOKENS, document]);
}

#[test]
fn a_kept_window_outlasts_the_sequences_that_go_on_from_it_or_through_it() {
    let mut simulation = Simulation::of_groups(&GROUPS, PLENTY, TierStores::default);
    simulation.open(Key::root("test"), &asking(1000, 0));
    simulation.run(&text(0, 1000));
    (0..17).for_each(|_| simulation.compute(0, 100));
    simulation.close(0);
    assert_eq!([1, 2].map(|number| simulation.run(&asking(1000, number))), [1000; 2]);
}

#[test]
fn memory_moves_between_the_groups_and_the_least_recently_used_text_gives_it_up() {
    let mut simulation = Simulation::of_groups(&GROUPS, 90 * PAGE_BYTES, TierStores::default);
    let short = |number: u32| text(10_000 * number, 256);
    for _ in 0..2 {
        // Three quarters of the memory go to windows, and then five sixths to full pages.
        (1..=5).for_each(|number| assert_eq!(simulation.run(&short(number)), 0));
        (1..=5).for_each(|number| assert_eq!(simulation.run(&short(number)), 255));
        simulation.run(&text(0, 75 * PAGE_TOKENS));
    }
}

#[test]
fn erasing_takes_the_windows_of_an_owner_and_of_an_unowned_copy() {
    for owned in [false, true] {
        let (store, owner) = (FakeStore::default(), Owner::new("context"));
        let mut simulation =
            Simulation::of_groups(&GROUPS, PLENTY, || TierStores { host_bytes: PLENTY, ..store.as_disk() });
        simulation.owner = owned.then(|| owner.clone());
        simulation.run(&text(0, 5000));
        simulation.cache.tiers().for_each(|tiers| tiers.flush());
        let texts = TextKeys::in_groups(&simulation.roots, Key::root("test"), &text(0, 5000), 0);
        erase(&mut simulation, &owner, if owned { &[] } else { &texts });
        assert_eq!((simulation.cache.usage().idle, store.entries.lock().unwrap().len()), (0, 0));
        assert!(simulation.cache.tiers().all(|tiers| tiers.monitor().stats()[0].fill.unwrap().0 == 0));
    }
}

#[test]
fn a_window_that_is_reused_from_another_owner_outlasts_that_owner() {
    let (store, first) = (FakeStore::default(), Owner::new("a"));
    let mut simulation = Simulation::of_groups(&GROUPS, PLENTY, || store.as_disk());
    for owner in [Some(first.clone()), None] {
        simulation.owner = owner;
        simulation.run(&text(0, 1000));
    }
    erase(&mut simulation, &first, &[]);
    drop(simulation);
    assert_eq!(Simulation::of_groups(&GROUPS, PLENTY, || store.as_disk()).run(&asking(1000, 0)), 1000);
}

#[test]
fn a_watcher_hears_of_the_full_group_alone() {
    let (mut simulation, (watcher, changes)) =
        (Simulation::of_groups(&GROUPS, PLENTY, TierStores::default), flume::unbounded());
    simulation.cache.watch(watcher);
    simulation.run(&text(0, 20 * PAGE_TOKENS));
    assert!(changes.len() == 20 && changes.drain().all(|change| matches!(change, Change::Stored { .. })));
}

#[test]
fn statistics_add_up_by_tier_where_the_host_holds_no_page_of_a_group() {
    let store = FakeStore::default();
    let mut simulation =
        Simulation::of_groups(&GROUPS, PLENTY, || TierStores { host_bytes: PAGE_BYTES, ..store.as_disk() });
    simulation.run(&text(0, PAGE_TOKENS));
    simulation.cache.tiers().for_each(|tiers| tiers.flush());
    let totals = TierMonitor::total(&Vec::from_iter(simulation.cache.tiers().map(|tiers| tiers.monitor())));
    let stored = Vec::from_iter(totals.iter().map(|stats| (stats.tier, stats.stored_bytes as usize)));
    assert_eq!(stored, [(Tier::Host, PAGE_BYTES), (Tier::Disk, 4 * PAGE_BYTES)]);
}
