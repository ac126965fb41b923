//! `rekindle chat`

mod conversation;
mod terminal;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use conversation::{Conversation, destination};

use super::documents::{DocumentArgs, Input};
use super::editor::Editor;
use super::model_args::ModelArgs;
use super::overwrite::Inputs;
use super::reply_args::ReplyArgs;
use super::wrong_call::WrongCall;
use super::{input, output};
use crate::Document;

/// Get one reply, or hold a conversation, also about files and folders
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  rekindle chat \"Explain a KV cache in two sentences.\"\n  \
    rekindle chat --document contracts/")]
pub struct Args {
    /// It is about any text that is piped in. With none, each line of standard input is a turn of one conversation
    prompt: Option<String>,
    /// A file or a folder to talk about, or a context file such as a saved conversation; may be repeated
    #[arg(short, long, value_name = "PATH")]
    document: Vec<PathBuf>,
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// At the end, write the conversation as a context file, from which --document resumes it
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    documents: DocumentArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    let generation = args.reply.generation()?;
    if args.prompt.as_ref().is_some_and(|prompt| prompt.trim().is_empty()) {
        bail!(WrongCall("the prompt is empty".to_owned()));
    }
    let mut paths = args.documents.paths(args.document);
    if args.prompt.is_some() && !paths.iter().any(|path| input::is_dash(path)) && input::stdin_has_text() {
        paths.push("-".into());
    }
    Inputs::of_model(&args.model).and(&paths).and(args.prompt.is_none().then_some(Path::new("-"))).protect(&[])?;
    let input = (!paths.is_empty()).then(|| args.documents.read(&paths, &args.model)).transpose()?;
    let resumed = if matches!(input, Some(Input::Context(..))) { paths.clone() } else { Vec::new() };
    args.save.as_deref().map(|path| destination(path, &resumed)).transpose()?;
    let (model, document) = match input {
        Some(input) => input.open(&mut args.model).map(|(model, document)| (model, Some(document)))?,
        None => (args.model.load_model()?, None),
    };
    document.iter().filter(|_| args.save.is_some()).try_for_each(Document::check_savable)?;
    // A system message or a switch for thinking stands before the text, which would be read in vain.
    let has_plain_opening = args.system.is_none() && generation.template_variables.is_empty();
    if let Some(document) = document.as_ref().filter(|_| args.prompt.is_none() && has_plain_opening) {
        output::read_ahead(document)?;
    }
    let mut conversation = Conversation::new(model, document, args.system, args.reply.json);
    conversation.own_files = resumed;
    let outcome = match args.prompt {
        Some(prompt) => conversation.respond(&prompt, &generation),
        None => match Editor::open()? {
            Some(editor) => terminal::converse(&mut conversation, editor, generation),
            // With a document, --encoding describes that, which need not come from the same program as the turns.
            None => input::for_each_line(paths.is_empty().then_some(args.documents.encoding), |line| {
                conversation.respond(line, &generation)
            }),
        },
    };
    // A turn that fails must not cost the ones before it.
    let saved = args.save.filter(|_| conversation.has_turns()).map_or(Ok(()), |path| conversation.save(&path));
    outcome.and(saved)
}
