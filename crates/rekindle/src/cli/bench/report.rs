//! Where a benchmark's report goes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rekindle_bench::report::Report;
use tempfile::TempDir;

use crate::cli::input::is_dash;
use crate::cli::overwrite::Inputs;
use crate::cli::stdio;

#[derive(clap::Args)]
#[command(next_help_heading = "Report")]
pub struct ReportArgs {
    /// Write the report into this folder, as JSON, a web page and a plot; - prints the JSON instead
    #[arg(short, long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print the report as JSON instead of a table
    #[arg(long)]
    json: bool,
}

impl ReportArgs {
    pub fn folder(&self) -> Option<&Path> {
        self.out.as_deref().filter(|out| !is_dash(out))
    }

    /// Comes before the run, so that a wrong path costs neither an input nor the results.
    pub fn prepare<R: Report>(&self, inputs: &Inputs) -> Result<()> {
        let Some(folder) = self.folder() else { return Ok(inputs.protect(&[])?) };
        inputs.protect(&R::paths(folder))?;
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
        staging_folder(folder).map(drop).with_context(|| cannot_write(folder))
    }

    pub fn publish(&self, report: &impl Report) -> Result<()> {
        self.publish_with(report, |_| Ok(()))
    }

    /// Prints and saves the report, and tries each even if the other fails. The run's verdict comes before both errors.
    /// `save_more` adds files to the folder that it is given.
    pub fn publish_with(&self, report: &impl Report, save_more: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let save = |staging: &Path| report.save(staging).and_then(|()| save_more(staging));
        let saved = self.folder().map(|folder| replace_files(folder, save).with_context(|| cannot_write(folder)));
        let as_json = self.json || self.out.as_deref().is_some_and(is_dash);
        let printed = stdio::print(if as_json { report.json()? } else { report.summary() });
        report.verdict().and(saved.unwrap_or(Ok(()))).and(printed)
    }
}

/// Moves the files that `save` writes into `folder` once all are complete, so that a full disk leaves an earlier
/// report as it was.
fn replace_files(folder: &Path, save: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let staging = staging_folder(folder)?;
    save(staging.path())?;
    let files = fs::read_dir(staging.path())?.collect::<Result<Vec<_>, _>>()?;
    files.iter().try_for_each(|file| File::open(file.path())?.sync_all())?;
    Ok(files.iter().try_for_each(|file| fs::rename(file.path(), folder.join(file.file_name())))?)
}

fn staging_folder(folder: &Path) -> Result<TempDir> {
    Ok(TempDir::with_prefix_in(".partial-", folder)?)
}

fn cannot_write(folder: &Path) -> String {
    format!("cannot write the report into {}", folder.display())
}
