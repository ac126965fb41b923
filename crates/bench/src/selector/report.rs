//! The results of `bench selector`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::method::Goal;
use crate::report::{Bars, Chart, Report, Series, Subject, Table};

#[derive(Serialize)]
pub struct Results {
    #[serde(flatten)]
    pub(super) subject: Subject,
    pub(super) vocabulary: usize,
    pub(super) rank: usize,
    pub(super) read_bytes_per_second: f64,
    pub(super) rows: Vec<Row>,
    pub(super) edges: BTreeMap<&'static str, bool>,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub batch: usize,
    pub depth: usize,
    pub sampled_rows: usize,
    pub exact_position_checks: usize,
    pub graph_replays: usize,
    pub selector_median_ms: f64,
    pub selector_p95_ms: f64,
    /// Counting one reading of the Markov matrix for each position.
    pub bandwidth_share: f64,
    pub goal: Option<Goal>,
}

impl Row {
    fn name(&self) -> String {
        format!("{} × {}, {} sampled", self.batch, self.depth, self.sampled_rows)
    }
}

impl Report for Results {
    const NAME: &str = "selector";

    fn subject(&self) -> &Subject {
        &self.subject
    }

    fn table(&self) -> Table {
        let cells = |row: &Row| {
            let goal = row.goal.map(|goal| format!("{} ms {}", goal.target, goal.verdict())).unwrap_or_default();
            let [median, p95] = [row.selector_median_ms, row.selector_p95_ms].map(|time| format!("{time:.3}"));
            vec![row.name(), median, p95, format!("{:.0}%", 100.0 * row.bandwidth_share), goal]
        };
        let headings = ["batch × depth", "p50 ms", "p95 ms", "of bandwidth", "goal"].map(String::from).into();
        Table { headings, rows: self.rows.iter().map(cells).collect() }
    }

    fn notes(&self) -> Vec<String> {
        let checks: usize = self.rows.iter().map(|row| row.exact_position_checks).sum();
        vec![
            format!("Ceiling: reading {:.1} GB/s.", self.read_bytes_per_second / 1e9),
            format!("Outputs: all {checks} checked positions equal the plain reference's."),
            self.verdict()
                .map_or_else(|failed| format!("Verdict: {failed}."), |()| "Verdict: all five edge cases pass.".into()),
        ]
    }

    /// An error that names the edge cases that failed, if any did.
    fn verdict(&self) -> Result<()> {
        let failed: Vec<_> = self.edges.iter().filter(|(_, passed)| !**passed).map(|(name, _)| *name).collect();
        ensure!(failed.is_empty(), "these edge cases failed: {}", failed.join(", "));
        Ok(())
    }

    fn chart(&self) -> impl Chart {
        let bar = |row: &Row| Some((100.0 * row.bandwidth_share, format!("{:.3} ms", row.selector_median_ms)));
        Bars {
            axis: "% of the read bandwidth measured in this run",
            full_scale: 100.0,
            groups: self.rows.iter().map(Row::name).collect(),
            series: vec![Series { name: "Rekindle".into(), bars: self.rows.iter().map(bar).collect() }],
        }
    }
}
