//! Hashes by which the pages of a text are found for erasing, when the text itself is gone.

use std::collections::HashMap;

use rekindle_kernels::PAGE_TOKENS;

use crate::Key;
use crate::content::Content;

/// Two bits for each token of a page, which depend on all of the page up to that token. Pages that start alike have
/// fingerprints that start alike, so an entry's name tells whether it starts with a text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fingerprint {
    pub tokens: u8,
    pub bits: u128,
}

const _: () = assert!(2 * PAGE_TOKENS <= u128::BITS as usize);

impl Fingerprint {
    pub fn of(content: &Content) -> Self {
        let (mut hash, mut bits) = (content.parent.short(), 0);
        for (index, &token) in content.tokens.iter().enumerate() {
            // One round of multiplicative hashing, whose top bits are the best mixed.
            hash = (hash.rotate_left(32) ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            bits |= u128::from(hash >> 62) << (2 * index);
        }
        Self { tokens: content.tokens.len() as u8, bits }
    }
}

/// Finds the pages without an owner that hold a text.
///
/// The text's first page may share its parent with other texts, so it is told from them by its fingerprint. Any page
/// that follows one of the text's own was computed from the text, so the parent alone finds the later ones, however
/// they go on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TextKeys {
    /// The root of the page group, by which a process with another model finds the entries in a store.
    pub(crate) group: Key,
    pub(crate) first_parent: Key,
    pub(crate) first_index_entry: Key,
    first_page: Fingerprint,
    /// So many tokens of the first page are common to other texts.
    common: u8,
    pub(crate) later_parents: Vec<Key>,
}

impl TextKeys {
    /// For `tokens` under `root`, of which the first `common` are common to other texts, as a system prompt is.
    /// `None` if all are.
    pub fn new(group: Key, root: Key, tokens: &[u32], common: usize) -> Option<Self> {
        let pages = tokens.chunks(PAGE_TOKENS).scan(root, |parent, tokens| {
            let page = Content::new(*parent, tokens);
            *parent = page.key();
            Some(page)
        });
        let mut pages = pages.skip(common / PAGE_TOKENS);
        let first = pages.next().filter(|_| common < tokens.len())?;
        Some(Self {
            group,
            first_parent: first.parent,
            first_index_entry: first.parent.index_key(first.tokens[0]),
            first_page: Fingerprint::of(&first),
            common: (common % PAGE_TOKENS) as u8,
            later_parents: pages.map(|page| page.parent).collect(),
        })
    }

    /// The same in each of the groups that have these `roots`.
    pub fn in_groups(roots: &[Key], root: Key, tokens: &[u32], common: usize) -> Vec<Self> {
        let keys = |group| Self::new(roots[group], root.in_group(roots, group), tokens, common);
        (0..roots.len()).filter_map(keys).collect()
    }

    /// Whether a page that follows `first_parent` agrees with the text as far as both go, and beyond what is common.
    pub(crate) fn starts_like(&self, page: Fingerprint) -> bool {
        let compared = page.tokens.min(self.first_page.tokens);
        compared > self.common && (page.bits ^ self.first_page.bits).trailing_zeros() >= 2 * u32::from(compared)
    }

    pub(crate) fn by_first_parent(texts: &[Self]) -> HashMap<Key, Vec<&Self>> {
        let mut grouped = HashMap::<_, Vec<_>>::new();
        texts.iter().for_each(|text| grouped.entry(text.first_parent).or_default().push(text));
        grouped
    }

    /// Whether `page` is the first of any of `texts`, whose first parent is its own.
    pub(crate) fn any_starts_with(texts: &[&Self], page: &Content) -> bool {
        let page = Fingerprint::of(page);
        texts.iter().any(|text| text.starts_like(page))
    }

    pub fn encode(all: &[Self]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for text in all {
            bytes.extend(text.first_page.bits.to_le_bytes());
            bytes.extend([text.first_page.tokens, text.common]);
            bytes.extend((text.later_parents.len() as u32).to_le_bytes());
            let keys =
                [&text.group, &text.first_parent, &text.first_index_entry].into_iter().chain(&text.later_parents);
            bytes.extend(keys.flat_map(Key::as_bytes));
        }
        bytes
    }

    /// Reads back what [`encode`](Self::encode) wrote, as far as it is whole.
    pub fn decode(mut bytes: &[u8]) -> Vec<Self> {
        std::iter::from_fn(|| Self::decode_one(&mut bytes)).collect()
    }

    fn decode_one(bytes: &mut &[u8]) -> Option<Self> {
        let (bits, [tokens, common]) = (u128::from_le_bytes(take(bytes)?), take(bytes)?);
        let count = u32::from_le_bytes(take(bytes)?);
        let mut key = || take(bytes).map(Key::from_bytes);
        Some(Self {
            group: key()?,
            first_parent: key()?,
            first_index_entry: key()?,
            first_page: Fingerprint { tokens, bits },
            common,
            later_parents: (0..count).map(|_| key()).collect::<Option<_>>()?,
        })
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}
