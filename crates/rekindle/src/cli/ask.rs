//! `rekindle ask`

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::reply_args::ReplyArgs;
use super::{ModelArgs, WrongCall, input, output};

/// Answer questions about a document, which is read only once
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  rekindle ask handbook.md \"How many days of leave do I get?\" \"Who approves it?\""
)]
pub struct Args {
    /// A text file, or - for standard input
    source: PathBuf,
    /// With none, each line of standard input is a question
    #[arg(value_name = "QUESTION")]
    questions: Vec<String>,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let generation = args.reply.generation()?;
    if args.questions.is_empty() && input::is_stdin(&args.source) {
        bail!(WrongCall("standard input holds the document, so give the questions as arguments".to_owned()));
    }
    if args.questions.iter().any(|question| question.trim().is_empty()) {
        bail!(WrongCall("a question is empty".to_owned()));
    }
    let text = input::read_document(&args.source)?;
    let document = args.model.load_model()?.document(&text)?;
    let answer = |question: &str| output::print(document.ask(question, &generation)?, args.reply.json).map(drop);

    if args.questions.is_empty() {
        output::with_reading_bar(document.read()?).0.wait()?;
        return input::for_each_line(answer);
    }
    args.questions.iter().try_for_each(|question| answer(question))
}
