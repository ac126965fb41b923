//! What a person at a terminal sees while waiting. None of it is drawn when standard error goes elsewhere.

use std::io::{IsTerminal, stderr};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::stdio;

/// A bar that is erased when its last clone is dropped.
fn bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ");
    ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear)
}

pub fn spinner(message: String) -> ProgressBar {
    let spinner = bar("{spinner} {msg}").with_message(message);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// Stays undrawn until it is first updated.
pub fn prefill() -> ProgressBar {
    bar("{msg} [{wide_bar}] {human_pos}/{human_len} tokens, {eta} left").with_message("Reading")
}

/// Stays undrawn until it is first updated.
pub fn files() -> ProgressBar {
    bar("Opening [{wide_bar}] {human_pos}/{human_len} files")
}

/// Shows how much is left if the input's `size` is known.
pub fn rows(size: Option<u64>) -> ProgressBar {
    let rows =
        bar(if size.is_some() { "Deciding [{wide_bar}] {msg}, {eta} left" } else { "{spinner} Deciding: {msg}" });
    rows.set_length(size.unwrap_or_default());
    rows.with_message("0 rows")
}

pub fn status(line: &str) {
    if stderr().is_terminal() {
        stdio::message(line);
    }
}

pub struct Download(ProgressBar);

impl Download {
    pub fn new() -> Self {
        Self(bar("Downloading {msg} [{wide_bar}] {bytes}/{total_bytes}, {eta} left"))
    }

    pub fn update(&self, file: &str, done: u64, total: u64) {
        if self.0.message() != file {
            self.0.reset();
            self.0.set_message(file.to_owned());
            if self.0.is_hidden() {
                tracing::info!("downloading {file}");
            }
        }
        self.0.set_length(total);
        self.0.set_position(done);
    }
}
