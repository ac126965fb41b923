//! Keeps converted files in the disk cache, under its budget, so that a folder of PDFs is converted once.

use std::time::SystemTime;

use rekindle_cache::{DiskStore, Store};

use super::convert::Converted;
use crate::Unreadable;

/// Changes with anything that changes a file's text.
const CONVERTERS: &str = "rekindle text 1, anydoc 0.2.4, htmd 0.8.1, pdf-inspector 1.27.2";
/// Where a model's entries have the digits that they share. It spells "text" twice.
const NAME_PREFIX: &str = "7465787474657874";

/// A cache that fails is a miss.
pub(super) fn get_or_convert(
    store: &DiskStore,
    extension: &str,
    bytes: &[u8],
    convert: impl FnOnce() -> Result<Converted, Unreadable>,
) -> Result<Converted, Unreadable> {
    let hash = blake3::Hasher::new_derive_key(&format!("{CONVERTERS}, {extension}")).update(bytes).finalize();
    let name = format!("{NAME_PREFIX}{}", &hash.to_hex()[NAME_PREFIX.len()..]);
    if let Some(cached) = get(store, &name) {
        store.touch(&name, SystemTime::now());
        return cached;
    }
    let outcome = convert();
    // These may come from a busy machine, and not from the file.
    if !matches!(outcome, Err(Unreadable::TooSlow | Unreadable::Crashed | Unreadable::Io(_))) {
        let json = serde_json::to_vec(&outcome).expect("it has only string keys");
        let _ = store.put(&name, &[blake3::hash(&json).as_bytes(), &json[..]].concat(), SystemTime::now());
    }
    outcome
}

fn get(store: &DiskStore, name: &str) -> Option<Result<Converted, Unreadable>> {
    let mut entry = vec![0; store.get(name, &mut []).ok()??];
    store.get(name, &mut entry).ok()?;
    let (checksum, json) = entry.split_first_chunk::<{ blake3::OUT_LEN }>()?;
    (blake3::hash(json) == *checksum).then(|| serde_json::from_slice(json).ok())?
}
