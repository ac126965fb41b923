//! One report in three forms: JSON for programs, a page for people, and a short table for the terminal.

mod bars;
mod chart;
mod lines;
mod scatter;
mod table;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub(crate) use bars::{Bars, Series};
pub(crate) use chart::Chart;
pub(crate) use lines::{Line, Lines};
use minijinja::value::Serde;
use minijinja::{Environment, context};
use rekindle_engine::Model;
pub(crate) use scatter::{Panel, Point, Scatter};
use serde::Serialize;
pub use table::Table;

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
        Self {
            weights: Some(model.storage.name.clone()),
            device: Some(placement.device.to_string()),
            ..Self::named(&model.name, &placement.description)
        }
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

pub trait Report: Serialize {
    /// The benchmark's name, which is also that of its files.
    const NAME: &str;

    fn subject(&self) -> &Subject;
    fn table(&self) -> Table;
    /// Findings that the table has no place for, a sentence each.
    fn notes(&self) -> Vec<String>;
    fn chart(&self) -> impl Chart;

    /// An error if the run found a broken promise. A missed goal is none.
    fn verdict(&self) -> Result<()> {
        Ok(())
    }

    fn json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    /// For the terminal.
    fn summary(&self) -> String {
        format!("{}\n\n{}\n{}\n", self.subject().caption(), self.table(), self.notes().join("\n"))
    }

    /// A page that needs no other file.
    fn html(&self) -> Result<String> {
        let (subject, table, notes, chart) = (self.subject(), self.table(), self.notes(), self.chart().svg()?);
        let (caption, subject, table) = (subject.caption(), Serde(subject), Serde(table));
        let values = context! { name => Self::NAME, caption, subject, table, notes, chart };
        // The name's extension turns escaping on.
        Ok(Environment::new().render_named_str("page.html", include_str!("page.html"), values)?)
    }

    /// `NAME.json`, `NAME.html` and the page's plot, `NAME.svg`.
    fn paths(folder: &Path) -> [PathBuf; 3] {
        ["json", "html", "svg"].map(|extension| folder.join(Self::NAME).with_extension(extension))
    }

    /// Writes those files into an existing folder.
    fn save(&self, folder: &Path) -> Result<()> {
        for (path, contents) in Self::paths(folder).into_iter().zip([self.json()?, self.html()?, self.chart().svg()?]) {
            fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARKUP: &str = "<script>&";

    #[derive(Serialize)]
    struct Named(Subject);

    impl Report for Named {
        const NAME: &str = "named";

        fn subject(&self) -> &Subject {
            &self.0
        }

        fn table(&self) -> Table {
            Table { headings: vec![MARKUP.into()], rows: vec![vec![MARKUP.into()]] }
        }

        fn notes(&self) -> Vec<String> {
            vec![MARKUP.into()]
        }

        fn chart(&self) -> impl Chart {
            let series = vec![Series { name: MARKUP.into(), bars: vec![Some((1.0, MARKUP.into()))] }];
            Bars { axis: MARKUP, full_scale: 1.0, groups: vec![MARKUP.into()], series }
        }
    }

    #[test]
    fn names_stay_text_everywhere_on_the_page() {
        let page = Named(Subject::named(MARKUP, MARKUP)).html().unwrap();
        assert!(!page.contains("<script"));
        let (_, chart) = page.split_once("<svg").unwrap();
        let (chart, _) = chart.split_once("</svg>").unwrap();
        assert_eq!(chart.matches("&lt;script&gt;&amp;").count(), 4);
    }
}
