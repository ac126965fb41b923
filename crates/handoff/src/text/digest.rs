//! The `digest` method: the receiver reads an outline, and for each question asks for a few of its passages.

use rekindle_engine::Request;

use super::extract::Index;
use super::pieces::{Budget, sentences, split_at};
use crate::{Agent, Recipe, Result};

/// A line of the outline needs about so many tokens to say anything.
const LINE_TOKENS: usize = 16;
const MAX_KEYWORDS: usize = 24;
const TITLE: &str = "Outline, with the keywords of each numbered passage:";

/// The outline, and the passages that it numbers from 1.
pub(super) fn outline<'a>(document: &'a str, recipe: &Recipe, budget: &Budget) -> Result<(String, Vec<&'a str>)> {
    // Passages are as long as lets each look-up bring a whole one, unless the outline then had too many lines.
    let [max_lookups, max_fetch_bytes] = limits(recipe);
    let length = (max_fetch_bytes / max_lookups).max(document.len() / (budget.tokens / LINE_TOKENS).max(1));
    let (mut offset, mut next) = (0, 0);
    let starts = sentences(document).into_iter().filter_map(|sentence| {
        let start = offset;
        offset += sentence.len();
        (start >= next).then(|| {
            next = start + length;
            start
        })
    });
    let passages = split_at(document, starts);

    let index = Index::new(&passages);
    let keywords: Vec<_> = (0..passages.len()).map(|passage| index.keywords(passage)).collect();
    let outline = |count: usize| {
        let line = |(number, words): (usize, &Vec<&str>)| {
            format!("\n[{number}] {}", words[..count.min(words.len())].join(" "))
        };
        TITLE.to_owned() + &(1..).zip(&keywords).map(line).collect::<String>()
    };
    let count = budget.most_that_fit(MAX_KEYWORDS, outline)?;
    Ok((if count > 0 { outline(count) } else { String::new() }, passages))
}

fn limits(recipe: &Recipe) -> [usize; 2] {
    [recipe.max_lookups, recipe.max_fetch_bytes].map(|limit| limit.expect("a digest's recipe has limits"))
}

pub(crate) struct Digest {
    passages: Vec<String>,
    max_lookups: usize,
    max_fetch_bytes: usize,
}

impl Digest {
    pub fn new(passages: Vec<String>, recipe: &Recipe) -> Self {
        let [max_lookups, max_fetch_bytes] = limits(recipe);
        Self { passages, max_lookups, max_fetch_bytes }
    }

    pub fn bytes(&self) -> usize {
        self.passages.iter().map(|passage| size_of::<String>() + passage.len()).sum()
    }

    /// Lets the model, which has the outline as its `opening`, choose passages. Returns them as an addition to the
    /// outline, and how many of their bytes it holds.
    pub fn fetch(&self, agent: &Agent, opening: &[u32], question: &str) -> Result<(String, usize)> {
        let (count, most) = (self.passages.len(), self.max_lookups);
        agent.model().check_text_fits("the question", question)?;
        let instruction = format!(
            "Which passages would answer this question: {question}\n\
             Give only their numbers, at most {most}, the likeliest first."
        );
        let digits = count.to_string().len();
        let grammar = format!(r#"start: /[1-9][0-9]{{0,{}}}(, [1-9][0-9]{{0,{0}}}){{0,{}}}/"#, digits - 1, most - 1);
        let request = Request {
            grammar: Some(agent.model().lark_grammar(grammar)?),
            shared_tokens: opening.len(),
            ..agent.request([opening, &agent.instruction(&instruction)?].concat())
        };
        let choice = agent.engine.submit(request)?.wait()?.text();

        let (mut addition, mut fetched, mut seen) = (String::new(), 0, Vec::new());
        for number in choice.split(", ").filter_map(|number| number.parse::<usize>().ok()) {
            let Some(passage) = self.passages.get(number - 1).filter(|_| !seen.contains(&number)) else { continue };
            let passage = passage[..passage.floor_char_boundary(self.max_fetch_bytes - fetched)].trim_end();
            if !passage.is_empty() {
                addition += &format!("\n\nPassage {number}:\n{passage}");
                fetched += passage.len();
            }
            seen.push(number);
        }
        agent.model().check_text_fits("the fetched passages", &addition)?;
        Ok((addition, fetched))
    }
}
