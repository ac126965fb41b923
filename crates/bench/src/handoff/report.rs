//! The report of `bench handoff`.

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::json;

use super::results::{CsvRow, Summary};
use super::task::Family;
use crate::method::{PeakMemory, bracketed};
use crate::report::{Panel, Point, Report, Row, Scatter, Subject, Table, peak_memory_note};

const SERIES: [&str; 4] = ["text", "text, aware", "KV", "KV, aware"];

pub(super) fn report(subject: Subject, seed: u64, families: &[Family], summaries: &[Summary]) -> Result<Report> {
    let (mut samples, mut notes, mut failure) = (Vec::new(), Vec::new(), None);
    for Family { name, documents } in families {
        let lengths = || documents.iter().map(|document| document.tokens);
        let (count, fewest, most) = (documents.len(), lengths().min().unwrap_or(0), lengths().max().unwrap_or(0));
        let questions: usize = documents.iter().map(|document| document.questions.len()).sum();
        samples.push(json!({
            "family": name, "documents": count, "questions": questions, "fewest_tokens": fewest, "most_tokens": most,
        }));
        notes.push(format!("{name}: {questions} questions on {count} documents of {fewest} to {most} tokens."));
    }
    notes.extend(summaries.first().map(|first| format!("Sender and receiver: {}.", first.row.pair)));
    notes.push("In brackets are 95% intervals, which count whole documents.".to_owned());
    for Summary { row: CsvRow { family, condition, .. }, differing_answers, .. } in summaries {
        let Some(differing) = *differing_answers else { continue };
        notes.push(format!("{family} {condition}: {differing} answers differ by a token from those of the text."));
        if differing > 0 {
            failure.get_or_insert(format!("{condition} gave {differing} answers that the text does not, on {family}"));
        }
    }
    let peak = PeakMemory::default().bytes();
    notes.extend(peak_memory_note(peak));

    let figures = json!({ "seed": seed, "peak_memory_bytes": peak, "families": samples, "rows": summaries });
    let panels = families.iter().map(|family| panel(&family.name, summaries)).collect();
    let chart = Scatter { x_axis: "payload", y_axis: "quality", series: &SERIES, panels };
    let table = Table::of(summaries.iter().map(table_row));
    Ok(Report { failure, csv: Some(csv(summaries)?), ..Report::new(subject, figures, table, notes, chart) })
}

fn csv(summaries: &[Summary]) -> Result<Vec<u8>> {
    let mut table = csv::Writer::from_writer(Vec::new());
    for Summary { row, .. } in summaries {
        table.serialize(CsvRow { family: as_text(&row.family), pair: as_text(&row.pair), ..row.clone() })?;
    }
    Ok(table.into_inner()?)
}

/// Keeps a spreadsheet from taking a name for a formula.
fn as_text(name: &str) -> String {
    if name.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{name}") } else { name.to_owned() }
}

fn panel(family: &str, summaries: &[Summary]) -> Panel {
    let rows = summaries.iter().map(|summary| &summary.row);
    let points = rows.filter(|row| row.family == family && row.payload_bytes_median > 0.0).map(|row| Point {
        series: 2 * usize::from(row.method.starts_with('B')) + usize::from(row.access == "aware"),
        at: (row.payload_bytes_median, row.quality),
        label: row.method.clone(),
    });
    Panel { title: family.to_owned(), points: points.collect() }
}

fn table_row(Summary { row, relative_quality, times_smaller, against_text, .. }: &Summary) -> Row {
    let against_text = against_text.as_ref();
    let break_even = against_text.and_then(|against| against.break_even_bits_per_second);
    Row::new("", format!("{} {}", row.family, row.condition))
        .cell("quality", format!("{:.2}{}", row.quality, bracketed(row.q_lo.zip(row.q_hi).map(Into::into))))
        .optional("of the whole", *relative_quality)
        .cell("payload", ByteSize(row.payload_bytes_median as u64).display().si())
        .optional("smaller", times_smaller.map(|times| format!("{times:.1}×")))
        .number("first token, ms", row.ttft_ms_p50, 0)
        .optional("sooner", against_text.map(|against| against.first_token_speedup))
        .optional("packing, prefills", against_text.map(|against| against.packing_prefills))
        .optional("text wins below", break_even.map(|rate| format!("{:.1} Mbit/s", rate / 1e6)))
}
