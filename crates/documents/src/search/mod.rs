//! Finds sections by their words.

pub mod bm25;
mod index;
mod query;
mod terms;

use std::collections::BTreeSet;

pub(crate) use index::Index;
pub use index::SectionId;
use query::query_terms;
pub use query::{Query, without_middle};

use crate::splitting::sentence_starts;
use crate::{Collection, TextFile};

/// What the conversation adds, in rare words, to the section that fits it best: for a follow-up, and for any question.
const FOLLOW_UP_WEIGHT: f32 = 2.0;
const TOPIC_WEIGHT: f32 = 0.5;
/// The most that the words beside the question add, so that a text which is pasted with it does not drown it.
const MAX_BESIDE_WEIGHT: f32 = 2.0;
/// Each earlier turn counts this share of the one after it.
const TURN_DECAY: f32 = 0.5;
/// Copies of one text are skipped among so many of the best sections.
const MAX_RANKED: usize = 64;
const MAX_ATTRIBUTED: usize = 3;
/// A further section is cited if it alone has so many rare words of the answer.
const MIN_ADDED_WEIGHT: f32 = 1.5;
/// The same for a section that the prompt has quoted, and so is likelier to be the origin.
const MIN_QUOTED_WEIGHT: f32 = 0.5;

#[derive(Debug, Clone, Copy)]
pub struct SearchResult {
    pub section: SectionId,
    /// BM25, in *rare words*: a term that no other section has adds about 1.
    pub score: f32,
    /// The share of the question's terms that the section has, by their weights.
    pub coverage: f32,
}

impl Collection {
    /// The best sections first. Each has a term of the question or, for a follow-up, of the conversation.
    pub fn search(&self, query: &Query, count: usize) -> Vec<SearchResult> {
        let index = self.index();
        let (mut scores, beside) = (index.scores(&query.asked), index.scores(query.terms.difference(&query.asked)));
        let scale = MAX_BESIDE_WEIGHT / beside.iter().copied().fold(MAX_BESIDE_WEIGHT, f32::max);
        scores.iter_mut().zip(beside).for_each(|(score, beside)| *score += scale * beside);
        let mut topic = vec![0.0; scores.len()];
        for (age, terms) in (0..).zip(&query.earlier) {
            topic.iter_mut().zip(index.scores(terms)).for_each(|(sum, score)| *sum += score * TURN_DECAY.powi(age));
        }
        let best_topic = topic.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        let weight = if query.is_follow_up() { FOLLOW_UP_WEIGHT } else { TOPIC_WEIGHT };
        for (score, topic) in scores.iter_mut().zip(topic).filter(|(score, _)| **score > 0.0 || query.is_follow_up()) {
            *score += weight * (topic / best_topic);
        }

        let mut hits = Vec::<SearchResult>::new();
        for section in ranking(&scores) {
            if hits.len() < count && !hits.iter().any(|hit| self.is_copy(hit.section, section)) {
                let coverage = self.weight_in(section, &query.asked) / self.weight(&query.asked).max(f32::MIN_POSITIVE);
                hits.push(SearchResult { section, score: scores[section.0], coverage });
            }
        }
        hits
    }

    /// At most `count` sections from all over the files that `query` wants an overview of. `None` if it has a topic
    /// to search for.
    pub fn overview(&self, query: &Query, count: usize) -> Option<Vec<SectionId>> {
        let is_named = |file: &TextFile| query.summarizes_file_named(&file.name);
        let sample = if self.files().iter().any(is_named) { self.sample(count, is_named) } else { Vec::new() };
        if sample.is_empty() { query.is_about_whole().then(|| self.sample(count, |_| true)) } else { Some(sample) }
    }

    /// The sections that have the words of an `answer` which was written from the whole text.
    pub fn attribute(&self, question: &str, answer: &str) -> Vec<SectionId> {
        let (index, asked) = (self.index(), query_terms(question));
        let mut unexplained = &query_terms(answer) | &asked;
        unexplained.retain(|term| index.knows(term));
        let mut cited = Vec::new();
        while cited.len() < MAX_ATTRIBUTED {
            let Some(&best) = ranking(&index.scores(&unexplained)).first() else { break };
            if !cited.is_empty() && self.weight_in(best, &unexplained) < MIN_ADDED_WEIGHT {
                break;
            }
            unexplained.retain(|term| !index.has(best, term) && !asked.contains(term));
            cited.push(best);
        }
        cited
    }

    /// Whether `answer` has words from `section` that neither the question nor the sections `before` it explain.
    pub fn adds_to(&self, section: SectionId, before: &[SectionId], question: &str, answer: &str) -> bool {
        let mut unexplained = &query_terms(answer) - &query_terms(question);
        unexplained.retain(|term| !before.iter().any(|&earlier| self.index().has(earlier, term)));
        self.weight_in(section, &unexplained) >= MIN_QUOTED_WEIGHT
    }

    /// The sentences or rows of a section that fit `query` best, in about `max_bytes`, under their table's header.
    pub fn excerpt(&self, section: SectionId, query: &Query, max_bytes: usize) -> String {
        let (header, text) = self.header_and_body(section);
        let starts = Vec::from_iter([0].into_iter().chain(sentence_starts(text)).chain([text.len()]));
        let fit = |&first: &usize| self.weight(&(&query_terms(&text[starts[first]..starts[first + 1]]) & &query.terms));
        let best = (0..starts.len() - 1).rev().max_by(|a, b| fit(a).total_cmp(&fit(b))).unwrap_or_default();
        let last = starts.partition_point(|&start| start <= starts[best] + max_bytes) - 1;
        let excerpt = text[starts[best]..starts[last.max(best + 1)]].trim();
        // One sentence may be as long as its section.
        format!("{header}{}", &excerpt[..excerpt.floor_char_boundary(2 * max_bytes)])
    }

    /// One text may be in a folder both as a Word file and as a PDF.
    fn is_copy(&self, a: SectionId, b: SectionId) -> bool {
        terms::words(self.header_and_body(a).1).eq(terms::words(self.header_and_body(b).1))
    }

    fn weight(&self, terms: &BTreeSet<String>) -> f32 {
        terms.iter().map(|term| self.index().weight(term)).sum()
    }

    fn weight_in(&self, section: SectionId, terms: &BTreeSet<String>) -> f32 {
        let index = self.index();
        terms.iter().filter(|term| index.has(section, term)).map(|term| index.weight(term)).sum()
    }
}

/// The best of the sections that have any score. Equal ones keep their order.
fn ranking(scores: &[f32]) -> Vec<SectionId> {
    let mut ranked = Vec::from_iter((0..scores.len()).filter(|&section| scores[section] > 0.0).map(SectionId));
    let order = |a: &SectionId, b: &SectionId| scores[b.0].total_cmp(&scores[a.0]).then(a.cmp(b));
    if ranked.len() > MAX_RANKED {
        ranked.select_nth_unstable_by(MAX_RANKED, order);
        ranked.truncate(MAX_RANKED);
    }
    ranked.sort_unstable_by(order);
    ranked
}
