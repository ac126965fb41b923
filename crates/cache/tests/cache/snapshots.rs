//! The group of recurrent state: where it resumes, what it stores, and what damage costs.

use std::collections::BTreeSet;
use std::time::Duration;

use proptest::prelude::*;
use rekindle_cache::{GroupKind, GroupSpec, Hits, Key, Owner, TextKeys, TierStores};
use rekindle_kernels::PAGE_TOKENS;

use crate::owners::erase;
use crate::pages::{actions, play};
use crate::simulation::{PAGE_BYTES, Simulation, group};
use crate::tiers::{FakeStore, text};

const LAYERS: usize = 3;
const GROUPS: [GroupSpec; 2] = [group(GroupKind::Full, 1), group(GroupKind::State { layers: LAYERS }, 4)];
const INTERVAL: usize = 4096;
const PLENTY: usize = 600 * PAGE_BYTES;

fn groups() -> impl Strategy<Value = Vec<GroupSpec>> {
    (1..5usize, 1..5usize, 1..5usize)
        .prop_map(|(full, layers, words)| vec![group(GroupKind::Full, full), group(GroupKind::State { layers }, words)])
}

fn asking(document: usize, number: u32) -> Vec<u32> {
    [text(0, document), text(100_000 * (number + 1), 700)].concat()
}

fn on_disk(store: &FakeStore) -> Simulation {
    Simulation::of_groups(&GROUPS, PLENTY, || store.as_disk())
}

/// The names of the pages of snapshots.
fn snapshot_pages(store: &FakeStore) -> Vec<String> {
    let entries = store.entries.lock().unwrap();
    entries.iter().filter(|(_, entry)| entry.len() > GROUPS[1].page_bytes).map(|(name, _)| name.clone()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn under_pressure_every_sequence_keeps_its_own_state_and_no_slab_leaks(
        groups in groups(),
        (pages, host_pages) in (4..120usize, prop_oneof![Just(0), 4..60usize]),
        resume_points in prop::collection::btree_set(0..700usize, 0..4),
        forks in prop::collection::btree_set(0..700usize, 0..3),
        actions in actions(700),
    ) {
        let storage = || TierStores { host_bytes: host_pages * PAGE_BYTES, ..TierStores::default() };
        let mut simulation = Simulation::of_groups(&groups, pages * PAGE_BYTES, storage);
        (simulation.resume_points, simulation.forks) = (resume_points, forks);
        play(simulation, actions, |reused, best| assert!(reused <= best));
    }

    #[test]
    fn any_resume_point_and_any_end_serve_to_the_token_from_the_device_and_after_a_restart(
        groups in groups(),
        (point, more) in (32..900usize, prop_oneof![32..64usize, 32..600usize]),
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

#[test]
fn each_new_process_resumes_at_the_last_interval_or_where_earlier_texts_parted() {
    let store = FakeStore::default();
    assert_eq!([0, 1, 2].map(|number| on_disk(&store).run(&asking(9000, number))), [0, 2 * INTERVAL, 9000 - 16]);
    // Two intervals, the junction, and three ends.
    assert_eq!(snapshot_pages(&store).len(), 6 * LAYERS);
}

#[test]
fn a_snapshot_far_behind_the_hit_is_found_where_the_sequence_expects_one() {
    let store = FakeStore::default();
    let expecting = || Simulation { resume_points: [1000].into(), ..on_disk(&store) };
    expecting().run(&text(0, 1100));
    let first = snapshot_pages(&store);
    expecting().run(&text(0, 9000));
    let later = BTreeSet::from_iter(snapshot_pages(&store).into_iter().filter(|name| !first.contains(name)));
    store.entries.lock().unwrap().retain(|name, _| !later.contains(name));
    assert_eq!(expecting().run(&asking(9000, 0)), 1000);
}

#[test]
fn snapshots_come_back_from_the_host_and_the_remote_store_too() {
    let remote = FakeStore::default();
    let storage = || TierStores { host_bytes: PLENTY, remote: Some(Box::new(remote.clone())), ..TierStores::default() };
    let mut simulation = Simulation { resume_points: [1000].into(), ..Simulation::of_groups(&GROUPS, PLENTY, storage) };
    simulation.run(&asking(1000, 0));
    assert!(simulation.cache.clear(false));
    assert_eq!(simulation.hits(&asking(1000, 1)), Hits { host: 1000, ..Hits::default() });
    assert_eq!(simulation.hits(&asking(1000, 2)), Hits { device: 1000, ..Hits::default() });
    drop(simulation);

    let mut replica = Simulation::of_groups(&GROUPS, PLENTY, storage);
    assert_eq!(replica.hits(&asking(1000, 3)), Hits { remote: 1000, ..Hits::default() });
    assert!(replica.cache.clear(false));
    assert_eq!(replica.hits(&asking(1000, 4)), Hits { host: 1000, ..Hits::default() });
}

#[test]
fn a_remote_store_that_lacks_a_snapshot_in_use_is_sent_it() {
    let (disk, remote) = (FakeStore::default(), FakeStore::default());
    on_disk(&disk).run(&text(0, 1024));
    let mut simulation = Simulation::of_groups(&GROUPS, PLENTY, || TierStores {
        remote: Some(Box::new(remote.clone())),
        ..disk.as_disk()
    });
    let again = [text(0, 1024), vec![7]].concat();
    // The stores are asked behind the request, so a later one sends what they lack.
    for _ in 0..1000 {
        simulation.run(&again);
        simulation.cache.tiers().for_each(|tiers| tiers.flush());
        if on_disk(&remote).open(Key::root("test"), &again) == Some(1024) {
            return;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    panic!("the remote store has not got the snapshot");
}

#[test]
fn any_damaged_cut_or_missing_page_costs_the_way_back_to_an_earlier_snapshot_once() {
    let whole = FakeStore::default();
    Simulation { resume_points: [300, 600].into(), ..on_disk(&whole) }.run(&text(0, 900));
    let entries = whole.entries.lock().unwrap().clone();
    let faults: [fn(&mut Vec<u8>); 3] = [|entry| entry[9] ^= 1, |entry| entry.truncate(100), Vec::clear];
    let mut outcomes = Vec::new();
    for (name, fault) in snapshot_pages(&whole).iter().flat_map(|name| faults.map(|fault| (name, fault))) {
        let (store, mut entries) = (FakeStore::default(), entries.clone());
        fault(entries.get_mut(name).unwrap());
        entries.retain(|_, entry| !entry.is_empty());
        *store.entries.lock().unwrap() = entries;
        outcomes.push([0, 1].map(|number| on_disk(&store).run(&asking(900, number))));
    }
    // A snapshot that is found and then fails is written again. One that is not found gives way to one at the junction.
    outcomes.sort_unstable();
    let expected = [([600, 900 - 16], 1), ([600, 900], 3 * LAYERS - 1), ([900, 900], 2 * 3 * LAYERS)];
    assert_eq!(outcomes, expected.map(|(outcome, count)| vec![outcome; count]).concat());
}

#[test]
fn any_damaged_entry_leaves_the_state_right() {
    let whole = FakeStore::default();
    Simulation { resume_points: [300, 600].into(), ..on_disk(&whole) }.run(&text(0, 900));
    let entries = whole.entries.lock().unwrap().clone();
    let reused = |name: &String| {
        let store = FakeStore::default();
        *store.entries.lock().unwrap() = entries.clone();
        store.entries.lock().unwrap().get_mut(name).unwrap()[9] ^= 1;
        on_disk(&store).run(&asking(900, 0))
    };
    assert_eq!(BTreeSet::from_iter(entries.keys().map(reused)), [0, 300, 600, 900].into());
}

#[test]
fn a_snapshot_that_is_neither_used_nor_expected_is_not_renewed() {
    // The text's pages, those of one question, and four states.
    let mut simulation = Simulation::of_groups(&GROUPS, (32 + 4 * 4 * LAYERS) * PAGE_BYTES, TierStores::default);
    simulation.resume_points = [300, 600].into();
    simulation.run(&text(0, 900));
    simulation.resume_points.clear();
    assert_eq!([0, 1, 2, 3].map(|number| simulation.run(&asking(600, number))), [600; 4]);
    assert_eq!(simulation.run(&asking(300, 0)), 0);
}

#[test]
fn a_hit_renews_the_last_snapshot_before_each_resume_point_on_the_host_too() {
    let storage = || TierStores { host_bytes: 4 * LAYERS * GROUPS[1].page_bytes, ..TierStores::default() };
    let mut simulation = Simulation { resume_points: [200].into(), ..Simulation::of_groups(&GROUPS, PLENTY, storage) };
    simulation.run(&text(0, 300));
    simulation.resume_points = [250].into();
    for length in (400..=1500).step_by(100) {
        assert_eq!(simulation.run(&text(0, length)), length - 100);
        simulation.cache.tiers().for_each(|tiers| tiers.flush());
        // The renewal runs behind the request.
        std::thread::sleep(Duration::from_millis(20));
    }
    assert!(simulation.cache.clear(false));
    assert_eq!(simulation.hits(&asking(700, 0)), Hits { host: 200, ..Hits::default() });
}

#[test]
fn a_snapshot_that_is_sooner_computed_than_loaded_is_not_stored() {
    let store = FakeStore::default();
    let mut simulation = Simulation { resume_points: [100].into(), ..on_disk(&store) };
    simulation.cache.tiers().for_each(|tiers| tiers.record_step(1000, Duration::from_micros(10)));
    simulation.run(&text(0, 100 * PAGE_TOKENS / 2));
    drop(simulation);
    assert_eq!(snapshot_pages(&store).len(), LAYERS);
}

#[test]
fn erasing_takes_the_snapshots_of_an_owner_and_of_an_unowned_copy() {
    for owned in [false, true] {
        let (store, owner) = (FakeStore::default(), Owner::new("context"));
        let mut simulation =
            Simulation::of_groups(&GROUPS, PLENTY, || TierStores { host_bytes: PLENTY, ..store.as_disk() });
        (simulation.owner, simulation.resume_points) = (owned.then(|| owner.clone()), [40].into());
        simulation.run(&text(0, 5000));
        simulation.cache.tiers().for_each(|tiers| tiers.flush());
        let texts = TextKeys::in_groups(&simulation.roots, Key::root("test"), &text(0, 5000), 0);
        erase(&mut simulation, &owner, if owned { &[] } else { &texts });
        assert_eq!((simulation.cache.usage().idle, snapshot_pages(&store).len()), (0, 0));
        // The index of the first page's snapshots holds no tokens, and may be other texts' too.
        assert_eq!(store.entries.lock().unwrap().len(), usize::from(!owned));
        assert!(simulation.cache.tiers().all(|tiers| tiers.monitor().stats()[0].fill.unwrap().0 == 0));
    }
}

#[test]
fn a_snapshot_that_is_reused_from_another_owner_outlasts_that_owner() {
    let (store, first) = (FakeStore::default(), Owner::new("a"));
    let mut simulation = Simulation { owner: Some(first.clone()), ..on_disk(&store) };
    simulation.run(&text(0, 1000));
    simulation.owner = None;
    assert_eq!(simulation.run(&asking(1000, 0)), 1000);
    erase(&mut simulation, &first, &[]);
    drop(simulation);
    assert_eq!(on_disk(&store).run(&asking(1000, 1)), 1000);
}
