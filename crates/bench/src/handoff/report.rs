//! The hand-off benchmark for people, and as `handoff.csv`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use super::Results;
use super::results::{Paired, Row, Sample, Summary};
use crate::report::{Chart, Panel, Point, Report, Scatter, Subject, Table, megabytes};

/// A condition, the least share of the whole KV's quality that it is to keep, and how many times smaller it is to be.
const GOALS: [(&str, f64, f64); 3] = [
    ("B2|bits=4", 0.93, 3.4),
    ("B10|keep_frac=0.25|blind", 0.85, 1.0),
    ("B9|bits=4|keep_frac=0.25|policy=replay|blind", 0.80, 12.0),
];
const SERIES: [&str; 4] = ["text", "text, aware", "KV", "KV, aware"];

impl Results {
    /// Writes `handoff.csv` into an existing folder.
    pub fn save_csv(&self, folder: &Path) -> Result<()> {
        let mut table = csv::Writer::from_writer(Vec::new());
        for Summary { row, .. } in &self.rows {
            table.serialize(Row { family: as_text(&row.family), pair: as_text(&row.pair), ..row.clone() })?;
        }
        let path = folder.join("handoff.csv");
        fs::write(&path, table.into_inner()?).with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Keeps a spreadsheet from taking a name for a formula.
fn as_text(name: &str) -> String {
    if name.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{name}") } else { name.to_owned() }
}

impl Report for Results {
    const NAME: &str = "handoff";

    fn subject(&self) -> &Subject {
        &self.subject
    }

    fn table(&self) -> Table {
        let headings = [
            "",
            "quality",
            "of the whole",
            "payload",
            "smaller",
            "first token",
            "sooner",
            "packing, prefills",
            "text wins below",
        ];
        Table { headings: headings.map(str::to_owned).into(), rows: self.rows.iter().map(cells).collect() }
    }

    fn notes(&self) -> Vec<String> {
        let sample = |Sample { family, documents, questions, fewest_tokens, most_tokens }: &Sample| {
            format!(
                "{family}: {questions} questions on {documents} documents of {fewest_tokens} to {most_tokens} tokens."
            )
        };
        let mut notes: Vec<_> = self.families.iter().map(sample).collect();
        notes.extend(self.rows.first().map(|first| format!("Sender and receiver: {}.", first.row.pair)));
        notes.push("In brackets are 95% intervals, from drawing whole documents.".to_owned());
        notes.extend(self.rows.iter().filter_map(finding));
        notes.extend(self.peak_memory_bytes.map(|bytes| format!("Peak memory: {}.", megabytes(bytes as f64))));
        notes
    }

    /// Fails if a method that loses nothing changed an answer.
    fn verdict(&self) -> Result<()> {
        for Summary { row, differing_answers, .. } in &self.rows {
            let differing = differing_answers.unwrap_or(0);
            ensure!(
                differing == 0,
                "{} gave {differing} answers that the text does not, on {}",
                row.condition,
                row.family
            );
        }
        Ok(())
    }

    fn chart(&self) -> impl Chart {
        let point = |Summary { row, .. }: &Summary| Point {
            series: 2 * usize::from(row.method.starts_with('B')) + usize::from(row.access == "aware"),
            at: (row.payload_bytes_median, row.quality),
            label: row.method.clone(),
        };
        let panel = |sample: &Sample| {
            let sent =
                self.rows.iter().filter(|own| own.row.family == sample.family && own.row.payload_bytes_median > 0.0);
            Panel { title: sample.family.clone(), points: sent.map(point).collect() }
        };
        Scatter {
            x_axis: "payload",
            y_axis: "quality",
            series: &SERIES,
            panels: self.families.iter().map(panel).collect(),
        }
    }
}

fn cells(summary: &Summary) -> Vec<String> {
    let Summary { row, relative_quality, times_smaller, against_text, .. } = summary;
    let with_interval = |value: f64, interval: Option<[f64; 2]>, digits: usize| match interval {
        Some([low, high]) => format!("{value:.digits$} [{low:.digits$}, {high:.digits$}]"),
        None => format!("{value:.digits$}"),
    };
    let paired = |paired: &Paired, digits| with_interval(paired.ratio, paired.interval, digits);
    let link = against_text.as_ref().and_then(|against| against.break_even_bits_per_second);
    let cells = [
        Some(format!("{} {}", row.family, row.condition)),
        Some(with_interval(row.quality, row.q_lo.zip(row.q_hi).map(Into::into), 2)),
        relative_quality.as_ref().map(|relative| paired(relative, 2)),
        Some(ByteSize(row.payload_bytes_median as u64).display().si().to_string()),
        times_smaller.map(|times| format!("{times:.1}")),
        Some(format!("{:.0} ms", row.ttft_ms_p50)),
        against_text.as_ref().map(|against| paired(&against.first_token_speedup, 1)),
        against_text.as_ref().map(|against| paired(&against.packing_prefills, 1)),
        link.map(|rate| format!("{:.1} Mbit/s", rate / 1e6)),
    ];
    cells.map(Option::unwrap_or_default).into()
}

fn finding(Summary { row, relative_quality, times_smaller, differing_answers, .. }: &Summary) -> Option<String> {
    let name = format!("{} {}", row.family, row.condition);
    if let Some(differing) = differing_answers {
        return Some(format!("{name}: {differing} answers differ by a token from those of the text."));
    }
    let &(_, quality, smaller) = GOALS.iter().find(|goal| goal.0 == row.condition)?;
    let verdict =
        if relative_quality.as_ref()?.ratio >= quality && (*times_smaller)? >= smaller { "met" } else { "missed" };
    let size = if smaller > 1.0 { format!(" at {smaller} times smaller") } else { String::new() };
    Some(format!("{name}: the goal of {quality} of the whole KV's quality{size} is {verdict}."))
}
