//! `rekindle bench handoff`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use rekindle_bench::handoff::{self, Condition, Plan};

use super::options::{MAX_TOKENS, count};
use super::report::ReportArgs;
use crate::cli::model_args::ModelArgs;
use crate::cli::overwrite::Inputs;
use crate::cli::stdio;
use crate::cli::wrong_call::WrongCall;

/// Measure each hand-off method's bytes and times, and how well the receiver then answers
#[derive(clap::Args)]
pub struct Args {
    /// Methods such as B2, or single conditions such as 'B2|bits=4' [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    conditions: Vec<String>,
    /// List the conditions, and run nothing
    #[arg(long)]
    list: bool,
    /// Also ask the questions of this file in SQuAD's format; may be repeated
    #[arg(long, value_name = "FILE")]
    squad: Vec<PathBuf>,
    /// Leave out the planted facts
    #[arg(long, requires = "squad")]
    no_planted: bool,
    /// Documents in each family
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count(1, 10_000))]
    documents: usize,
    /// The fewest tokens in a document
    #[arg(long, value_name = "N", default_value_t = 1500, value_parser = count(1, MAX_TOKENS))]
    document_tokens: usize,
    /// Questions on each document
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = count(1, 1000))]
    questions: usize,
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = 48, value_parser = count(1, MAX_TOKENS))]
    answer_tokens: usize,
    /// Chooses the facts, their filler, and the questions
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Another model that receives; only the text methods can then run
    #[arg(long, value_name = "MODEL")]
    receiver: Option<String>,
    /// Reuse the trials that earlier runs of the same setting have finished in --out
    #[arg(long, requires = "out")]
    resume: bool,
    #[command(flatten)]
    report: ReportArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let conditions = choose(&args.conditions, args.receiver.is_some())?;
    if args.list {
        return conditions.iter().try_for_each(|condition| stdio::print(format!("{}\n", condition.name)));
    }
    let in_folder = |name: &str| args.report.folder().map(|folder| folder.join(name));
    let journal = in_folder("handoff-trials.jsonl");
    if args.resume && journal.is_none() {
        bail!(WrongCall("--resume needs the folder of the earlier run as --out".into()));
    }
    let inputs = Inputs::of_model(&args.model).and(&args.squad);
    let inputs = args.receiver.as_deref().into_iter().fold(inputs, Inputs::and_model);
    inputs.protect(&Vec::from_iter(in_folder("handoff.csv").into_iter().chain(journal.clone())))?;
    let Args { documents, document_tokens: tokens, questions, answer_tokens, seed, resume, .. } = args;
    let (planted, squad_files) = (!args.no_planted, args.squad);
    let plan =
        Plan { planted, squad_files, documents, tokens, questions, answer_tokens, seed, conditions, journal, resume };
    args.report.publish("handoff", &inputs, || {
        let receiver = args.receiver.map(|receiver| args.model.open_other(&receiver)).transpose()?;
        handoff::run(&args.model.open()?, receiver.as_ref(), &args.model.options(), &plan)
    })
}

fn choose(names: &[String], other_receiver: bool) -> Result<Vec<Condition>> {
    let mut all = Condition::all();
    let is_named = |condition: &Condition, name: &str| {
        [condition.code(), &condition.name].iter().any(|own| own.eq_ignore_ascii_case(name.trim()))
    };
    for name in names {
        match all.iter().find(|condition| is_named(condition, name)) {
            None => bail!(WrongCall(format!("there is no condition {name:?}; --list shows them"))),
            Some(condition) if other_receiver && condition.sends_kv() => {
                bail!(WrongCall(format!("{name} sends KV, which only the sender's weights can use; drop --receiver")))
            }
            Some(_) => {}
        }
    }
    all.retain(|condition| names.is_empty() || names.iter().any(|name| is_named(condition, name)));
    all.retain(|condition| !(other_receiver && condition.sends_kv()));
    Ok(all)
}
