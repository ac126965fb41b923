//! The ids of responses and their items.

/// Whoever has such an id can read the stored text, so it has 192 bits from the system's random source.
pub fn unguessable_id(prefix: &str) -> String {
    let random = || getrandom::u64().expect("the system has a random source");
    format!("{prefix}_{:016x}{:016x}{:016x}", random(), random(), random())
}
