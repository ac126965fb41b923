//! A question, and the conversation that it may depend on.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::terms::{distinct_terms, words};
use crate::splitting::sentence_starts;

/// English words that point to something in an earlier turn.
const POINTING_WORDS: [&str; 25] = [
    "it", "its", "they", "them", "their", "he", "him", "his", "she", "her", "this", "that", "these", "those", "same",
    "also", "too", "else", "again", "just", "above", "earlier", "previous", "shorter", "more",
];
const CONTINUING_STARTS: [&str; 6] = ["and ", "but ", "so ", "then ", "what about ", "how about "];
/// A question that has no other words than these and those asks about the files as a whole.
const FILE_WORDS: &str = "document file folder text book report paper pdf";
const SUMMARY_REQUESTS: &str = "summarize summarise summary overview";
const SUMMARY_WORDS: &str = "main key point topic content contain cover give write \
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
    /// What a summary is asked of. It is empty for any other question.
    summarized: BTreeSet<String>,
    is_follow_up: bool,
    is_about_whole: bool,
}

impl Query {
    /// `earlier` has the text of each earlier question with its answer, the latest first.
    pub fn new(question: &str, earlier: &[String]) -> Self {
        let question = &*without_middle(question, MAX_QUERY_BYTES);
        let (terms, lowered) = (distinct_terms(question), question.trim_start().to_lowercase());
        let [file_terms, requests, summary_terms] = [FILE_WORDS, SUMMARY_REQUESTS, SUMMARY_WORDS].map(query_terms);
        let topic = &(&(&terms - &file_terms) - &requests) - &summary_terms;
        let summarized = if terms.is_disjoint(&requests) { BTreeSet::new() } else { topic.clone() };
        // "Summarize this contract" is about the files, and "Summarize that" about the last answer.
        let has_word_for_files = summarized.len() == 1 && words(&lowered).any(|word| ["this", "these"].contains(&word));
        let is_about_whole =
            has_word_for_files || (topic.is_empty() && (earlier.is_empty() || !terms.is_disjoint(&file_terms)));
        let is_follow_up =
            !earlier.is_empty() && (topic.is_empty() || (points_back(&lowered) && terms.len() <= MAX_FOLLOW_UP_TERMS));
        let sentences = question.split_inclusive('?').filter(|part| part.ends_with('?'));
        let asked = sentences.map(|part| &part[sentence_starts(part).last().unwrap_or_default()..]).collect::<String>();
        let asked = Some(query_terms(&asked)).filter(|asked| !asked.is_empty()).unwrap_or_else(|| terms.clone());
        Self {
            terms,
            asked: if summarized.is_empty() { asked } else { summarized.clone() },
            summarized,
            earlier: earlier.iter().map(|text| query_terms(text)).collect(),
            is_follow_up,
            is_about_whole,
        }
    }

    /// Whether the question makes sense only after the earlier ones.
    pub fn is_follow_up(&self) -> bool {
        self.is_follow_up
    }

    /// Whether a follow-up has words enough to be about something new. With one, as in "Who approves it?", any section
    /// that has the word would seem to fit.
    pub fn may_name_topic(&self) -> bool {
        self.asked.len() > 1
    }

    pub(super) fn summarizes_file_named(&self, name: &str) -> bool {
        !self.summarized.is_empty() && self.summarized.is_subset(&query_terms(name))
    }

    /// Whether it names no topic to search for, as "What are these documents about?" does.
    pub(super) fn is_about_whole(&self) -> bool {
        self.is_about_whole
    }

    /// The same, which also looks for the words of `text`.
    pub fn widened(&self, text: &str) -> Self {
        Self { terms: &self.terms | &query_terms(text), ..self.clone() }
    }
}

fn points_back(lowered: &str) -> bool {
    let words = Vec::from_iter(words(lowered));
    let is_file_word = |word: &str| FILE_WORDS.split(' ').any(|known| known == word.trim_end_matches('s'));
    let points = |at| match words[at..] {
        // "Is it allowed to" and "this document" need no earlier turn.
        ["it", _, "to", ..] | ["it", "s" | "is", _, "to", ..] => false,
        ["this" | "these", next, ..] if is_file_word(next) => false,
        ["you", "said" | "say", ..] => true,
        _ => POINTING_WORDS.contains(&words[at]),
    };
    (0..words.len()).any(points) || CONTINUING_STARTS.iter().any(|start| lowered.starts_with(start))
}

/// About `max_bytes` of `text`. A question stands before or after a long text that is pasted with it.
pub fn without_middle(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    let (end, start) = (text.floor_char_boundary(max_bytes / 2), text.ceil_char_boundary(text.len() - max_bytes / 2));
    format!("{} … {}", &text[..end], &text[start..]).into()
}

pub(super) fn query_terms(text: &str) -> BTreeSet<String> {
    distinct_terms(&without_middle(text, MAX_QUERY_BYTES))
}
