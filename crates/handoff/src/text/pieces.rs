//! Cuts a text into pieces, and puts the best of them together within a budget.

use rekindle_models::Tokenizer;
use unicode_segmentation::UnicodeSegmentation;

use crate::Result;

/// No tokenizer gets anywhere near this on average, so a budget never reaches further into a text.
const MAX_TOKEN_BYTES: usize = 64;

/// Each with the blank space after it, so that together they are the text.
pub(super) fn sentences(text: &str) -> Vec<&str> {
    // Unicode ends a sentence at every line break, which in wrapped prose is just a space.
    let mut unwrapped = text.as_bytes().to_vec();
    for (index, window) in text.as_bytes().windows(3).enumerate() {
        if window[1] == b'\n' && window[0] != b'\n' && window[2].is_ascii_alphabetic() {
            unwrapped[index + 1] = b' ';
        }
    }
    let unwrapped = String::from_utf8(unwrapped).expect("one ASCII character has replaced another");
    let starts = unwrapped.split_sentence_bound_indices().filter(|(_, sentence)| !sentence.trim().is_empty());
    split_at(text, starts.map(|(start, _)| start))
}

/// The pieces of `text` that begin at `starts`, which rise. The first piece also takes what lies before it.
pub(super) fn split_at(text: &str, starts: impl Iterator<Item = usize>) -> Vec<&str> {
    let mut previous = 0;
    starts.skip(1).chain([text.len()]).map(|end| &text[std::mem::replace(&mut previous, end)..end]).collect()
}

pub(super) struct Budget {
    pub tokenizer: Tokenizer,
    pub tokens: usize,
}

impl Budget {
    pub fn count(&self, text: &str) -> Result<usize> {
        Ok(self.tokenizer.encode_text(text.trim_end())?.len())
    }

    /// The longest start of `text` that fits, and ends with a whole word.
    pub fn start_of<'a>(&self, text: &'a str) -> Result<&'a str> {
        let reach = &text[..text.floor_char_boundary(self.tokens.saturating_mul(MAX_TOKEN_BYTES))];
        let ends: Vec<usize> = reach.split_word_bound_indices().map(|(start, word)| start + word.len()).collect();
        let fitting = self.most_that_fit(ends.len(), |words| text[..ends[words - 1]].to_owned())?;
        Ok(&text[..fitting.checked_sub(1).map_or(0, |last| ends[last])])
    }

    /// The best `pieces` that fit, in their own order. `ranking` lists their indices, the best first.
    pub fn best_of(&self, pieces: &[&str], ranking: impl Iterator<Item = usize>) -> Result<String> {
        let (mut chosen, mut left) = (Vec::new(), self.tokens);
        for index in ranking {
            if left == 0 {
                break;
            }
            // After a space, as it will stand, a word often takes fewer tokens than alone.
            if let Some(rest) = left.checked_sub(self.count(&format!(" {}", pieces[index]))?) {
                left = rest;
                chosen.push(index);
            }
        }
        let joined = |count: usize| {
            let mut indices = chosen[..count].to_vec();
            indices.sort_unstable();
            indices.into_iter().map(|index| pieces[index]).collect()
        };
        Ok(joined(self.most_that_fit(chosen.len(), joined)?))
    }

    /// The largest count, up to `most`, whose `text` fits. Texts grow with their count.
    pub fn most_that_fit(&self, most: usize, text: impl Fn(usize) -> String) -> Result<usize> {
        let (mut fits, mut too_many) = (0, most + 1);
        while too_many - fits > 1 {
            let middle = fits.midpoint(too_many);
            *(if self.count(&text(middle))? <= self.tokens { &mut fits } else { &mut too_many }) = middle;
        }
        Ok(fits)
    }
}

/// The indices of `scores`, the highest first and equal ones in their order.
pub(super) fn ranking(scores: &[f32]) -> impl Iterator<Item = usize> {
    let mut indices: Vec<usize> = (0..scores.len()).collect();
    indices.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    indices.into_iter()
}

#[cfg(test)]
mod tests {
    use super::sentences;

    #[test]
    fn a_wrapped_line_goes_on_but_a_paragraph_or_an_item_ends_a_sentence() {
        let expected = ["# Leave\n\n", "You get 25\ndays. ", "Ask first!\n", "- one\n", "- two"];
        assert_eq!(sentences(&expected.concat()), expected);
    }
}
