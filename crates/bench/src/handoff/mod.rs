//! `bench handoff`: what each way of handing off a document costs, and how well the receiver then answers.

mod conditions;
mod journal;
mod planted;
mod report;
mod results;
mod squad;
mod task;
mod trial;

use anyhow::Result;
pub use conditions::Condition;
use journal::Journal;
use rekindle_engine::{Engine, Options};
use rekindle_handoff::{Agent, Packer, Source};
use rekindle_models::Checkpoint;
use task::Family;
pub use task::Plan;
use trial::Bench;

use crate::method::{empty_cache, without_lower_tiers};
use crate::report::{Report, Subject};

/// Without a `receiver`, the sender's model is both.
pub fn run(sender: &Checkpoint, receiver: Option<&Checkpoint>, options: &Options, plan: &Plan) -> Result<Report> {
    let tokenizer = sender.tokenizer()?;
    let mut families = Vec::from_iter(plan.planted.then(|| planted::family(&tokenizer, plan)).transpose()?);
    for path in &plan.squad_files {
        families.push(squad::family(path, &tokenizer, plan)?);
    }
    let load = |checkpoint| Engine::load(checkpoint, &without_lower_tiers(options));
    let sending = load(sender)?;
    let receiving = receiver.map_or_else(|| Ok(sending.clone()), load)?;
    let bench = Bench::new(receiving.clone(), plan.answer_tokens)?;
    let mut journal = Journal::open(plan, [&sending, &receiving])?;

    let mut trials = Vec::new();
    for Family { name, documents } in &families {
        for (index, document) in documents.iter().enumerate() {
            // Within a document, salts keep each run from finding what another has read.
            empty_cache(&sending)?;
            empty_cache(&receiving)?;
            let (agent, source) = (Agent::new(sending.clone()), Source::document(&document.text)?);
            let mut go_on = |_, _, _| std::ops::ControlFlow::Continue(());
            let mut packer = Packer::new(&agent, &source, &mut go_on);
            for condition in &plan.conditions {
                let trial =
                    journal.recall_or_run(document, condition, || bench.run(&mut packer, document, condition))?;
                let (right, asked) = (trial.right(), document.questions.len());
                eprintln!("{name} {}/{}, {}: {right} of {asked}", index + 1, documents.len(), condition.name);
                trials.push(trial);
            }
        }
    }
    let summaries = results::summarize([sending.model(), receiving.model()], plan, &families, &trials);
    report::report(Subject::new(sending.model()), plan.seed, &families, &summaries)
}
