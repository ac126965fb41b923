//! A person at a terminal: the line editor, and Ctrl-C while the model works.

use std::io::{IsTerminal, stdin, stdout};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use super::stdio;
use crate::Generation;

const MAX_HISTORY: usize = 1000;

/// Its history is never written to disk, since questions may be private.
pub struct Editor {
    lines: DefaultEditor,
    interrupt: Arc<AtomicBool>,
}

impl Editor {
    /// `None` unless standard input is a terminal. From here on, Ctrl-C no longer ends the process.
    pub fn open() -> Result<Option<Self>> {
        if !stdin().is_terminal() {
            return Ok(None);
        }
        // The prompt must not end up in a file that the answers go to.
        let behavior = if stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
        let config = Config::builder().behavior(behavior).auto_add_history(true).max_history_size(MAX_HISTORY)?;
        let mut lines = DefaultEditor::with_config(config.build())?;
        lines.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        let interrupt = Arc::default();
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&interrupt))?;
        Ok(Some(Self { lines, interrupt }))
    }

    /// `generation`, whose replies Ctrl-C ends.
    pub fn interruptible(&self, generation: Generation) -> Generation {
        generation.interrupt(self.interrupt.clone())
    }

    /// The next entry that is not blank, or `None` after Ctrl-D. A paste is one entry, whatever its lines.
    pub fn read(&mut self) -> Result<Option<String>> {
        loop {
            match self.lines.readline("> ") {
                Ok(entry) if entry.trim().is_empty() => {}
                Ok(entry) => {
                    self.interrupt.store(false, Ordering::Relaxed);
                    return Ok(Some(entry.trim().to_owned()));
                }
                Err(ReadlineError::Interrupted) => stdio::message("Ctrl-D ends the conversation."),
                Err(ReadlineError::Eof) => return Ok(None),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

/// Shows the error of an entry that was refused, so that the person can go on. Only a failing output is passed on.
pub fn go_on_after(outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.is::<crate::Error>() => stdio::message(format_args!("error: {error}")),
        outcome => outcome?,
    }
    Ok(())
}
