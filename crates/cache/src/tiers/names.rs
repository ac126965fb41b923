//! The names of a store's entries. What is erased together starts alike, so it is found without an index to keep.
//!
//! | Entry | Hex digits |
//! |---|---|
//! | With an owner | 8 zeros, 16 of the owner, 40 of the key |
//! | A page without one | 16 of the group, 10 of the parent, 2 for its tokens, 32 of its fingerprint, 4 of the key |
//! | A snapshot's page without one | The same, but with 4 of its layer in place of the key's |
//! | An index entry without one | 16 of the group, 10 of the parent, 2 zeros, 36 of the key |
//!
//! An entry's seal covers all of its key, so two that share a name cost only a miss.

use crate::content::Content;
use crate::stores::NAME_LENGTH;
use crate::text_keys::Fingerprint;
use crate::{Key, OwnerId};

/// Starts the name of every entry that has an owner. The owner follows, in place of the group, so that a process with
/// another model can erase the entry too.
pub(super) const OWNED: &str = "00000000";
const GROUP_DIGITS: usize = 16;
const PARENT_DIGITS: usize = 10;
pub(super) const SIBLINGS_PREFIX_LENGTH: usize = GROUP_DIGITS + PARENT_DIGITS;

/// One of a store's entries.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub key: Key,
    parent: Key,
    /// `None` for an entry of the partial-page index.
    fingerprint: Option<Fingerprint>,
    layer: Option<u16>,
}

impl Entry {
    pub fn page(content: &Content) -> Self {
        Self {
            key: content.key(),
            parent: content.parent,
            fingerprint: Some(Fingerprint::of(content)),
            layer: content.layer,
        }
    }

    pub fn index(parent: Key, key: Key) -> Self {
        Self { key, parent, fingerprint: None, layer: None }
    }

    /// The index entry that leads to `content`.
    pub fn index_of(content: &Content) -> Self {
        Self::index(content.parent, content.parent.index_key(content.tokens[0]))
    }

    pub fn name(&self, group: Key, owner: Option<OwnerId>) -> String {
        let siblings = || siblings_prefix(group, self.parent);
        let start = match (owner, self.fingerprint) {
            (Some(owner), _) => owner_prefix(owner),
            (None, Some(Fingerprint { tokens, bits })) => {
                let layer = self.layer.map(|layer| format!("{layer:04x}")).unwrap_or_default();
                format!("{}{tokens:02x}{bits:032x}{layer}", siblings())
            }
            (None, None) => siblings() + "00",
        };
        format!("{start}{}", &self.key.to_hex()[..NAME_LENGTH - start.len()])
    }
}

pub(super) fn owner_prefix(owner: OwnerId) -> String {
    format!("{OWNED}{:016x}", owner.0)
}

/// Starts the names of a group's entries without an owner, so that they can be cleared apart from other models'.
pub(super) fn group_prefix(group: Key) -> String {
    group.to_hex()[..GROUP_DIGITS].to_owned()
}

/// Starts the names of the pages and index entries without an owner that follow `parent`.
pub(super) fn siblings_prefix(group: Key, parent: Key) -> String {
    group_prefix(group) + &parent.to_hex()[..PARENT_DIGITS]
}

/// The fingerprint in what follows a [`siblings_prefix`]. An index entry's has no tokens.
pub(super) fn fingerprint(rest: &str) -> Option<Fingerprint> {
    let tokens = u8::from_str_radix(rest.get(..2)?, 16).ok()?;
    Some(Fingerprint { tokens, bits: u128::from_str_radix(rest.get(2..34)?, 16).ok()? })
}
