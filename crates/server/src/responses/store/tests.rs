use std::path::PathBuf;

use super::*;
use crate::responses::item::{ItemKind, ItemRole};

const TEXT_BYTES: usize = 100_000;

/// A store with room for so many turns of `TEXT_BYTES`, and not for one more.
fn store_for(turns: usize) -> ResponseStore {
    ResponseStore::new(turns * TEXT_BYTES + TEXT_BYTES / 2, ContextStore::open(PathBuf::new(), 0).unwrap())
}

fn insert_text(store: &ResponseStore, id: &str, previous: Option<&str>, text_bytes: usize) -> bool {
    let message = |role, text| vec![Arc::new(Item::new(ItemKind::Message(role), text))];
    let turn = NewTurn {
        previous: previous.map(|id| store.get(id, None).unwrap().unwrap().turn.clone()),
        input: message(ItemRole::User, "x".repeat(text_bytes)),
        ..NewTurn::default()
    };
    store.insert(id, turn, message(ItemRole::Assistant, id.to_owned()), Bytes::new())
}

fn insert(store: &ResponseStore, id: &str, previous: Option<&str>) -> bool {
    insert_text(store, id, previous, TEXT_BYTES)
}

fn has<const N: usize>(store: &ResponseStore, ids: [&str; N]) -> [bool; N] {
    ids.map(|id| store.get(id, None).unwrap().is_some())
}

fn used_bytes(store: &ResponseStore) -> usize {
    store.used_bytes.load(Ordering::Relaxed)
}

#[test]
fn the_oldest_response_is_evicted_first() {
    let store = store_for(2);
    assert!(["a", "b", "c"].into_iter().all(|id| insert(&store, id, None)));
    assert_eq!(has(&store, ["a", "b", "c"]), [false, true, true]);
}

#[test]
fn responses_share_the_turns_before_them() {
    let store = store_for(4);
    insert(&store, "a", None);
    insert(&store, "b", Some("a"));
    insert(&store, "c", Some("b"));
    insert(&store, "d", Some("b"));
    assert_eq!(has(&store, ["a", "b", "c", "d"]), [true; 4]);
    let turn = store.get("d", None).unwrap().unwrap().turn.clone();
    let replies = Vec::from_iter(turn.items().into_iter().skip(1).step_by(2).map(|item| item.text.as_str()));
    assert_eq!(replies, ["a", "b", "d"]);
}

#[test]
fn a_turn_counts_for_as_long_as_a_later_response_needs_it() {
    let store = store_for(2);
    insert(&store, "a", None);
    insert(&store, "b", Some("a"));
    assert!(store.delete("a", None).unwrap());
    assert!(used_bytes(&store) > 2 * TEXT_BYTES);
    assert!(store.delete("b", None).unwrap());
    assert_eq!((used_bytes(&store), store.index().serials.len()), (0, 0));
}

#[test]
fn a_chain_that_outgrows_the_store_evicts_nothing() {
    let store = store_for(2);
    insert(&store, "a", None);
    insert(&store, "b", Some("a"));
    assert!(!insert(&store, "c", Some("b")));
    assert_eq!(has(&store, ["a", "b", "c"]), [true, true, false]);
}

#[test]
fn old_responses_are_freed() {
    let store = store_for(2);
    let start = Instant::now();
    insert(&store, "a", None);
    store.tidy(start + MAX_AGE);
    assert_eq!(has(&store, ["a"]), [true]);
    store.tidy(Instant::now() + MAX_AGE + Duration::from_secs(1));
    assert_eq!((has(&store, ["a"]), used_bytes(&store)), ([false], 0));
}

#[test]
fn a_long_chain_is_freed_without_recursion() {
    let (store, last) = (store_for(1_000), 50_000);
    for turn in 0..=last {
        let previous = (turn > 0).then(|| (turn - 1).to_string());
        assert!(insert_text(&store, &turn.to_string(), previous.as_deref(), 0));
    }
    assert!((0..=last).all(|turn| store.delete(&turn.to_string(), None).unwrap()));
    assert_eq!(used_bytes(&store), 0);
}
