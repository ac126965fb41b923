//! A question, and the conversation that it may depend on.

use std::collections::BTreeSet;

use super::terms::{distinct_terms, words};
use crate::splitting::sentence_starts;

/// English words that point to something in an earlier turn.
const POINTING_WORDS: [&str; 27] = [
    "it", "its", "they", "them", "their", "he", "him", "his", "she", "her", "this", "that", "these", "those", "same",
    "also", "too", "else", "again", "just", "above", "earlier", "previous", "shorter", "more", "said", "say",
];
const CONTINUING_STARTS: [&str; 6] = ["and ", "but ", "so ", "then ", "what about ", "how about "];
/// A question that has no other words than these and those asks about the files as a whole.
const FILE_WORDS: &str = "document file folder text book report paper pdf";
const SUMMARY_WORDS: &str = "summarize summarise summary overview main key point topic content contain cover give write \
    short brief briefly all here kind list sentence one two three few";
/// A question with more terms names its own topic, and its "that" or "it" points to something within it.
const MAX_FOLLOW_UP_TERMS: usize = 5;
/// Only so much of a text is searched for, which bounds the time of a search.
const MAX_QUERY_BYTES: usize = 8 << 10;

#[derive(Clone)]
pub struct Query {
    pub(super) terms: BTreeSet<String>,
    /// Those of the sentences with a question mark, if there are any. The others mostly say how to answer.
    pub(super) asked: BTreeSet<String>,
    /// Those of each earlier question with its answer, the latest first.
    pub(super) earlier: Vec<BTreeSet<String>>,
    is_follow_up: bool,
    is_about_whole: bool,
}

impl Query {
    /// `earlier` has the text of each earlier question with its answer, the latest first.
    pub fn new(question: &str, earlier: &[String]) -> Self {
        let question = &question[..question.floor_char_boundary(MAX_QUERY_BYTES)];
        let (terms, lowered) = (query_terms(question), question.trim_start().to_lowercase());
        let points_back = words(&lowered).any(|word| POINTING_WORDS.contains(&word))
            || CONTINUING_STARTS.iter().any(|start| lowered.starts_with(start));
        let (file_terms, summary_terms) = (query_terms(FILE_WORDS), query_terms(SUMMARY_WORDS));
        let has_no_topic = terms.is_subset(&(&file_terms | &summary_terms));
        // "Summarize that" is about the last answer.
        let is_about_whole = has_no_topic && (earlier.is_empty() || !terms.is_disjoint(&file_terms));
        let is_follow_up = !earlier.is_empty() && (has_no_topic || (points_back && terms.len() <= MAX_FOLLOW_UP_TERMS));
        let sentences = question.split_inclusive('?').filter(|part| part.ends_with('?'));
        let asked = sentences.map(|part| &part[sentence_starts(part).last().unwrap_or_default()..]).collect::<String>();
        let asked = Some(query_terms(&asked)).filter(|asked| !asked.is_empty()).unwrap_or_else(|| terms.clone());
        Self {
            terms,
            asked,
            earlier: earlier.iter().map(|text| query_terms(text)).collect(),
            is_follow_up,
            is_about_whole,
        }
    }

    /// Whether the question makes sense only after the earlier ones.
    pub fn is_follow_up(&self) -> bool {
        self.is_follow_up
    }

    /// Whether it names no topic to search for, as "What are these documents about?" does.
    pub fn is_about_whole(&self) -> bool {
        self.is_about_whole
    }

    /// The same, which also looks for the words of `text`.
    pub fn widened(&self, text: &str) -> Self {
        Self { terms: &self.terms | &query_terms(text), ..self.clone() }
    }
}

pub(super) fn query_terms(text: &str) -> BTreeSet<String> {
    distinct_terms(&text[..text.floor_char_boundary(MAX_QUERY_BYTES)])
}
