//! The states in a file, read a row at a time.

mod json;
mod record;
mod table;
mod text;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
pub use record::{BadRow, field, is_named};
use record::{Content, Place, Record, STATE_FIELD, folded};
use rekindle_decide::Question;
use rekindle_documents::TextFile;
use serde_json::{Map, Value, json};
use table::Table;
use text::Lines;

use crate::Files;
use crate::cli::encoding::EncodingArgs;
use crate::cli::wrong_call::WrongCall;
use crate::cli::{documents, input};

#[derive(clap::Args)]
#[command(next_help_heading = "Input")]
pub struct InputArgs {
    /// The column or field that holds the text [default: all but those named as a question is]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// How to read the file [default: by its extension]
    #[arg(long, value_name = "KIND")]
    input: Option<Kind>,
    #[command(flatten)]
    encoding: EncodingArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// A table with a header, and commas, semicolons or tabs
    #[value(alias = "tsv")]
    Csv,
    /// One JSON value in each line
    #[value(alias = "ndjson")]
    Jsonl,
    /// An array of states, or a single state
    Json,
    /// One text in each line
    Txt,
    /// The whole file is one text, and so is each file of a folder
    #[value(aliases = ["md", "pdf", "docx", "pptx", "odt", "rtf", "epub", "html", "htm"])]
    Document,
}

pub struct Row {
    pub place: Place,
    /// Its own columns. A row that is not an object has one, `state`.
    pub fields: Map<String, Value>,
    /// The JSON that those of `fields` that are not strings were parsed from.
    pub verbatim: HashMap<String, String>,
    pub state: Value,
    pub bytes_read: u64,
}

/// An outer error ends the file.
pub struct Rows {
    pub name: String,
    /// In bytes, if that is known.
    pub size: Option<u64>,
    /// The files of a folder.
    pub paths: Vec<PathBuf>,
    records: Box<dyn Iterator<Item = Result<Record>> + Send>,
    column: Option<String>,
    /// As [`folded`] spells them.
    question_ids: HashSet<String>,
}

impl InputArgs {
    pub fn open(&self, path: &Path, questions: &[Question]) -> Result<Rows> {
        let (name, mut paths) = (input::name(path), Vec::new());
        let by_extension = || match path.is_dir() {
            true => Some(Kind::Document),
            false => Kind::from_str(path.extension()?.to_str()?, true).ok(),
        };
        let Some(kind) = self.input.or_else(by_extension) else {
            bail!(WrongCall(format!(
                "{name} is not named .csv, .tsv, .jsonl, .json or .txt; say what it is with --input"
            )));
        };
        if self.column.is_some() && matches!(kind, Kind::Txt | Kind::Document) {
            bail!(WrongCall(format!("{name} is plain text, which has no --column; for a table, add --input csv")));
        }
        let lines = || Lines::open(path, self.encoding);
        let mut size = path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
        let records: Box<dyn Iterator<Item = _> + Send> = match kind {
            Kind::Csv => Box::new(Table::new(lines()?, self.column.as_deref()).with_context(|| name.clone())?),
            Kind::Jsonl => Box::new(lines()?.records(json::line)),
            Kind::Txt => Box::new(lines()?.records(|line| Ok(Value::from(line.trim()).into()))),
            Kind::Json | Kind::Document => {
                let states = match kind {
                    Kind::Json => json::items(&input::read_plain_text(path, self.encoding)?)
                        .map_err(|error| anyhow!("{name} is not JSON: {error}"))?,
                    _ => {
                        let files = documents::read_uncached(path, self.encoding)?;
                        paths.extend(files.paths().map(Path::to_owned));
                        states_of(&files, path.is_dir())
                    }
                };
                size = Some(states.len() as u64);
                Box::new((1..).zip(states).map(|(item, state)| Ok((Place::Item(item), Ok(state), item as u64))))
            }
        };
        let question_ids = questions.iter().map(|question| folded(&question.id)).collect();
        let column = if path.is_dir() { Some(STATE_FIELD.to_owned()) } else { self.column.clone() };
        Ok(Rows { name, size, paths, records, column, question_ids })
    }
}

/// The text of a file, or each file of a folder with its path.
fn states_of(files: &Files, is_folder: bool) -> Vec<Content> {
    let state = |file: &TextFile| match is_folder {
        true => json!({"path": file.path, STATE_FIELD: file.text().trim()}).into(),
        false => Value::from(file.text().trim()).into(),
    };
    files.collection.files().iter().map(state).collect()
}

impl Rows {
    fn row(&self, (place, content, bytes_read): Record) -> Result<Row, BadRow> {
        let Content { value, verbatim } = content.map_err(|reason| place.bad(reason))?;
        let (fields, state) = match (value, &self.column) {
            (Value::Object(fields), Some(column)) => {
                let state = field(&fields, column).cloned();
                (fields, state.ok_or_else(|| place.bad(format!("it has no field {column:?}")))?)
            }
            (Value::Object(fields), None) => {
                // Such a column holds a label, which the model must not see.
                let mut shown = fields.clone();
                shown.retain(|name, _| !self.question_ids.contains(&folded(name)));
                let state = match Vec::from_iter(shown.values())[..] {
                    [] => Value::Null,
                    [only @ Value::String(_)] => only.clone(),
                    _ => Value::Object(shown),
                };
                (fields, state)
            }
            (_, Some(column)) => return Err(place.bad(format!("it is not an object, so it has no field {column:?}"))),
            (state, None) => (Map::from_iter([(STATE_FIELD.to_owned(), state.clone())]), state),
        };
        Ok(Row { place, fields, verbatim, state, bytes_read })
    }
}

impl Iterator for Rows {
    type Item = Result<Result<Row, BadRow>>;

    fn next(&mut self) -> Option<Self::Item> {
        let record = self.records.next()?.with_context(|| format!("cannot read {}", self.name));
        if record.is_err() {
            self.records = Box::new(std::iter::empty());
        }
        Some(record.map(|record| self.row(record)))
    }
}
