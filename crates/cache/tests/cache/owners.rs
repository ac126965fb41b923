//! Erasing an owner's pages, while other sequences and queued writes still use them.

use rekindle_cache::{Key, Owner, TierStores, UnownedCopy};
use rekindle_kernels::PAGE_TOKENS;

use crate::simulation::{PAGE_BYTES, Simulation};
use crate::tiers::{FakeStore, text};

fn erase(simulation: &mut Simulation, owner: &Owner, copies: &[UnownedCopy]) {
    simulation.group.erase(owner, copies).unwrap().finish().unwrap();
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

    let erasure = simulation.group.erase(&owner, &[]).unwrap();
    drop(stall);
    erasure.finish().unwrap();
    assert_eq!(store.entries.lock().unwrap().len(), 4, "two pages of the other text, with their notes");
    assert_eq!([simulation.run(&text(0, 1000)), simulation.run(&text(5000, 100))], [0, 99]);
}

#[test]
fn open_sequences_keep_their_pages_and_the_owners_add_no_more() {
    let (store, owner, root) = (FakeStore::default(), Owner::new("context"), Key::root("test"));
    let mut simulation = Simulation::with_tiers(12, store.as_disk());
    simulation.owner = Some(owner.clone());
    simulation.open(root, &text(0, 400));
    simulation.compute(0, 150);
    assert_eq!(simulation.open(root, &text(0, 200)), Some(150));
    erase(&mut simulation, &owner, &[]);

    // This takes every page that is not held.
    simulation.run(&text(9000, 3 * PAGE_TOKENS));
    (0..2).for_each(|index| simulation.compute(index, 400));
    simulation.check();
    (0..2).for_each(|_| drop(simulation.close(0)));
    simulation.tiers().flush();
    assert_eq!((simulation.group.usage().idle, store.entries.lock().unwrap().len()), (0, 0));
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
    let (store, root) = (FakeStore::default(), Key::root("test"));
    let mut simulation = Simulation::with_tiers(20, TierStores { host_bytes: 40 * PAGE_BYTES, ..store.as_disk() });
    let (asked, other) = ([text(0, 300), text(7000, 10)].concat(), [text(0, 70), text(8000, 10)].concat());
    simulation.run(&asked);
    simulation.run(&other);
    erase(&mut simulation, &Owner::new("context"), &[UnownedCopy { root, tokens: text(0, 300), common: 70 }]);
    assert_eq!(store.entries.lock().unwrap().len(), 4, "the common page and the other text's, with their notes");
    assert_eq!([simulation.run(&other), simulation.run(&asked)], [79, 70]);
}
