//! The `extract` method: sentences that are ranked by their words alone.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rekindle_documents::bm25;
use unicode_segmentation::UnicodeSegmentation;

use super::pieces::{Budget, ranking, sentences};
use crate::Result;

pub(super) fn extract(document: &str, question: Option<&str>, budget: &Budget) -> Result<String> {
    let sentences = sentences(document);
    let index = Index::new(&sentences);
    let scores = question.map_or_else(|| index.rarity(), |question| index.bm25(question));
    let chosen = budget.best_of(&sentences, ranking(&scores))?;
    // Where no sentence fits whole, the best one's start is better than nothing.
    let best = ranking(&scores).next().map_or("", |best| sentences[best]);
    Ok(if chosen.is_empty() { budget.start_of(best)?.to_owned() } else { chosen })
}

fn words(text: &str) -> impl Iterator<Item = String> {
    text.unicode_words().map(str::to_lowercase)
}

/// How often each word stands in each sentence.
pub(super) struct Index {
    sentences: Vec<BTreeMap<String, usize>>,
    sentences_with: HashMap<String, usize>,
}

impl Index {
    pub fn new(sentences: &[&str]) -> Self {
        let mut index = Self { sentences: Vec::new(), sentences_with: HashMap::new() };
        for sentence in sentences {
            let mut counts = BTreeMap::new();
            words(sentence).for_each(|word| *counts.entry(word).or_default() += 1);
            counts.keys().for_each(|word| *index.sentences_with.entry(word.clone()).or_default() += 1);
            index.sentences.push(counts);
        }
        index
    }

    fn idf(&self, word: &str) -> f32 {
        bm25::idf(self.sentences.len(), self.sentences_with.get(word).copied().unwrap_or(0))
    }

    /// How much a sentence says, for its length, that the others do not.
    fn rarity(&self) -> Vec<f32> {
        let score = |counts| self.rarest_first(counts).map(|(_, idf)| idf).sum::<f32>() / (length(counts) + 1.0);
        self.sentences.iter().map(score).collect()
    }

    /// The words of the sentence at `index`, starting with those that set it apart.
    pub fn keywords(&self, index: usize) -> Vec<&str> {
        self.rarest_first(&self.sentences[index]).map(|(word, _)| word).collect()
    }

    fn rarest_first<'a>(&self, counts: &'a BTreeMap<String, usize>) -> impl Iterator<Item = (&'a str, f32)> + use<'a> {
        let mut words: Vec<_> = counts.keys().map(|word| (word.as_str(), self.idf(word))).collect();
        let weight = |&(word, idf): &(&str, f32)| idf * idf * (counts[word] as f32).sqrt();
        words.sort_by(|a, b| weight(b).total_cmp(&weight(a)).then(b.0.len().cmp(&a.0.len())));
        words.into_iter()
    }

    fn bm25(&self, question: &str) -> Vec<f32> {
        let asked: BTreeSet<String> = words(question).collect();
        let mean_length = self.sentences.iter().map(length).sum::<f32>() / self.sentences.len() as f32;
        let score = |counts: &BTreeMap<String, usize>| {
            let length = length(counts);
            let term =
                |(word, &count): (&String, &usize)| bm25::score(self.idf(word), count as f32, length, mean_length);
            counts.iter().filter(|(word, _)| asked.contains(*word)).map(term).sum()
        };
        self.sentences.iter().map(score).collect()
    }
}

fn length(counts: &BTreeMap<String, usize>) -> f32 {
    counts.values().sum::<usize>() as f32
}

#[cfg(test)]
mod tests {
    use super::Index;

    #[test]
    fn bm25_is_the_textbook_formula() {
        let scores = Index::new(&["The cat sat.", "The dog saw the dog there.", "A bird sang."]).bm25("Which DOG?");
        // One of three sentences has the word, twice in six words where the mean is four.
        let expected = (1.0f32 + 2.5 / 1.5).ln() * 2.0 * 2.2 / (2.0 + 1.2 * (0.25 + 0.75 * 6.0 / 4.0));
        assert!((scores[1] - expected).abs() < 1e-6);
        assert_eq!([scores[0], scores[2]], [0.0; 2]);
    }
}
