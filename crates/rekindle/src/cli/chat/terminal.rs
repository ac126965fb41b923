//! A conversation in a terminal, and its commands.

use std::path::PathBuf;

use anyhow::{Result, bail};
use rekindle_documents::printable;

use super::conversation::Conversation;
use crate::cli::editor::{Editor, go_on_after};
use crate::cli::stdio;
use crate::{Document, Generation};

const HELP: &str = "\
/save FILE   Write the conversation as a context file; `rekindle chat --document FILE` resumes it
/undo        Forget the last question and its answer
/clear       Forget all that was said since the start, and keep the documents
/help        Show this
/exit        End the conversation, as Ctrl-D does

Ctrl-C stops a reply. Up, Down and Ctrl-R find earlier entries. Alt-Enter starts a new line, and a paste is one turn.";
const MAX_RECALLED_BYTES: usize = 200;

pub fn converse(conversation: &mut Conversation, mut editor: Editor, generation: Generation) -> Result<()> {
    conversation.document.iter().for_each(introduce);
    stdio::message("/help lists the commands. Ctrl-D ends the conversation.");
    let generation = editor.interruptible(generation);
    while let Some(entry) = editor.read()? {
        let (first_word, argument) = entry.split_once(' ').unwrap_or((&entry, ""));
        // A path or a comment in code also starts with a slash.
        let command =
            first_word.strip_prefix('/').filter(|word| word.chars().all(|it| it.is_ascii_alphabetic() || it == '?'));
        match command.filter(|_| !entry.contains('\n')) {
            Some("exit" | "quit" | "bye") => break,
            Some(command) => stdio::message(
                obey(conversation, command, argument.trim()).unwrap_or_else(|error| format!("error: {error:#}")),
            ),
            None => go_on_after(conversation.respond(&entry, &generation))?,
        }
    }
    Ok(())
}

/// Returns what to tell the user.
fn obey(conversation: &mut Conversation, command: &str, argument: &str) -> Result<String> {
    Ok(match command {
        "help" | "?" | "" => HELP.to_owned(),
        "save" if argument.is_empty() => bail!("give a file name, as in /save talk.ctx"),
        "save" | "undo" | "clear" if !conversation.has_turns() => bail!("nothing has been said since the start"),
        "save" => {
            conversation.save(&typed_path(argument))?;
            format!("Saved. To resume: rekindle chat --document {argument}")
        }
        "undo" => {
            conversation.undo();
            "The last question and its answer are forgotten.".to_owned()
        }
        "clear" => {
            conversation.clear();
            "The conversation is forgotten.".to_owned()
        }
        _ => bail!("there is no command /{command}; /help lists them"),
    })
}

/// No shell has seen it, so its quotes and its `~` are still there.
fn typed_path(text: &str) -> PathBuf {
    let text = text.trim_matches(['"', '\'']);
    text.strip_prefix("~/").zip(dirs::home_dir()).map_or_else(|| text.into(), |(rest, home)| home.join(rest))
}

/// Says how the files are read, and where a resumed conversation stopped.
fn introduce(document: &Document) {
    if let Some(files) = document.context.files() {
        let how = if document.is_searched() { "searched for each question" } else { "read whole" };
        let count = files.files().len();
        stdio::message(format_args!("{count} {}, {how}.", if count == 1 { "file" } else { "files" }));
    }
    let last_reply = document.context.source().messages().last().filter(|last| last["role"] == "assistant");
    if let Some(text) = last_reply.and_then(|last| last["content"].as_str()) {
        let start = &text[..text.floor_char_boundary(MAX_RECALLED_BYTES)];
        let ellipsis = if start.len() < text.len() { "…" } else { "" };
        stdio::message(format_args!("Resuming after: {}{ellipsis}", printable(&start.replace('\n', " "))));
    }
}
