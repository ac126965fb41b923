//! Facts that no model can know, planted between the sentences of ordinary prose.

use anyhow::{Result, ensure};
use rekindle_models::Tokenizer;

use super::task::{Document, Family, Plan};
use crate::squad::Question;

/// Paragraphs on unrelated subjects, one to a line, written for this benchmark by a language model.
const FILLER: &str = include_str!("filler.txt");

/// What is asked about, and the things that may have it. Each fact of a document has a thing of its own.
const SUBJECTS: [(&str, [&str; 6]); 6] = [
    ("access code", ["north gate", "boiler room", "archive", "roof garden", "loading dock", "wine cellar"]),
    ("serial number", ["telescope", "espresso machine", "generator", "grand piano", "forklift", "microscope"]),
    ("account number", ["chess club", "flower shop", "animal shelter", "youth choir", "fire brigade", "taxi firm"]),
    ("ticket number", ["broken lift", "lost suitcase", "leaking tap", "noisy fan", "cracked window", "late parcel"]),
    ("phone extension", ["night porter", "head nurse", "payroll office", "school librarian", "caretaker", "dentist"]),
    ("order number", ["blue curtains", "oak table", "wedding cake", "spare tyres", "garden hose", "winter coats"]),
];

pub(super) fn family(tokenizer: &Tokenizer, plan: &Plan) -> Result<Family> {
    let mut subjects: Vec<(&str, &str)> =
        SUBJECTS.iter().flat_map(|(property, things)| things.map(|thing| (*property, thing))).collect();
    ensure!(
        plan.questions <= subjects.len(),
        "a document has at most {} planted facts; lower --questions",
        subjects.len()
    );
    let mut random = fastrand::Rng::with_seed(plan.seed);
    let mut document = || {
        let mut paragraphs = filler(&mut random, tokenizer, plan.tokens)?;
        random.shuffle(&mut subjects);
        let mut plant = |&(property, thing): &(&str, &str)| {
            let value = random.u32(1000..10_000).to_string();
            let paragraph = random.usize(..paragraphs.len());
            let place = random.usize(..=paragraphs[paragraph].len());
            paragraphs[paragraph].insert(place, format!("The {property} for the {thing} is {value}."));
            Question { text: format!("What is the {property} for the {thing}?"), answers: vec![value] }
        };
        let questions = subjects[..plan.questions].iter().map(&mut plant).collect();
        let text = paragraphs.iter().map(|sentences| sentences.join(" ")).collect::<Vec<_>>().join("\n\n");
        Ok(Document { tokens: tokenizer.encode_text(&text)?.len(), text, questions })
    };
    Ok(Family {
        name: "synthetic".to_owned(),
        documents: (0..plan.documents).map(|_| document()).collect::<Result<_>>()?,
    })
}

/// Paragraphs in a random order, as their sentences. None comes twice before all have come once.
fn filler(random: &mut fastrand::Rng, tokenizer: &Tokenizer, tokens: usize) -> Result<Vec<Vec<String>>> {
    let mut all: Vec<&str> = FILLER.lines().collect();
    random.shuffle(&mut all);
    let (mut paragraphs, mut length) = (Vec::new(), 0);
    for paragraph in all.iter().cycle() {
        paragraphs.push(paragraph.split_inclusive(". ").map(|sentence| sentence.trim_end().to_owned()).collect());
        length += tokenizer.encode_text(paragraph)?.len().max(1);
        if length >= tokens {
            break;
        }
    }
    Ok(paragraphs)
}
