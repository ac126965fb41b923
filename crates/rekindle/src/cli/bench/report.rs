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

    /// Runs the benchmark of this `name`, and prints and saves its report.
    pub fn publish(&self, name: &str, inputs: &Inputs, benchmark: impl FnOnce() -> Result<Report>) -> Result<()> {
        self.check_folder(name, inputs)?;
        let report = benchmark()?;
        self.conclude(&report, self.save(&report, name))
    }

    /// The same for a benchmark that hands over what it has measured so far. That stays in the folder as
    /// `NAME-partial` if the run is cut off, and so never takes the place of a whole report.
    pub fn publish_as_it_goes(
        &self,
        name: &str,
        inputs: &Inputs,
        benchmark: impl FnOnce(&dyn Fn(&Report)) -> Result<Report>,
    ) -> Result<()> {
        let partial = format!("{name}-partial");
        self.check_folder(name, inputs).and_then(|()| self.check_folder(&partial, inputs))?;
        let keep = |report: &Report| {
            // The run is worth going on with, and saving its whole report will fail with the same error.
            let _ = self.save(report, &partial);
        };
        let report = benchmark(&keep)?;
        let saved = self.save(&report, name);
        if let (Ok(()), Some(folder)) = (&saved, self.folder()) {
            // They are missing only if they could not be saved.
            Report::paths(folder, &partial).iter().for_each(|path| drop(fs::remove_file(path)));
        }
        self.conclude(&report, saved)
    }

    fn save(&self, report: &Report, name: &str) -> Result<()> {
        let Some(folder) = self.folder() else { return Ok(()) };
        replace_files(folder, |staging| report.save(staging, name)).with_context(|| cannot_write(folder))
    }

    /// Prints the report even if it was not `saved`. The run's verdict comes before both errors.
    fn conclude(&self, report: &Report, saved: Result<()>) -> Result<()> {
        let as_json = self.json || self.out.as_deref().is_some_and(is_dash);
        let printed = stdio::print(if as_json { report.json() } else { report.summary() });
        report.verdict().and(saved).and(printed)
    }

    /// Comes before the run, so that a wrong path costs neither an input nor the results.
    fn check_folder(&self, name: &str, inputs: &Inputs) -> Result<()> {
        let Some(folder) = self.folder() else { return Ok(inputs.protect(&[])?) };
        inputs.protect(&Report::paths(folder, name))?;
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
        staging_folder(folder).map(drop).with_context(|| cannot_write(folder))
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
