//! The disk store's budget, privacy and failures. Stores that are opened apart lock as separate processes do.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rekindle_cache::{DiskStore, Store};
use tempfile::tempdir;

const ENTRY: usize = 8192;

fn name(number: usize) -> String {
    format!("{number:064x}")
}

fn put(store: &DiskStore, number: usize) -> std::io::Result<()> {
    store.put(&name(number), &[number as u8; ENTRY], SystemTime::now())
}

fn has(store: &DiskStore, number: usize) -> bool {
    let mut bytes = [0; ENTRY];
    let found = store.get(&name(number), &mut bytes).unwrap();
    assert!(found.is_none() || (found == Some(ENTRY) && bytes == [number as u8; ENTRY]), "a torn entry");
    found.is_some()
}

fn holding(directory: &Path, entries: usize) -> DiskStore {
    DiskStore::new(directory, Some((entries * ENTRY) as u64))
}

#[test]
fn several_writers_keep_one_budget_under_churn_and_never_tear_an_entry() {
    let directory = tempdir().unwrap();
    std::thread::scope(|scope| {
        for writer in 0..4 {
            let store = holding(directory.path(), 20);
            scope.spawn(move || {
                for round in 0..150 {
                    put(&store, (round * 7 + writer) % 90).unwrap();
                    has(&store, round % 90);
                    let (used, budget) = store.fill().unwrap();
                    assert!(used <= budget);
                }
            });
        }
    });
    let entries = holding(directory.path(), 20).usage().unwrap().entries;
    assert!((15..=20).contains(&entries), "{entries} entries");
}

#[test]
fn the_least_recently_used_entries_go_first_and_a_lower_budget_is_obeyed() {
    let directory = tempdir().unwrap();
    let (store, long_ago) = (holding(directory.path(), 10), SystemTime::now() - Duration::from_secs(100));
    for number in 0..10 {
        store.put(&name(number), &[number as u8; ENTRY], long_ago + Duration::from_secs(number as u64)).unwrap();
    }
    store.touch(&name(0), long_ago + Duration::from_secs(50));
    put(&holding(directory.path(), 4), 10).unwrap();
    assert_eq!((0..=10).filter(|&number| has(&store, number)).collect::<Vec<_>>(), [0, 9, 10]);
}

#[test]
fn what_a_killed_writer_leaves_is_neither_served_nor_lost_from_the_budget() {
    let directory = tempdir().unwrap();
    let store = holding(directory.path(), 3);
    (0..3).for_each(|number| put(&store, number).unwrap());
    let folder = directory.path().join("kv");
    fs::write(folder.join("rekindle.incoming"), [9; 100]).unwrap();
    fs::write(folder.join("rekindle.ledger"), [0; 11]).unwrap();

    put(&store, 3).unwrap();
    assert!(has(&store, 3) && !has(&store, 0) && store.usage().unwrap().entries <= 3);
    assert!(!folder.join("rekindle.incoming").exists());
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_fails_the_write_and_keeps_what_was_there() {
    let directory = tempdir().unwrap();
    let store = holding(directory.path(), 10);
    put(&store, 0).unwrap();
    std::os::unix::fs::symlink("/dev/full", directory.path().join("kv/rekindle.incoming")).unwrap();
    assert_eq!(put(&store, 1).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    assert!(has(&store, 0) && !has(&store, 1));
    assert_eq!(store.fill().unwrap().0, ENTRY as u64);
}

#[test]
fn only_the_owner_can_read_it() {
    let directory = tempdir().unwrap();
    put(&holding(&directory.path().join("new"), 10), 0).unwrap();
    let folder = directory.path().join("new/kv");
    let files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
    for path in files.chain([folder.clone()]) {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
}

#[test]
fn neither_clearing_nor_eviction_touches_other_files() {
    let directory = tempdir().unwrap();
    let store = holding(directory.path(), 2);
    put(&store, 0).unwrap();
    let others = ["notes.txt", "kv/notes.txt", "kv/notes.rkv", &format!("kv/{}.bak", name(0))];
    let others = others.map(|file| directory.path().join(file));
    others.iter().for_each(|path| fs::write(path, [0; 4 * ENTRY]).unwrap());
    (1..6).for_each(|number| put(&store, number).unwrap());

    assert_eq!(store.usage().unwrap().entries, store.clear("").unwrap());
    assert_eq!(store.usage().unwrap().entries, 0);
    assert!(others.iter().all(|path| path.exists()));
}

#[test]
fn an_entry_of_the_earlier_layout_is_a_miss_that_is_counted_and_cleared() {
    let directory = tempdir().unwrap();
    let store = holding(directory.path(), 10);
    put(&store, 0).unwrap();
    fs::write(directory.path().join(format!("kv/{}.rkv", name(1))), [1; ENTRY]).unwrap();
    assert!(!has(&store, 1));
    assert_eq!([store.usage().unwrap().entries, store.clear("").unwrap(), store.usage().unwrap().entries], [2, 2, 0]);
}

#[test]
fn removing_by_a_long_prefix_lists_only_its_subfolder() {
    let directory = tempdir().unwrap();
    let (store, prefix) = (holding(directory.path(), 10), "a".repeat(24));
    store.put(&"a".repeat(64), b"page", SystemTime::now()).unwrap();
    // Listing this as a folder fails.
    fs::write(directory.path().join("kv/bb"), "").unwrap();
    assert!(store.usage().is_err());
    assert_eq!(store.clear(&prefix).unwrap(), 1);
}

#[test]
fn a_process_without_a_budget_of_its_own_keeps_a_larger_one_that_was_set() {
    let folder = tempfile::tempdir().unwrap();
    let default = || DiskStore::new(folder.path(), None).budget();
    for (set, adopted) in [(1 << 40, true), (1 << 20, false)] {
        DiskStore::new(folder.path(), Some(set)).put(&"a".repeat(64), b"page", SystemTime::now()).unwrap();
        assert_eq!(default() == set, adopted);
    }
}

#[test]
fn a_text_beyond_the_budget_keeps_its_start_and_gives_way_to_the_next() {
    let directory = tempdir().unwrap();
    let (store, opened) = (holding(directory.path(), 10), SystemTime::now() - Duration::from_secs(1));
    for depth in 0..30 {
        store.put(&name(depth), &[depth as u8; ENTRY], opened - Duration::from_micros(depth as u64)).unwrap();
    }
    assert!((0..30).filter(|&depth| has(&store, depth)).eq(0..10));
    put(&store, 30).unwrap();
    assert!(has(&store, 30) && has(&store, 0) && !has(&store, 9));
}
