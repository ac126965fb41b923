//! What a chat model is told, and the replies whose probabilities are read.

use crate::QuestionType;
use crate::job::Listing;
use crate::question::JsonStyle;

/// A state that says nothing, on which a model shows which labels it favours anyway.
pub const BLANK_STATE: &str = "N/A";

pub struct Wording {
    pub question: String,
    /// The start of the reply that each candidate stands for, in the listing's order.
    pub replies: Vec<String>,
}

impl Wording {
    pub fn of(Listing { question, order }: Listing) -> Self {
        let mut text = format!("{}\n", question.instructions_text(JsonStyle::Spaced).trim());
        let described = |&index: &usize| {
            let candidate = &question.candidates[index];
            let description = candidate.description.as_ref().map(|text| JsonStyle::Spaced.text(text).trim().to_owned());
            match question.kind {
                QuestionType::Choice => (candidate.name.trim().to_owned(), description),
                QuestionType::Noul => (["No", "Yes"][index].to_owned(), description),
                QuestionType::Score => (description.unwrap_or_default(), None),
            }
        };
        let mut labels: Vec<_> = order.iter().map(described).collect();
        let line = |(label, description): &(String, Option<String>)| match description {
            Some(description) => format!("- {label}: {description}\n"),
            None => format!("- {label}\n"),
        };
        if question.kind == QuestionType::Noul {
            text.extend(labels.iter().rev().filter(|(_, description)| description.is_some()).map(line));
            text += &format!("Answer {} or {}.", labels[1].0, labels[0].0);
        } else {
            text += "Options:\n";
            text.extend(labels.iter().map(line));
            text += "Answer with one option.";
            // After a quotation mark, a model copies a name as it is spelled.
            labels.iter_mut().for_each(|(label, _)| label.insert_str(0, "The answer is \""));
        }
        Self { question: text, replies: labels.into_iter().map(|(label, _)| label).collect() }
    }
}
