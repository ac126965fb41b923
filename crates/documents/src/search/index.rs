//! An inverted index over sections.

use std::collections::HashMap;

use super::bm25;
use super::terms::{term, words};

/// A section's place among all of its collection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SectionId(pub(crate) usize);

#[derive(Clone, Copy)]
struct Posting {
    section: u32,
    count: u32,
}

#[derive(Default)]
pub(crate) struct Index {
    term_ids: HashMap<Box<str>, usize>,
    /// For each term, in the order of the sections.
    postings: Vec<Vec<Posting>>,
    /// For each section, in terms.
    lengths: Vec<u32>,
    mean_length: f32,
}

impl Index {
    /// Each section comes as the texts that it is found by.
    pub fn new<'a>(sections: impl Iterator<Item = impl Iterator<Item = &'a str>>) -> Self {
        let mut index = Self::default();
        // Stemming takes far longer than a lookup, and most words come again.
        let mut known_words = HashMap::<Box<str>, Option<usize>>::new();
        for (section, texts) in (0..).zip(sections) {
            let mut length = 0;
            for word in texts.flat_map(words) {
                let id = known_words.get(word).copied().unwrap_or_else(|| {
                    let id = term(word).map(|term| index.add_term(term));
                    *known_words.entry(word.into()).or_insert(id)
                });
                let Some(postings) = id.map(|id| &mut index.postings[id]) else { continue };
                match postings.last_mut().filter(|last| last.section == section) {
                    Some(last) => last.count += 1,
                    None => postings.push(Posting { section, count: 1 }),
                }
                length += 1;
            }
            index.lengths.push(length);
        }
        let total: u64 = index.lengths.iter().copied().map(u64::from).sum();
        index.mean_length = total as f32 / index.lengths.len() as f32;
        index
    }

    fn add_term(&mut self, term: String) -> usize {
        *self.term_ids.entry(term.into()).or_insert_with(|| {
            self.postings.push(Vec::new());
            self.postings.len() - 1
        })
    }

    fn postings(&self, term: &str) -> &[Posting] {
        self.term_ids.get(term).map_or(&[], |&id| &self.postings[id])
    }

    pub fn knows(&self, term: &str) -> bool {
        self.term_ids.contains_key(term)
    }

    pub fn has(&self, SectionId(section): SectionId, term: &str) -> bool {
        self.postings(term).binary_search_by_key(&section, |posting| posting.section as usize).is_ok()
    }

    /// In *rare words*: a term that only one section has weighs 1, whatever the size of the collection. So does a term
    /// that none has.
    pub fn weight(&self, term: &str) -> f32 {
        let sections = self.lengths.len();
        bm25::idf(sections, self.postings(term).len().max(1)) / bm25::idf(sections, 1)
    }

    /// Each section's BM25 score, in rare words.
    pub fn scores<'a>(&self, terms: impl IntoIterator<Item = &'a String>) -> Vec<f32> {
        let mut scores = vec![0.0; self.lengths.len()];
        for term in terms {
            let weight = self.weight(term);
            for &Posting { section, count } in self.postings(term) {
                let length = self.lengths[section as usize] as f32;
                scores[section as usize] += bm25::score(weight, count as f32, length, self.mean_length);
            }
        }
        scores
    }

    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        const TERM_BYTES: usize = 80;
        self.postings.iter().map(|postings| TERM_BYTES + postings.capacity() * size_of::<Posting>()).sum()
    }
}
