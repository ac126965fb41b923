//! The `summary` and `notes` methods: the sender writes for the receiver.

use rekindle_engine::{Request, Sampling};

use super::pieces::Budget;
use crate::{Packer, Result};

/// Small models fall into loops when they write greedily at length.
const FREQUENCY_PENALTY: f32 = 0.2;

pub(super) fn summary(packer: &mut Packer, question: Option<&str>, budget: &Budget) -> Result<String> {
    write(packer, "Summarize the document", question, budget)
}

pub(super) fn notes(packer: &mut Packer, question: Option<&str>, budget: &Budget) -> Result<String> {
    write(packer, "List the facts in the document, one to a line that starts with a dash,", question, budget)
}

fn write(packer: &mut Packer, task: &str, question: Option<&str>, budget: &Budget) -> Result<String> {
    let words = (budget.tokens * 3).div_ceil(4);
    let focus = question.map_or_else(
        || "Keep its names, numbers and dates.".to_owned(),
        |question| format!("Keep all that is needed to answer this question: {question}"),
    );
    let instruction = packer.agent.instruction(&format!("{task} in at most {words} words. {focus}"))?;
    let prompt = [packer.cached_tokens()?, instruction].concat();
    let sampling = Sampling { frequency_penalty: FREQUENCY_PENALTY, ..Sampling::default() };
    let request = Request { max_tokens: Some(budget.tokens), sampling, ..packer.agent.request(prompt) };
    Ok(budget.start_of(packer.complete(request)?.0.trim_start())?.to_owned())
}
