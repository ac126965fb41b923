//! Compares hashes of results with those in a file, each under the arithmetic that cache keys start from.

/// `stored` is the text of `file`, with a line `LABEL: HASH` for each of `hashes`. A label starts with a back end's
/// `arithmetic()`, so it names the version.
///
/// A changed hash is not shown: the only way to get it is to raise the version, which gives it a new label.
#[track_caller]
pub fn assert_stored(file: &str, stored: &str, hashes: &[(String, blake3::Hash)]) {
    assert!(!hashes.is_empty(), "nothing was computed to compare with {file}");
    let (mut changed, mut missing) = (Vec::new(), Vec::new());
    for (label, hash) in hashes {
        let hash = format!("{:.16}", hash.to_hex());
        match stored.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix(": ")) {
            Some(stored_hash) if stored_hash == hash => {}
            Some(_) => changed.push(label.as_str()),
            None => missing.push(format!("{label}: {hash}")),
        }
    }
    assert!(
        changed.is_empty(),
        "These results have other bits than {file} stores for their version, so cached pages would still match and \
         change replies. Undo the change, or raise ARITHMETIC_VERSION in crates/kernels/src/backend/mod.rs.\n{}",
        changed.join("\n")
    );
    assert!(
        missing.is_empty(),
        "{file} has no bits for this version, processor or case. Add these lines, and remove those of older \
         versions.\n{}",
        missing.join("\n")
    );
}
