//! The results of `bench tiers`, for people.

use anyhow::{Result, bail};

use super::Mode;
use super::results::{Measured, Results, Slowdown, Summary, Writes};
use crate::report::{Chart, Line, Lines, Report, Subject, Table, megabytes};

impl Report for Results {
    const NAME: &str = "tiers";

    fn subject(&self) -> &Subject {
        &self.subject
    }

    fn table(&self) -> Table {
        let headings =
            ["tier", "tokens", "KV", "p50 ms", "p95 ms", "speed-up", "observed", "verified", "identical", "goal"];
        let rows = self.modes().into_iter().flat_map(|Measured { mode, by_length, .. }| {
            by_length.iter().map(|(&length, summary)| cells(*mode, length, summary))
        });
        Table { headings: headings.map(String::from).into(), rows: rows.collect() }
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = vec!["Times are to the first token, over HTTP.".to_owned()];
        notes.extend(self.writes.iter().flat_map(describe_writes));
        notes.extend(self.setup.copy_rate.map(|rate| {
            format!("Host to device: {:.1} GB/s. The host tier's goal is 1.15 × (KV ÷ that rate) + 12 ms.", rate / 1e9)
        }));
        notes.extend(self.setup.peak_bytes.map(|bytes| format!("Peak host memory: {}.", megabytes(bytes as f64))));
        notes.push(match self.first_difference() {
            None => format!("Outputs: every reply of {} tokens equals the cold run's in every bit.", self.reply_tokens),
            Some(difference) => format!("Outputs: {difference}."),
        });
        notes
    }

    /// An error if Rekindle's replies differed. Other servers do not promise that they will not.
    fn verdict(&self) -> Result<()> {
        match self.first_difference() {
            Some(difference) if self.setup.promises_exact => bail!("not exact: {difference}"),
            _ => Ok(()),
        }
    }

    fn chart(&self) -> impl Chart {
        let line = |Measured { mode, by_length, .. }: &Measured| Line {
            name: mode.to_string(),
            points: by_length.iter().map(|(&length, summary)| (length as f64, 1e3 * summary.ttft_p50)).collect(),
        };
        let drawn = self.modes().into_iter().filter(|measured| measured.mode != Mode::ColdNoTiers);
        Lines { x_axis: "prompt tokens", y_axis: "median ms to the first token", lines: drawn.map(line).collect() }
    }
}

fn cells(mode: Mode, length: usize, summary: &Summary) -> Vec<String> {
    let count = |share: f64| format!("{:.0} of {}", share * summary.n as f64, summary.n);
    let unless_cold = |cell: String| if mode == Mode::Cold { String::new() } else { cell };
    let bound = summary.ttft_goal.map(|goal| format!("{:.1} ms {}", 1e3 * goal.target, goal.verdict()));
    let speedup = summary.speedup_goal.map(|goal| format!("{}× {}", goal.target, goal.verdict()));
    vec![
        mode.to_string(),
        length.to_string(),
        summary.kv_bytes.map(|bytes| megabytes(bytes as f64)).unwrap_or_default(),
        format!("{:.1}", 1e3 * summary.ttft_p50),
        format!("{:.1}", 1e3 * summary.ttft_p95),
        unless_cold(format!("{:.1}×", summary.speedup)),
        summary.tier_observed.into(),
        count(summary.verified_frac),
        unless_cold(count(summary.identical_frac)),
        bound.or(speedup).unwrap_or_default(),
    ]
}

fn describe_writes(writes: &Writes) -> impl Iterator<Item = String> {
    let tiers = writes.tiers.iter().map(Mode::to_string).collect::<Vec<_>>().join(", ");
    let percent = |ratio: f64| format!("{:+.1}%", 100.0 * (ratio - 1.0));
    writes.by_length.iter().map(move |(length, Slowdown { ratio, ratio_percentile95, goal })| {
        let interval =
            ratio_percentile95.map(|[low, high]| format!(", 95% interval {} to {}", percent(low), percent(high)));
        let goal = goal.map(|goal| format!(" (goal of {} {})", percent(goal.target), goal.verdict()));
        let [interval, goal] = [interval, goal].map(Option::unwrap_or_default);
        format!("Writing tiers ({tiers}), a cold request of {length} tokens takes {}{interval}{goal}.", percent(*ratio))
    })
}
