//! Erasing an owner's pages, while other sequences and queued writes still use them.

use rekindle_cache::{Key, Owner, TextKeys, TierStores};
use rekindle_kernels::PAGE_TOKENS;

use crate::simulation::{PAGE_BYTES, Simulation};
use crate::tiers::{FakeStore, text};

pub fn erase(simulation: &mut Simulation, owner: &Owner, texts: &[TextKeys]) {
    simulation.cache.erase(owner, texts).into_iter().for_each(|erasure| erasure.finish().unwrap());
}

fn keys(tokens: &[u32], common: usize) -> Vec<TextKeys> {
    let root = Key::root("test");
    TextKeys::decode(&TextKeys::encode(TextKeys::new(root, root, tokens, common).as_slice()))
}

fn reused_after_restart(store: &FakeStore, owner: Option<&str>, tokens: &[u32]) -> Option<usize> {
    let mut simulation = Simulation::with_tiers(20, store.as_disk());
    simulation.owner = owner.map(Owner::new);
    simulation.open(Key::root("test"), tokens)
}

#[test]
fn writes_that_are_in_flight_do_not_outlast_an_erasure() {
    let (store, owner) = (FakeStore::default(), Owner::new("context"));
    let mut simulation = Simulation::with_tiers(40, TierStores { host_bytes: 40 * PAGE_BYTES, ..store.as_disk() });
    let stall = store.writes.write();
    simulation.owner = Some(owner.clone());
    simulation.run(&text(0, 1000));
    simulation.owner = None;
    simulation.run(&text(5000, 100));

    let erasure = simulation.cache.erase(&owner, &[]).remove(0);
    drop(stall);
    erasure.finish().unwrap();
    assert_eq!(store.entries.lock().unwrap().len(), 4, "two pages of the other text, with their index entries");
    assert_eq!([simulation.run(&text(0, 1000)), simulation.run(&text(5000, 100))], [0, 99]);
}

#[test]
fn erased_pages_count_as_gone_while_they_wait_for_a_stalled_store() {
    let (store, owner) = (FakeStore::default(), Owner::new("context"));
    let mut simulation = Simulation::with_tiers(400, store.as_disk());
    let stall = store.writes.write();
    simulation.owner = Some(owner.clone());
    // More pages than a store's queue takes, so the last stay pinned.
    simulation.run(&text(0, 300 * PAGE_TOKENS));
    let erasure = simulation.cache.erase(&owner, &[]).remove(0);
    let cached_pages = simulation.cache.usage().idle;
    drop(stall);
    erasure.finish().unwrap();
    assert_eq!(cached_pages, 0);
}

#[test]
fn open_sequences_keep_their_pages_and_the_owners_add_no_more() {
    let (store, owner, root) = (FakeStore::default(), Owner::new("context"), Key::root("test"));
    let mut simulation = Simulation::with_tiers(12, store.as_disk());
    simulation.owner = Some(owner.clone());
    simulation.open(root, &text(0, 400));
    simulation.compute(0, 150);
    assert_eq!(simulation.open(root, &text(0, 200)), Some(150));
    simulation.tiers().flush();
    erase(&mut simulation, &owner, &[]);

    // This takes every page that is not held.
    simulation.run(&text(9000, 3 * PAGE_TOKENS));
    (0..2).for_each(|index| simulation.compute(index, 400));
    simulation.check();
    (0..2).for_each(|_| drop(simulation.close(0)));
    simulation.tiers().flush();
    assert_eq!((simulation.cache.usage().idle, store.entries.lock().unwrap().len()), (0, 0));
}

#[test]
fn an_owner_finds_its_own_entries_and_unowned_ones_after_a_restart() {
    let store = FakeStore::holding(&text(0, 130));
    let reused = |owner: Option<&str>| {
        let mut simulation = Simulation::with_tiers(10, store.as_disk());
        simulation.owner = owner.map(Owner::new);
        simulation.run(&text(0, 300))
    };
    assert_eq!([Some("a"), Some("a"), Some("b")].map(reused), [130, 299, 130]);
    erase(&mut Simulation::of_model(Key::root("another model"), 10, store.as_disk()), &Owner::new("a"), &[]);
    assert_eq!([Some("a"), Some("b")].map(reused), [130, 299]);
}

#[test]
fn an_unowned_copy_is_erased_after_its_common_start_with_the_page_that_goes_on_from_it() {
    let store = FakeStore::default();
    let mut simulation = Simulation::with_tiers(20, TierStores { host_bytes: 40 * PAGE_BYTES, ..store.as_disk() });
    let (asked, other) = ([text(0, 300), text(7000, 10)].concat(), [text(0, 70), text(8000, 10)].concat());
    simulation.run(&asked);
    simulation.run(&other);
    erase(&mut simulation, &Owner::new("context"), &keys(&text(0, 300), 70));
    assert_eq!(
        store.entries.lock().unwrap().len(),
        4,
        "the common page and the other text's, with their index entries"
    );
    assert_eq!([simulation.run(&other), simulation.run(&asked)], [79, 70]);
}

#[test]
fn pages_reused_from_another_owner_are_stored_once_under_ones_own_name() {
    for (reuser, from_host) in [(None, false), (None, true), (Some("b"), false), (Some("b"), true)] {
        let (store, first, tokens) = (FakeStore::default(), Owner::new("a"), text(0, 200));
        let mut simulation = Simulation::with_tiers(20, TierStores { host_bytes: 40 * PAGE_BYTES, ..store.as_disk() });
        simulation.owner = Some(first.clone());
        simulation.run(&text(0, 300));
        assert!(!from_host || simulation.cache.clear(false));
        simulation.owner = reuser.map(Owner::new);
        let mut stored_pages = || {
            assert_eq!(simulation.run(&tokens), 199);
            simulation.tiers().flush();
            simulation.tiers().monitor().stats()[1].stored_bytes as usize / PAGE_BYTES
        };
        assert_eq!(stored_pages(), 5 + 4);
        assert!(stored_pages() <= 5 + 4 + 1, "a later hit stores at most its tail");
        erase(&mut simulation, &first, &[]);
        assert_eq!(simulation.hits(&tokens).device / PAGE_TOKENS, 3);
        drop(simulation);
        assert_eq!(reused_after_restart(&store, reuser, &tokens), Some(199));
        assert_eq!(reused_after_restart(&store, Some("c"), &tokens), Some(if reuser.is_some() { 0 } else { 199 }));
    }
}

#[test]
fn a_page_that_another_owner_computes_first_is_stored_for_both() {
    let (store, tokens) = (FakeStore::default(), text(0, 200));
    let mut simulation = Simulation::with_tiers(20, store.as_disk());
    for owner in [Some(Owner::new("a")), None] {
        simulation.owner = owner;
        simulation.open(Key::root("test"), &tokens);
    }
    (0..2).for_each(|index| simulation.compute(index, 200));
    (0..2).for_each(|_| drop(simulation.close(0)));
    drop(simulation);
    assert_eq!(reused_after_restart(&store, None, &tokens), Some(199));
}

#[test]
fn a_device_only_owner_stores_none_of_what_it_reuses() {
    let (store, first) = (FakeStore::default(), Owner::new("a"));
    let mut simulation = Simulation::with_tiers(20, store.as_disk());
    for owner in [first.clone(), Owner::new("b").device_only()] {
        simulation.owner = Some(owner);
        simulation.run(&text(0, 200));
    }
    simulation.tiers().flush();
    erase(&mut simulation, &first, &[]);
    assert_eq!((simulation.cache.usage().idle, store.entries.lock().unwrap().len()), (0, 0));
}

#[test]
fn every_page_that_ends_in_a_text_or_goes_on_from_it_is_erased_whatever_the_index_names() {
    for length in [30, 64, 100, 300] {
        let store = FakeStore::default();
        let mut simulation = Simulation::with_tiers(40, TierStores { host_bytes: 40 * PAGE_BYTES, ..store.as_disk() });
        let (secret, other) = (text(0, length), [text(0, 10), text(8000, 30)].concat());
        let rest_of_page = length.next_multiple_of(PAGE_TOKENS) - length;
        for end in [20, length - 5] {
            simulation.run(&secret[..end]);
        }
        for question in [5000, 6000, 7000] {
            simulation.run(&[secret.clone(), text(question, rest_of_page)].concat());
        }
        // It takes over the index entry of the text's first page.
        simulation.run(&other);
        // An erased page that is still being copied counts as idle, though nothing can find it.
        simulation.tiers().flush();
        erase(&mut simulation, &Owner::new("context"), &keys(&secret, 10));
        assert_eq!(store.entries.lock().unwrap().len(), 2, "the other text's page and its index entry");
        assert_eq!(simulation.cache.usage().idle, 1);
        assert_eq!(simulation.tiers().monitor().stats()[0].fill.unwrap().0, PAGE_BYTES as u64);
    }
}
