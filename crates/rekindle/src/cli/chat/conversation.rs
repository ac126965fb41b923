//! The turns of one conversation.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::cli::destination::Destination;
use crate::cli::output::Printer;
use crate::cli::overwrite::Inputs;
use crate::cli::wrong_call::WrongCall;
use crate::cli::{input, progress};
use crate::{Document, Generation, Message, Model};

pub struct Conversation {
    model: Model,
    /// It has the earlier turns of a conversation that was resumed.
    pub document: Option<Document>,
    system: Option<Message>,
    turns: Vec<Message>,
    json: bool,
    /// The files that saving may replace.
    pub own_files: Vec<PathBuf>,
}

impl Conversation {
    pub fn new(model: Model, document: Option<Document>, system: Option<String>, json: bool) -> Self {
        Self { model, document, system: system.map(Message::system), turns: Vec::new(), json, own_files: Vec::new() }
    }

    /// Prints the reply to `prompt`. A turn that fails, or is stopped before its first word, leaves no trace.
    pub fn respond(&mut self, prompt: &str, generation: &Generation) -> Result<()> {
        let messages = [self.messages(), vec![Message::user(prompt)]].concat();
        let answer = Printer { json: self.json, document: self.document.as_ref() }.print(|| match &self.document {
            Some(document) => document.chat(&messages, generation),
            None => self.model.chat(&messages, generation),
        })?;
        if !answer.is_empty() {
            self.turns.extend([Message::user(prompt), Message::assistant(answer)]);
        }
        Ok(())
    }

    pub fn has_turns(&self) -> bool {
        !self.turns.is_empty()
    }

    pub fn clear(&mut self) {
        self.turns.clear();
    }

    /// Forgets the last question and its answer.
    pub fn undo(&mut self) {
        self.turns.truncate(self.turns.len().saturating_sub(2));
    }

    pub fn save(&mut self, path: &Path) -> Result<()> {
        let (destination, _spinner) = (destination(path, &self.own_files)?, progress::spinner("Saving".to_owned()));
        let file = match &self.document {
            Some(document) => document.save(&self.messages())?,
            None => self.model.save(&self.messages())?,
        };
        destination.save(file.as_bytes())?;
        self.own_files.push(path.to_owned());
        Ok(())
    }

    fn messages(&self) -> Vec<Message> {
        self.system.iter().chain(&self.turns).cloned().collect()
    }
}

/// A conversation may replace only its `own_files`: the context file that it went on from, and those that it wrote.
pub fn destination(path: &Path, own_files: &[PathBuf]) -> Result<Destination> {
    let is_own = |own: &PathBuf| own.canonicalize().ok() == path.canonicalize().ok();
    if path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0) && !own_files.iter().any(is_own) {
        let way_out = "choose another name, or resume a saved conversation with --document";
        bail!(WrongCall(format!("{} is there already, and would be lost; {way_out}", path.display())));
    }
    let destination = Destination::checked(path, &Inputs::default())?;
    if input::is_dash(path) || destination.is_stdout() {
        bail!(WrongCall("standard output has the replies; save the conversation to another file".to_owned()));
    }
    Ok(destination)
}
