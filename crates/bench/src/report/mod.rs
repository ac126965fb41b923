//! One report in three forms: JSON for programs, a page for people, and a short table for the terminal.

mod bars;
mod chart;
mod lines;
mod scatter;
mod table;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
pub(crate) use bars::{Bars, Series};
pub(crate) use chart::Chart;
pub(crate) use lines::{Line, Lines};
use minijinja::value::Serde;
use minijinja::{Environment, context};
use rekindle_engine::{Device, Model};
pub(crate) use scatter::{Panel, Point, Scatter};
use serde::Serialize;
use serde_json::{Value, json};
pub(crate) use table::Row;
pub use table::Table;

use crate::http::with;

/// What was measured, on what, and by which build. Every report starts with these fields.
#[derive(Debug, Clone, Serialize)]
pub struct Subject {
    pub model: String,
    /// This and the device are unknown for a server that is measured from outside.
    pub weights: Option<String>,
    pub device: Option<String>,
    pub hardware: String,
    pub version: &'static str,
    pub commit: Option<&'static str>,
}

impl Subject {
    pub(crate) fn new(model: &Model) -> Self {
        let placement = &model.placement;
        Self::named(&model.name, &placement.description).placed(&model.storage.name, placement.device)
    }

    pub(crate) fn placed(self, weights: impl ToString, device: Device) -> Self {
        Self { weights: Some(weights.to_string()), device: Some(device.to_string()), ..self }
    }

    pub(crate) fn named(model: &str, hardware: &str) -> Self {
        let (version, commit) = (env!("CARGO_PKG_VERSION"), option_env!("REKINDLE_COMMIT"));
        Self { model: model.into(), weights: None, device: None, hardware: hardware.into(), version, commit }
    }

    fn caption(&self) -> String {
        let weights = self.weights.as_ref().map(|weights| format!(" in {weights}"));
        format!("{}{} on {}", self.model, weights.unwrap_or_default(), self.hardware)
    }
}

/// Bytes as people read them in a report.
pub(crate) fn megabytes(bytes: f64) -> String {
    format!("{:.0} MB", bytes / 1e6)
}

pub(crate) fn peak_memory_note(bytes: Option<u64>) -> Option<String> {
    bytes.map(|bytes| format!("Peak host memory: {}.", megabytes(bytes as f64)))
}

pub struct Report {
    pub(crate) subject: Subject,
    /// An object, whose fields follow the subject's in the JSON.
    pub(crate) figures: Value,
    pub(crate) table: Table,
    /// Findings that the table has no place for, a sentence each.
    pub(crate) notes: Vec<String>,
    pub(crate) chart: Box<dyn Chart>,
    /// The first broken promise that the run found.
    pub(crate) failure: Option<String>,
    pub(crate) csv: Option<Vec<u8>>,
}

impl Report {
    pub(crate) fn new(
        subject: Subject,
        figures: Value,
        table: Table,
        notes: Vec<String>,
        chart: impl Chart + 'static,
    ) -> Self {
        Self { subject, figures, table, notes, chart: Box::new(chart), failure: None, csv: None }
    }

    /// An error if the run found a broken promise.
    pub fn verdict(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), |failure| Err(anyhow!(failure)))
    }

    pub fn json(&self) -> String {
        format!("{:#}\n", with(&json!(self.subject), self.figures.clone()))
    }

    /// For the terminal.
    pub fn summary(&self) -> String {
        format!("{}\n\n{}\n{}\n", self.subject.caption(), self.table, self.notes.join("\n"))
    }

    /// A page that needs no other file.
    fn html(&self, name: &str) -> Result<String> {
        let (caption, subject, table) = (self.subject.caption(), Serde(&self.subject), Serde(&self.table));
        let values =
            context! { name, caption, subject, table, notes => self.notes.clone(), chart => self.chart.svg()? };
        // The name's extension turns escaping on.
        Ok(Environment::new().render_named_str("page.html", include_str!("page.html"), values)?)
    }

    /// `NAME.json`, `NAME.html` and the page's plot, `NAME.svg`.
    pub fn paths(folder: &Path, name: &str) -> [PathBuf; 3] {
        ["json", "html", "svg"].map(|extension| folder.join(name).with_extension(extension))
    }

    /// Writes those files into an existing folder, and `NAME.csv` if the benchmark has one.
    pub fn save(&self, folder: &Path, name: &str) -> Result<()> {
        let contents = [self.json(), self.html(name)?, self.chart.svg()?].map(String::into_bytes);
        let csv = self.csv.clone().map(|csv| (folder.join(name).with_extension("csv"), csv));
        for (path, contents) in Self::paths(folder, name).into_iter().zip(contents).chain(csv) {
            fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_everywhere_on_the_page() {
        const MARKUP: &str = "<script>&";
        let series = vec![Series { name: MARKUP.into(), bars: vec![Some((1.0, MARKUP.into()))] }];
        let chart = Bars { axis: MARKUP, full_scale: 1.0, groups: vec![MARKUP.into()], series };
        let table = Table::of([Row::new(MARKUP, MARKUP)]);
        let report = Report::new(Subject::named(MARKUP, MARKUP), json!({}), table, vec![MARKUP.into()], chart);
        let page = report.html("named").unwrap();
        assert!(!page.contains("<script"));
        let (_, chart) = page.split_once("<svg").unwrap();
        let (chart, _) = chart.split_once("</svg>").unwrap();
        assert_eq!(chart.matches("&lt;script&gt;&amp;").count(), 4);
    }
}
