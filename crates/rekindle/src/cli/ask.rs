//! `rekindle ask`

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::encoding::EncodingArgs;
use super::input::Input;
use super::model_args::ModelArgs;
use super::overwrite::Inputs;
use super::reply_args::ReplyArgs;
use super::wrong_call::WrongCall;
use super::{input, output, stdio};

/// Answer questions about a document, which is read only once
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  rekindle ask handbook.md \"How many days of leave do I get?\" \"Who approves it?\""
)]
pub struct Args {
    /// A text file or a context file, or - for standard input
    source: PathBuf,
    /// With none, each line of standard input is a question
    #[arg(value_name = "QUESTION")]
    questions: Vec<String>,
    #[command(flatten)]
    encoding: EncodingArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    let generation = args.reply.generation()?;
    if args.questions.is_empty() && input::is_dash(&args.source) {
        bail!(WrongCall("standard input holds the document, so give the questions as arguments".to_owned()));
    }
    if args.questions.iter().any(|question| question.trim().is_empty()) {
        bail!(WrongCall("a question is empty".to_owned()));
    }
    let questions_on_stdin = args.questions.is_empty().then_some(Path::new("-"));
    Inputs::of_model(&args.model).and([&args.source]).and(questions_on_stdin).protect(&[])?;
    let source = input::read(&args.source, args.encoding)?;
    let kv = if let Input::Context(file) = &source { file.0.describe().kv } else { None };
    if let Some(kv) = &kv {
        args.model.default_to_sender(kv)?;
        Inputs::of_model(&args.model).protect(&[])?;
    }
    let model = args.model.load_model()?;
    let document = match source {
        Input::Text(text) => model.document(&text)?,
        Input::Context(file) => model.unpack(&file)?,
    };
    if let Some(kv) = kv.filter(|_| document.falls_back_to_text()) {
        let sender = kv.model.escape_debug();
        if kv.serves_under(args.model.options().kv) {
            stdio::message(format_args!(
                "The context file's KV is for other weights or another chat template ({sender}), or has outdated tools, \
                 so its text is read instead. To use the KV, give the sender's --model, --weights and --chat-template."
            ));
        } else {
            stdio::message(format_args!(
                "The context file was packed with --kv {0}, so its text is read instead. To use its KV, give --kv {0} with \
                 the sender's model ({sender}).",
                kv.cache_format
            ));
        }
    }
    let answer = |question: &str| output::print(document.ask(question, &generation)?, args.reply.json).map(drop);

    if args.questions.is_empty() {
        document.read_ahead()?.map(|prefill| output::with_prefill_bar(prefill).0.wait()).transpose()?;
        // --encoding describes the document, which need not come from the same program as the questions.
        return input::for_each_line(None, answer);
    }
    args.questions.iter().try_for_each(|question| answer(question))
}
