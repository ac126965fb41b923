//! Context files name their model by its fingerprint, so no later version may compute another one.

use std::collections::BTreeSet;

use crate::fixture;

/// Lines of `FIXTURE: FINGERPRINT`. A line changes only if its fixture's files do.
const STORED: &str = include_str!("../../fingerprints.txt");

#[test]
fn each_family_keeps_its_fingerprint() {
    let mut distinct = BTreeSet::new();
    for line in STORED.lines() {
        let (name, stored) = line.split_once(": ").unwrap();
        let fingerprint = blake3::Hash::from(fixture::open(name).fingerprint(None).unwrap()).to_hex();
        assert_eq!(&fingerprint[..16], stored, "stored context files of models like {name} would lose their KV");
        assert!(distinct.insert(stored), "{name} has the fingerprint of another model");
    }
    assert!(!distinct.is_empty());
}
