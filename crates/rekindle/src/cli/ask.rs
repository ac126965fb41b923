//! `rekindle ask`

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::documents::DocumentArgs;
use super::editor::{Editor, go_on_after};
use super::model_args::ModelArgs;
use super::output::{self, Printer};
use super::overwrite::Inputs;
use super::reply_args::ReplyArgs;
use super::wrong_call::WrongCall;
use super::{input, stdio};
use crate::Generation;

/// Answer questions about files or folders, which are read only once
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  rekindle ask handbook.pdf \"How many days of leave do I get?\" \"Who approves it?\"\n  \
    rekindle ask contracts/ \"When does the lease end?\""
)]
pub struct Args {
    /// A text, PDF, Office, EPUB or HTML file, a folder or a context file, or - for standard input
    source: PathBuf,
    /// With none, each line of standard input is a question. One that is a file's path is a further source
    #[arg(value_name = "QUESTION")]
    questions: Vec<String>,
    #[command(flatten)]
    documents: DocumentArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    let generation = args.reply.generation()?;
    let (more_sources, questions) = split_off_paths(args.questions)?;
    let paths = args.documents.paths([args.source].into_iter().chain(more_sources));
    if questions.is_empty() && paths.iter().any(|path| input::is_dash(path)) {
        bail!(WrongCall("standard input holds the document, so give the questions as arguments".to_owned()));
    }
    if questions.iter().any(|question| question.trim().is_empty()) {
        bail!(WrongCall("a question is empty".to_owned()));
    }
    let questions_on_stdin = questions.is_empty().then_some(Path::new("-"));
    Inputs::of_model(&args.model).and(&paths).and(questions_on_stdin).protect(&[])?;
    let (_model, document) = args.documents.read(&paths, &args.model)?.open(&mut args.model)?;
    let printer = Printer { json: args.reply.json, document: Some(&document) };
    let answer =
        |question: &str, generation: &Generation| printer.print(|| document.ask(question, generation)).map(drop);

    if !questions.is_empty() {
        return questions.iter().try_for_each(|question| answer(question, &generation));
    }
    output::read_ahead(&document)?;
    let Some(mut editor) = Editor::open()? else {
        // --encoding describes the document, which need not come from the same program as the questions.
        return input::for_each_line(None, |question| answer(question, &generation));
    };
    stdio::message("Each question stands alone; for follow-ups, use `rekindle chat --document`. Ctrl-D ends.");
    let generation = editor.interruptible(generation);
    while let Some(question) = editor.read()? {
        go_on_after(answer(&question, &generation))?;
    }
    Ok(())
}

/// A shell turns `ask *.md "Why?"` into several paths before the question, and none of them is meant as one.
fn split_off_paths(arguments: Vec<String>) -> Result<(Vec<PathBuf>, Vec<String>), WrongCall> {
    let (mut paths, mut questions) = (Vec::new(), Vec::new());
    let last = arguments.len().saturating_sub(1);
    for (index, argument) in arguments.into_iter().enumerate() {
        let (path, comes_first) = (Path::new(&argument), questions.is_empty() && index < last);
        let has_extension = path
            .extension()
            .and_then(|it| it.to_str())
            .is_some_and(|it| !it.is_empty() && it.chars().all(char::is_alphanumeric));
        // A last word such as "summary" is a question, even if a file has that name.
        if path.exists() && (comes_first || has_extension || argument.contains('/')) {
            paths.push(path.to_owned());
        } else if comes_first && has_extension && !argument.contains(char::is_whitespace) {
            return Err(WrongCall(format!(
                "there is no file {argument}; name further files with --source, or end a question with ?"
            )));
        } else {
            questions.push(argument);
        }
    }
    Ok((paths, questions))
}
