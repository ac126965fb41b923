//! `bench documents`: how right and how soon the answers from a searched folder are.

mod answering;
mod plan;
mod report;

use std::time::Instant;

use answering::{Answerer, Outcome, Way};
use anyhow::{Context, Result};
pub use plan::Plan;
use rekindle_engine::{Engine, Options, TierOptions};
use rekindle_models::Checkpoint;

use crate::method::{empty_cache, without_lower_tiers};
use crate::process::ScratchFolder;
use crate::report::{Report, Subject};

/// The disk tier must evict no section. It takes only what is written to it.
const DISK_BYTES: u64 = 1 << 40;

/// Times to the first token, of the same questions.
struct Timing {
    sections: Vec<Outcome>,
    pasted: Vec<Outcome>,
}

pub fn run(checkpoint: &Checkpoint, options: &Options, plan: &Plan, answer_tokens: usize) -> Result<Report> {
    let cache = options.tiers.directory.as_ref().context("this user has no cache folder; give --cache-dir")?;
    let scratch = ScratchFolder::beside_cache(cache)?;
    let tiers =
        TierOptions { directory: Some(scratch.path().into()), disk_bytes: Some(DISK_BYTES), ..TierOptions::default() };
    let with_disk = Options { tiers, ..options.clone() };
    let load = |options: &Options| Answerer::new(Engine::load(checkpoint, options)?, plan);

    eprintln!("loading {}", checkpoint.name());
    let answerer = load(&with_disk)?;
    let subject = Subject::new(answerer.engine().model());
    eprintln!("reading {} sections", plan.files.section_ids().len());
    answerer.read_sections()?;
    eprintln!("answering from sections");
    let sections = answerer.answer_all(Way::Sections, answer_tokens)?;
    eprintln!("timing from memory");
    let from_memory = time(&answerer, &plan.timed[0], false)?;
    drop(answerer);

    eprintln!("timing from disk");
    let start = Instant::now();
    let answerer = load(&with_disk)?;
    let load_seconds = start.elapsed().as_secs_f64();
    let from_disk = time(&answerer, &plan.timed[1], true)?;
    drop(answerer);

    let answerer = load(&without_lower_tiers(options))?;
    eprintln!("answering from the right file");
    let right_file = answerer.answer_all(Way::RightFile, answer_tokens)?;
    eprintln!("answering from pasted passages");
    let pasted = answerer.answer_all(Way::Pasted, answer_tokens)?;
    Ok(report::report(subject, plan, [right_file, pasted, sections], [from_memory, from_disk], load_seconds))
}

/// The two ways take turns in going first.
fn time(answerer: &Answerer, cases: &[plan::Case], from_disk: bool) -> Result<Timing> {
    let mut timing = Timing { sections: Vec::new(), pasted: Vec::new() };
    for (index, case) in cases.iter().enumerate() {
        let mut sides = [(Way::Sections, &mut timing.sections), (Way::Pasted, &mut timing.pasted)];
        sides.rotate_left(index % 2);
        for (way, outcomes) in sides {
            answerer.engine().flush()?;
            if from_disk {
                empty_cache(answerer.engine())?;
            }
            outcomes.push(answerer.answer(way, case, 1)?);
        }
    }
    Ok(timing)
}
