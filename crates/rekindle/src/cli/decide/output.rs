//! Writes each row with its answers, as a line of JSON or of CSV.

use std::fs::File;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use rekindle_decide::{Decision, Question, QuestionType};
use serde_json::{Map, Value};

use super::rows::{BadRow, Row};
use crate::cli::input;

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Write to this file instead of standard output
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
    to: Box<dyn Write>,
    questions: &'a [Question],
    format: Format,
    /// The header of a CSV file, which its first row decides.
    columns: Option<Vec<String>>,
}

impl OutputArgs {
    pub fn refuse_to_overwrite(&self, inputs: &[&PathBuf]) -> Result<()> {
        self.output.as_ref().map_or(Ok(()), |output| input::refuse_to_overwrite(output, inputs))
    }

    pub fn open<'a>(&self, questions: &'a [Question]) -> Result<Writer<'a>> {
        let to: Box<dyn Write> = match &self.output {
            Some(path) => Box::new(File::create(path).with_context(|| format!("cannot write {}", path.display()))?),
            None => Box::new(stdout()),
        };
        let extension = self.output.as_ref().and_then(|path| path.extension());
        let named_csv = !self.json && extension.is_some_and(|extension| extension.eq_ignore_ascii_case("csv"));
        let format = self.format.unwrap_or(if named_csv { Format::Csv } else { Format::Jsonl });
        Ok(Writer { to, questions, format, columns: None })
    }
}

impl Writer<'_> {
    /// Each row is written whole and at once, so a run that is stopped keeps the rows that it finished.
    pub fn write(&mut self, Row { place, mut fields, .. }: Row, decision: &Decision) -> Result<Result<(), BadRow>> {
        let added = match self.format {
            Format::Jsonl => vec![("answers".to_owned(), decision.to_json(self.questions))],
            Format::Csv => answer_columns(self.questions, decision),
        };
        for (name, value) in added {
            if fields.insert(name.clone(), value).is_some() {
                return Ok(Err(place.bad(format!("it has a column {name:?}, where the answers go; rename that"))));
            }
        }
        let line = match self.format {
            Format::Jsonl => format!("{}\n", Value::Object(fields)).into_bytes(),
            Format::Csv => {
                match self.columns.as_ref().and_then(|known| fields.keys().find(|name| !known.contains(name))) {
                    Some(name) => {
                        let reason =
                            format!("the first row had no field {name:?}, so the CSV has none; use --format jsonl");
                        return Ok(Err(place.bad(reason)));
                    }
                    None => self.csv_lines(&fields)?,
                }
            }
        };
        self.to.write_all(&line).and_then(|()| self.to.flush())?;
        Ok(Ok(()))
    }

    fn csv_lines(&mut self, fields: &Map<String, Value>) -> Result<Vec<u8>> {
        let mut lines = csv::Writer::from_writer(Vec::new());
        if self.columns.is_none() {
            lines.write_record(fields.keys().map(|name| defused(name)))?;
        }
        let cell = |name| match fields.get(name) {
            None | Some(Value::Null) => String::new(),
            Some(Value::String(text)) => defused(text),
            Some(other) => other.to_string(),
        };
        lines.write_record(self.columns.get_or_insert_with(|| fields.keys().cloned().collect()).iter().map(cell))?;
        Ok(lines.into_inner()?)
    }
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

/// Puts an apostrophe before what a spreadsheet would run as a formula, even one that splits this file at semicolons or
/// tabs. A signed number is none.
fn defused(cell: &str) -> String {
    let is_number = |text: &str| text.chars().skip(1).all(|c| c.is_ascii_digit() || ".,;".contains(c));
    let defuse = |part: &str| match part.trim_start_matches(|c: char| c.is_whitespace() || c == '"').chars().next() {
        Some('+' | '-') if is_number(part.trim()) => part.to_owned(),
        Some('=' | '+' | '-' | '@') => format!("'{part}"),
        _ => part.to_owned(),
    };
    cell.split_inclusive([';', '\t', '\n', '\r']).map(defuse).collect()
}
