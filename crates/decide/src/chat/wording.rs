//! What a chat model is told, and the replies whose probabilities are read.

use crate::QuestionType;
use crate::listing::Listing;
use crate::question::JsonStyle;

/// A state that says nothing, on which a model shows which labels it favours anyway.
pub const BLANK_STATE: &str = "N/A";

/// A reply that starts with any of these means no, or yes. A small model spreads its answer over them.
const NO_AND_YES: [[&str; 4]; 2] = [["No", "no", " No", " no"], ["Yes", "yes", " Yes", " yes"]];

pub struct Wording {
    pub question: String,
    /// For each candidate, in the listing's order, the starts of a reply that stand for it.
    pub spellings: Vec<Vec<String>>,
}

impl Wording {
    pub fn of(Listing { question, order }: Listing) -> Self {
        let mut text = format!("{}\n", question.instructions_text(JsonStyle::Spaced).trim());
        let described = |&index: &usize| {
            let candidate = &question.candidates[index];
            let description = candidate.description.as_ref().map(|text| JsonStyle::Spaced.text(text).trim().to_owned());
            match question.kind {
                QuestionType::Choice => (candidate.name.trim().to_owned(), description),
                QuestionType::Noul => (NO_AND_YES[index][0].to_owned(), description),
                QuestionType::Score => (description.unwrap_or_default(), None),
            }
        };
        let labels: Vec<_> = order.iter().map(described).collect();
        let line = |(label, description): &(String, Option<String>)| match description {
            Some(description) => format!("- {label}: {description}\n"),
            None => format!("- {label}\n"),
        };
        let spellings = if question.kind == QuestionType::Noul {
            text.extend(labels.iter().rev().filter(|(_, description)| description.is_some()).map(line));
            // Told to "Answer Yes or No.", SmolLM2 says no to most questions whose answer is yes.
            text += "Answer:";
            order.iter().map(|&index| NO_AND_YES[index].map(String::from).into()).collect()
        } else {
            text += "Options:\n";
            text.extend(labels.iter().map(line));
            text += "Answer with one option.";
            // After a quotation mark, a model copies a name as it is spelled.
            labels.iter().map(|(label, _)| vec![format!("The answer is \"{label}")]).collect()
        };
        Self { question: text, spellings }
    }
}
