//! Writes each row with its answers, as a line of JSON or of CSV.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use csv::{QuoteStyle, WriterBuilder};
use rekindle_decide::{Decision, Question, QuestionType};
use serde_json::{Map, Value};

use super::rows::{BadRow, Row};
use crate::cli::destination::{Destination, RowSink};
use crate::cli::overwrite::Inputs;

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// The file to write, or - for standard output [default: -]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// [default: csv for an --output that ends in .csv, and otherwise jsonl]
    #[arg(long)]
    format: Option<Format>,
    /// The same as --format jsonl
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Jsonl,
    Csv,
}

pub struct Writer<'a> {
    destination: Destination,
    /// Opened with the first row, so that a run that decides nothing changes no file.
    sink: Option<RowSink>,
    questions: &'a [Question],
    format: Format,
    /// The header of a CSV file, which its first row decides.
    header: Option<Header>,
}

struct Header {
    in_order: Vec<String>,
    known: HashSet<String>,
}

impl OutputArgs {
    pub fn destination(&self, inputs: &Inputs) -> Result<Destination> {
        Destination::checked(self.output.as_deref().unwrap_or(Path::new("-")), inputs)
    }

    pub fn writer<'a>(&self, destination: Destination, questions: &'a [Question]) -> Writer<'a> {
        let extension = self.output.as_ref().and_then(|path| path.extension());
        let named_csv = !self.json && extension.is_some_and(|extension| extension.eq_ignore_ascii_case("csv"));
        let format = self.format.unwrap_or(if named_csv { Format::Csv } else { Format::Jsonl });
        Writer { destination, sink: None, questions, format, header: None }
    }
}

impl Writer<'_> {
    /// Each row is written whole and at once, so a run that is stopped keeps the rows that it finished.
    pub fn write(&mut self, row: Row, decision: &Decision) -> Result<Result<(), BadRow>> {
        let Row { place, mut fields, verbatim, .. } = row;
        let added = match self.format {
            Format::Jsonl => vec![("answers".to_owned(), decision.to_json(self.questions))],
            Format::Csv => answer_columns(self.questions, decision),
        };
        for (name, value) in added {
            if fields.insert(name.clone(), value).is_some() {
                return Ok(Err(place.bad(format!("it has a column {name:?}, where the answers go; rename that"))));
            }
        }
        if let Some(name) =
            self.header.as_ref().and_then(|header| fields.keys().find(|name| !header.known.contains(*name)))
        {
            let reason = format!("the first row had no field {name:?}, so the CSV has none; use --format jsonl");
            return Ok(Err(place.bad(reason)));
        }
        let bytes = match self.format {
            Format::Jsonl => json_line(&fields, &verbatim).into_bytes(),
            Format::Csv => self.csv_lines(&fields, &verbatim)?,
        };
        if let Some(sink) = &mut self.sink {
            return sink.write(&bytes).map(Ok);
        }
        let mut sink = self.destination.open_rows()?;
        sink.write(&bytes)?;
        self.sink = Some(sink);
        Ok(Ok(()))
    }

    /// Completes the output if the run's `outcome` is a success.
    pub fn finish<T>(self, outcome: Result<T>) -> Result<T> {
        let Some(sink) = self.sink else { return outcome };
        let whereabouts = sink.whereabouts();
        let finished = outcome.and_then(|value| sink.finish().map(|()| value));
        match whereabouts {
            Some(whereabouts) => finished.map_err(|error| anyhow!("{error:#}; {whereabouts}")),
            None => finished,
        }
    }

    fn csv_lines(&mut self, fields: &Map<String, Value>, verbatim: &HashMap<String, String>) -> Result<Vec<u8>> {
        let mut lines = Vec::new();
        if self.header.is_none() {
            write_record(&mut lines, fields.keys().map(|name| as_text(name)).collect())?;
        }
        let names = || fields.keys().cloned();
        let header =
            self.header.get_or_insert_with(|| Header { in_order: names().collect(), known: names().collect() });
        let cell = |name: &String| match fields.get(name) {
            None | Some(Value::Null) => String::new(),
            Some(Value::String(text)) => as_text(text),
            Some(other) => verbatim.get(name).cloned().unwrap_or_else(|| other.to_string()),
        };
        write_record(&mut lines, header.in_order.iter().map(cell).collect())?;
        Ok(lines)
    }
}

fn json_line(fields: &Map<String, Value>, verbatim: &HashMap<String, String>) -> String {
    let member = |(name, value): (&String, &Value)| {
        let json = verbatim.get(name).cloned().unwrap_or_else(|| value.to_string());
        format!("{}:{json}", Value::from(name.as_str()))
    };
    format!("{{{}}}\n", Vec::from_iter(fields.iter().map(member)).join(","))
}

fn write_record(lines: &mut Vec<u8>, cells: Vec<String>) -> Result<()> {
    // An import that splits at semicolons and tabs as well as commas would make `=1` of `a;=1` a cell, unless quoted.
    let has_separator = cells.iter().any(|cell| cell.contains([';', '\t']));
    let quotes = if has_separator { QuoteStyle::Always } else { QuoteStyle::Necessary };
    let mut writer = WriterBuilder::new().quote_style(quotes).from_writer(lines);
    writer.write_record(cells)?;
    Ok(writer.flush()?)
}

/// Named by their place in the JSON answer, as `team.choice` and `team.p.billing`.
fn answer_columns(questions: &[Question], decision: &Decision) -> Vec<(String, Value)> {
    let mut columns = Vec::new();
    for (question @ Question { id, kind, candidates, .. }, answer) in questions.iter().zip(&decision.answers) {
        columns.push((format!("{id}.{}", kind.name()), answer.to_json(question)[kind.name()].take()));
        if *kind != QuestionType::Noul {
            columns.push((format!("{id}.confidence"), answer.confidence(*kind).into()));
            let named = candidates.iter().zip(&answer.probabilities);
            columns.extend(named.map(|(candidate, &p)| (format!("{id}.p.{}", candidate.name), p.into())));
        }
    }
    columns
}

/// Puts an apostrophe before a cell that a spreadsheet would run as a formula. A signed number is none.
fn as_text(cell: &str) -> String {
    let is_number = |unsigned: &str| {
        let is_grouped = unsigned.chars().all(|character| character.is_ascii_digit() || ".,".contains(character));
        is_grouped || unsigned.parse::<f64>().is_ok_and(f64::is_finite)
    };
    let trimmed = cell.trim();
    let is_formula =
        trimmed.starts_with(['=', '@']) || trimmed.strip_prefix(['+', '-']).is_some_and(|rest| !is_number(rest));
    if is_formula { format!("'{cell}") } else { cell.to_owned() }
}
