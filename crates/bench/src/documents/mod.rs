//! `bench documents`: how right and how soon the answers from a searched folder are.

mod answering;
mod new_process;
mod plan;
mod report;

use answering::{Answerer, FirstToken, Way};
use anyhow::{Context, Result};
use new_process::Asker;
use plan::Case;
pub use plan::Plan;
use rekindle_engine::{Engine, Options, TierOptions};
use rekindle_models::Checkpoint;

use crate::method::without_lower_tiers;
use crate::process::ScratchFolder;
use crate::report::{Report, Subject};

/// The disk tier must evict no section. It takes only what is written to it.
const DISK_BYTES: u64 = 1 << 40;

/// Times to the first token, of the same questions.
struct Timing {
    sections: Vec<FirstToken>,
    pasted: Vec<FirstToken>,
}

/// `model_arguments` make this program load the same model.
pub fn run(
    checkpoint: &Checkpoint,
    options: &Options,
    model_arguments: &[String],
    plan: &Plan,
    answer_tokens: usize,
) -> Result<Report> {
    let cache = options.tiers.directory.as_ref().context("this user has no cache folder; give --cache-dir")?;
    let scratch = ScratchFolder::beside_cache(cache)?;
    let directory = Some(scratch.path().join("cache"));
    let tiers = TierOptions { directory, disk_bytes: Some(DISK_BYTES), ..TierOptions::default() };
    let load = |options: &Options| Answerer::new(Engine::load(checkpoint, options)?, plan);

    eprintln!("loading {}", checkpoint.name());
    let answerer = load(&Options { tiers, ..options.clone() })?;
    let subject = Subject::new(answerer.engine().model());
    eprintln!("reading {} sections", plan.files.section_ids().len());
    answerer.read_sections()?;
    eprintln!("answering from sections");
    let sections = answerer.answer_all(Way::Sections, answer_tokens)?;
    eprintln!("timing in this process");
    let in_this_process = time(&plan.timed[0], |way, case| answerer.first_token(way, case))?;
    answerer.engine().flush()?;
    drop(answerer);

    eprintln!("timing in new processes");
    let asker = Asker::new(scratch.path(), model_arguments, plan)?;
    // The first start under a cache folder hashes the weights.
    asker.first_token(Way::Pasted, &plan.scored[0])?;
    let in_new_processes = time(&plan.timed[1], |way, case| asker.first_token(way, case))?;

    let answerer = load(&without_lower_tiers(options))?;
    eprintln!("answering from the right file");
    let right_file = answerer.answer_all(Way::RightFile, answer_tokens)?;
    eprintln!("answering from pasted passages");
    let pasted = answerer.answer_all(Way::Pasted, answer_tokens)?;
    Ok(report::report(subject, plan, [right_file, pasted, sections], [in_this_process, in_new_processes]))
}

/// The two ways take turns in going first.
fn time(cases: &[Case], first_token: impl Fn(Way, &Case) -> Result<FirstToken>) -> Result<Timing> {
    let mut timing = Timing { sections: Vec::new(), pasted: Vec::new() };
    for (index, case) in cases.iter().enumerate() {
        let mut sides = [(Way::Sections, &mut timing.sections), (Way::Pasted, &mut timing.pasted)];
        sides.rotate_left(index % 2);
        for (way, times) in sides {
            times.push(first_token(way, case)?);
        }
    }
    Ok(timing)
}
