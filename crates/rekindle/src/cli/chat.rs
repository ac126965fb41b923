//! `rekindle chat`

use anyhow::{Result, bail};

use super::encoding::EncodingArgs;
use super::model_args::ModelArgs;
use super::overwrite::Inputs;
use super::reply_args::ReplyArgs;
use super::wrong_call::WrongCall;
use super::{input, output};
use crate::Message;

/// Get one reply, or hold a conversation
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rekindle chat \"Explain a KV cache in two sentences.\"")]
pub struct Args {
    /// With none, each line of standard input is a turn of one conversation
    prompt: Option<String>,
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    encoding: EncodingArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let generation = args.reply.generation()?;
    if args.prompt.as_ref().is_some_and(|prompt| prompt.trim().is_empty()) {
        bail!(WrongCall("the prompt is empty".to_owned()));
    }
    Inputs::of_model(&args.model).and(args.prompt.is_none().then_some("-")).protect(&[])?;
    let model = args.model.load_model()?;
    let mut history = Vec::from_iter(args.system.map(Message::system));
    let mut respond = |prompt: &str| {
        // A turn that fails leaves the history as it was.
        let mut messages = [history.as_slice(), &[Message::user(prompt)]].concat();
        let answer = output::print(model.chat(&messages, &generation)?, args.reply.json)?;
        messages.push(Message::assistant(answer.text));
        history = messages;
        Ok(())
    };
    match &args.prompt {
        Some(prompt) => respond(prompt),
        None => input::for_each_line(Some(args.encoding), respond),
    }
}
