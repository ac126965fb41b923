//! The part of a row before the state, spelled as each family was trained to read it.

use rekindle_models::{EncoderCheckpoint, EncoderFamily, LayaSettings};

use crate::listing::Listing;
use crate::question::JsonStyle;
use crate::{Error, QuestionType, Result};

const DECISION_TRUTH: [&str; 2] =
    ["No. The statement or question is not satisfied.", "Yes. The statement or question is satisfied."];
const LAYA_TRUTH: [&str; 2] = ["no, the statement does not hold", "yes, the statement holds"];

pub struct Head {
    /// Where its question stands in the request.
    pub path: String,
    pub kind: QuestionType,
    pub tokens: Vec<u32>,
    /// The index of each candidate's marker. Users' text never becomes one.
    pub markers: Vec<usize>,
}

pub fn style(model: &EncoderCheckpoint) -> JsonStyle {
    match model.family {
        EncoderFamily::Decision => JsonStyle::Canonical,
        EncoderFamily::Laya(_) => JsonStyle::Spaced,
    }
}

/// Each piece of a row is tokenized alone.
pub fn encode(model: &EncoderCheckpoint, field: &str, text: &str) -> Result<Vec<u32>> {
    match model.tokenizer.exceeds(text, model.config.row_length) {
        Some(tokens) => Err(beyond_a_row(model, field, tokens)),
        None => model.tokenizer.encode_text(text).map_err(Error::unusable(field)),
    }
}

fn beyond_a_row(model: &EncoderCheckpoint, field: &str, tokens: usize) -> Error {
    let (name, most) = (&model.name, model.config.row_length);
    Error::too_long(field, format!("has at least {tokens} tokens, but {name} takes {most} in all; shorten it"))
}

impl Head {
    pub fn new(model: &EncoderCheckpoint, listing: Listing) -> Result<Self> {
        let (question, special, path) = (listing.question, model.row_tokens, listing.question.path());
        let asked = format!("{} question: {}", question.kind.name(), question.instructions_text(style(model)));
        let mut tokens = [vec![special.start], encode(model, &path, &asked)?, vec![special.separator]].concat();
        let (mut markers, separated) = (Vec::new(), model.family == EncoderFamily::Decision);
        for place in 0..listing.order.len() {
            markers.push(tokens.len());
            tokens.push(special.marker);
            tokens.extend(encode(model, &path, &candidate_text(model, listing, place))?);
            tokens.extend((separated || place + 1 == listing.order.len()).then_some(special.separator));
            if tokens.len() >= model.config.row_length {
                return Err(beyond_a_row(model, &path, tokens.len()));
            }
        }
        let head = Self { path, kind: question.kind, tokens, markers };
        if let EncoderFamily::Laya(settings) = &model.family {
            head.refuse_what_laya_cuts(&model.name, settings)?;
        }
        Ok(head)
    }

    /// Laya's own runtime cuts options and instructions to these sizes, and the model has seen no longer ones.
    fn refuse_what_laya_cuts(&self, model: &str, settings: &LayaSettings) -> Result<()> {
        const OPTION_TOKENS: usize = 49;
        const KEPT_FOR_INSTRUCTIONS: usize = 16;
        let (budget, first, end) = (settings.question_length, self.markers[0], self.tokens.len() - 1);
        let (instructions, options) = (first - 2, end - first);
        let ends = self.markers[1..].iter().chain([&end]);
        let longest = self.markers.iter().zip(ends).map(|(start, end)| end - start).max().unwrap_or_default();

        let share = (budget.saturating_sub(KEPT_FOR_INSTRUCTIONS) / self.markers.len()).clamp(4, OPTION_TOKENS);
        let for_an_option = if options + KEPT_FOR_INSTRUCTIONS > budget { share } else { OPTION_TOKENS };
        let for_instructions = budget.saturating_sub(options).max(8);
        let (what, tokens, most) = if longest > for_an_option {
            ("an option", longest, for_an_option)
        } else if instructions > for_instructions {
            ("instructions", instructions, for_instructions)
        } else {
            return Ok(());
        };
        let reason = format!("has {what} of {tokens} tokens, where {model} has room for {most}; shorten the question");
        Err(Error::too_long(&self.path, reason))
    }
}

/// The text after the marker at this place in the listing.
fn candidate_text(model: &EncoderCheckpoint, Listing { question, order }: Listing, place: usize) -> String {
    let (index, is_laya) = (order[place], model.family != EncoderFamily::Decision);
    let (name, description) = (&question.candidates[index].name, &question.candidates[index].description);
    let text = match (question.kind, description.as_ref().map(|content| style(model).text(content))) {
        (QuestionType::Score, description) => format!("level {place}: {}", description.unwrap_or_default()),
        (QuestionType::Choice, None) => name.clone(),
        (QuestionType::Noul, description) if !is_laya => description.unwrap_or_else(|| DECISION_TRUTH[index].into()),
        (QuestionType::Noul, None) => format!("{name}: {}", LAYA_TRUTH[index]),
        (_, Some(description)) => format!("{name}: {description}"),
    };
    if is_laya { format!(" {text}") } else { text }
}
