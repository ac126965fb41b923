//! An inverted index over sections.

use std::collections::HashMap;

use rayon::prelude::*;

use super::bm25;
use super::terms::{term, words};

/// A shard's words stay in the processor's cache while it is built, so the time grows only with the text.
const SHARD_SECTIONS: usize = 2048;

/// A section's place among all of its collection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SectionId(pub(crate) usize);

#[derive(Clone, Copy)]
struct Posting {
    /// Within its shard.
    section: u32,
    count: u32,
}

pub(crate) struct Index {
    shards: Vec<Shard>,
    sections: usize,
    mean_length: f32,
}

#[derive(Default)]
struct Shard {
    term_ids: HashMap<Box<str>, usize>,
    /// For each term, in the order of the sections.
    postings: Vec<Vec<Posting>>,
    /// For each section, in terms.
    lengths: Vec<u32>,
}

impl Shard {
    fn new<'a>(sections: impl Iterator<Item = impl Iterator<Item = &'a str>>) -> Self {
        let mut shard = Self::default();
        // Stemming takes far longer than a lookup, and most words come again.
        let mut known_words = HashMap::<Box<str>, Option<usize>>::new();
        for (section, texts) in (0..).zip(sections) {
            let mut length = 0;
            for word in texts.flat_map(words) {
                let id = known_words.get(word).copied().unwrap_or_else(|| {
                    let id = term(word).map(|term| shard.add_term(term));
                    *known_words.entry(word.into()).or_insert(id)
                });
                let Some(postings) = id.map(|id| &mut shard.postings[id]) else { continue };
                match postings.last_mut().filter(|last| last.section == section) {
                    Some(last) => last.count += 1,
                    None => postings.push(Posting { section, count: 1 }),
                }
                length += 1;
            }
            shard.lengths.push(length);
        }
        shard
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
}

impl Index {
    /// `texts` gives those that a section is found by.
    pub fn new<'a, T: Iterator<Item = &'a str>>(sections: usize, texts: impl Fn(SectionId) -> T + Sync) -> Self {
        let shard = |start| Shard::new((start..sections.min(start + SHARD_SECTIONS)).map(SectionId).map(&texts));
        let shards: Vec<_> = (0..sections).into_par_iter().step_by(SHARD_SECTIONS).map(shard).collect();
        let total: u64 = shards.iter().flat_map(|shard| &shard.lengths).copied().map(u64::from).sum();
        Self { shards, sections, mean_length: total as f32 / sections as f32 }
    }

    pub fn knows(&self, term: &str) -> bool {
        self.shards.iter().any(|shard| shard.term_ids.contains_key(term))
    }

    pub fn has(&self, SectionId(section): SectionId, term: &str) -> bool {
        let postings = self.shards[section / SHARD_SECTIONS].postings(term);
        postings.binary_search_by_key(&(section % SHARD_SECTIONS), |posting| posting.section as usize).is_ok()
    }

    /// In *rare words*: a term that only one section has weighs 1, whatever the size of the collection. So does a term
    /// that none has.
    pub fn weight(&self, term: &str) -> f32 {
        let with_term: usize = self.shards.iter().map(|shard| shard.postings(term).len()).sum();
        bm25::idf(self.sections, with_term.max(1)) / bm25::idf(self.sections, 1)
    }

    /// Each section's BM25 score, in rare words.
    pub fn scores<'a>(&self, terms: impl IntoIterator<Item = &'a String>) -> Vec<f32> {
        let mut scores = vec![0.0; self.sections];
        for term in terms {
            let weight = self.weight(term);
            for (shard, scores) in self.shards.iter().zip(scores.chunks_mut(SHARD_SECTIONS)) {
                for &Posting { section, count } in shard.postings(term) {
                    let length = shard.lengths[section as usize] as f32;
                    scores[section as usize] += bm25::score(weight, count as f32, length, self.mean_length);
                }
            }
        }
        scores
    }

    /// About the memory that it takes.
    pub fn bytes(&self) -> usize {
        const TERM_BYTES: usize = 80;
        self.shards
            .iter()
            .flat_map(|shard| &shard.postings)
            .map(|postings| TERM_BYTES + postings.capacity() * size_of::<Posting>())
            .sum()
    }
}
