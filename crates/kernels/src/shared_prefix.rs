//! Finds the spans of a batch that read the same keys and values, so that attention can take their rows together.
//!
//! Sorted by their page tables, the spans that share a prefix are neighbours, and the prefixes form a tree: a system
//! prompt, say, and below it each document.

use std::ops::Range;

use crate::{GroupTables, PageId};

/// A prefix that two or more spans have in common. They also have the same packed prefix, or none.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SharedPrefix {
    /// Its part of [`SharedPrefixes::order`].
    pub spans: Range<usize>,
    /// How many pages it has, those of its parent included. Zero if only a packed prefix is shared.
    pub pages: usize,
    /// The longest shorter prefix that further spans share, as an index of [`SharedPrefixes::prefixes`].
    pub parent: Option<usize>,
}

/// The shared prefixes of one KV group.
#[derive(Debug, Default)]
pub struct SharedPrefixes {
    /// Indices of spans.
    pub order: Vec<usize>,
    /// Each is followed at once by its descendants.
    pub prefixes: Vec<SharedPrefix>,
    /// What each span in `order` shares with the next: a number of pages, or nothing at all.
    links: Vec<Option<usize>>,
}

impl SharedPrefixes {
    /// `shareable` says how many of a span's first pages may be shared, or `None` to leave the span out. Those must
    /// lie before its rows. `align` rounds a number of pages down to where a prefix may end.
    pub fn find(
        &mut self,
        tables: &GroupTables,
        shareable: impl Fn(usize) -> Option<usize>,
        align: impl Fn(usize) -> usize,
    ) {
        let packed = |span: usize| tables.spans[span].packed.map(|prefix| prefix.id);
        let pages = |span: usize| &tables.table(&tables.spans[span])[..shareable(span).map_or(0, &align)];
        self.order.clear();
        self.order.extend((0..tables.spans.len()).filter(|&span| shareable(span).is_some()));
        // Any lexicographic order serves, and bytes compare many times faster than page ids.
        self.order.sort_unstable_by_key(|&span| (packed(span), bytemuck::cast_slice::<_, u8>(pages(span)), span));

        self.links.clear();
        self.links.extend(self.order.array_windows().map(|&[span, next]| {
            let common = align(common_length(pages(span), pages(next)));
            (packed(span) == packed(next) && (common > 0 || packed(span).is_some())).then_some(common)
        }));
        self.prefixes.clear();
        self.add_prefixes(0..self.links.len(), None);
    }

    /// Adds the prefixes that are longer than `parent`, among the spans that these `links` join.
    fn add_prefixes(&mut self, links: Range<usize>, parent: Option<usize>) {
        let parent_pages = parent.map(|parent| self.prefixes[parent].pages);
        let mut start = links.start;
        while start < links.end {
            let joined = self.links[start..links.end].iter().take_while(|&&link| link > parent_pages);
            let end = start + joined.clone().count();
            if let Some(&pages) = joined.flatten().min() {
                self.prefixes.push(SharedPrefix { spans: start..end + 1, pages, parent });
                self.add_prefixes(start..end, Some(self.prefixes.len() - 1));
            }
            start = end + 1;
        }
    }
}

fn common_length(a: &[PageId], b: &[PageId]) -> usize {
    let length = a.len().min(b.len());
    // Requests on one document are the usual case, and comparing slices is much faster than finding a difference.
    if a[..length] == b[..length] { length } else { a.iter().zip(b).take_while(|(a, b)| a == b).count() }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::{Batch, PAGE_TOKENS, PackedPrefix, Slots};

    type Sequence = (Option<u32>, Vec<PageId>);

    /// Each sequence decodes the first token of a page of its own.
    fn tables_of(sequences: &[Sequence]) -> GroupTables {
        let mut batch = Batch::default();
        for ((packed, pages), own) in sequences.iter().zip(1000..) {
            let (table, packed) = ([&pages[..], &[own]].concat(), packed.map(|id| PackedPrefix { id, positions: 9 }));
            batch.push(&[0], [Slots { first_slot: pages.len() * PAGE_TOKENS, table: &table, packed }]);
        }
        batch.groups.remove(0)
    }

    /// For each pair, the longest prefix of whole `grain`s that it shares, and all sequences that have it.
    fn by_pairs(sequences: &[Sequence], grain: usize) -> BTreeSet<(usize, Vec<usize>)> {
        let mut found = BTreeSet::new();
        for (index, (packed, pages)) in sequences.iter().enumerate() {
            for other in &sequences[..index] {
                let has = |other: &Sequence, length: usize| other.0 == *packed && other.1.starts_with(&pages[..length]);
                let longest = (0..=pages.len()).step_by(grain).filter(|&length| has(other, length)).max();
                if let Some(length) = longest.filter(|&length| length > 0 || packed.is_some()) {
                    found
                        .insert((length, (0..sequences.len()).filter(|&span| has(&sequences[span], length)).collect()));
                }
            }
        }
        found
    }

    proptest! {
        #[test]
        fn finds_what_comparing_all_pairs_finds(
            sequences in prop::collection::vec(
                (prop::option::weighted(0.3, 0..2u32), prop::collection::vec(255..257u32, 0..7)),
                1..14,
            ),
            grain in 1..4usize,
        ) {
            let mut shared = SharedPrefixes::default();
            shared.find(&tables_of(&sequences), |span| Some(sequences[span].1.len()), |pages| pages / grain * grain);

            let described = |prefix: &SharedPrefix| {
                (prefix.pages, Vec::from_iter(BTreeSet::from_iter(shared.order[prefix.spans.clone()].iter().copied())))
            };
            let expected = by_pairs(&sequences, grain);
            prop_assert_eq!(shared.prefixes.len(), expected.len());
            prop_assert_eq!(BTreeSet::from_iter(shared.prefixes.iter().map(described)), expected);
            for (index, prefix) in shared.prefixes.iter().enumerate() {
                let encloses = |other: &SharedPrefix| other.spans.contains(&prefix.spans.start);
                prop_assert_eq!(prefix.parent, shared.prefixes[..index].iter().rposition(encloses));
            }
        }
    }

    #[test]
    fn shares_no_more_than_each_span_allows() {
        let sequences = vec![(None, vec![1, 2, 3]); 4];
        let mut shared = SharedPrefixes::default();
        shared.find(&tables_of(&sequences), |span| [Some(3), None, Some(1), Some(3)][span], |pages| pages);
        assert_eq!(shared.order, [2, 0, 3]);
        let outer = SharedPrefix { spans: 0..3, pages: 1, parent: None };
        assert_eq!(shared.prefixes, [outer, SharedPrefix { spans: 1..3, pages: 3, parent: Some(0) }]);
    }
}
