//! `rekindle calibrate`

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rekindle_bench::report::Table;
use rekindle_decide::{
    Calibration, Decider, Example, Job, Prepared, Quality, Question, QuestionType, cross_validate, fit,
};
use serde_json::{Map, Value, json};

use super::rows::{BadRow, InputArgs, Row, field, is_named};
use super::{PROMPTS_AHEAD, cannot_use, job, load, read_questions};
use crate::cli::destination::Destination;
use crate::cli::model_args::ModelArgs;
use crate::cli::overwrite::Inputs;
use crate::cli::wrong_call::WrongCall;
use crate::cli::{progress, stdio};

/// Fewer labelled rows say nothing about probabilities.
const LEAST_ROWS: usize = 10;

/// Fit temperatures on labelled rows, so that a probability of 0.8 is right 8 times in 10
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rekindle calibrate questions.json labelled.csv --column text -o calibration.json")]
pub struct Args {
    /// A JSON object from ids to choice, noul and score questions
    questions: PathBuf,
    /// Rows as `rekindle decide` reads them, with each question's right answer in a column named as its id
    data: PathBuf,
    /// Report on these labelled rows [default: on each fifth of DATA, under temperatures fitted on the rest]
    #[arg(long, value_name = "FILE")]
    test: Option<PathBuf>,
    /// The file for `decide --calibration` and `serve --calibration`, or - for standard output
    #[arg(short, long, value_name = "FILE", default_value = "calibration.json")]
    output: PathBuf,
    /// Fit for answers that are given with --rotations
    #[arg(long)]
    rotations: bool,
    /// Print the report as JSON instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    model: ModelArgs,
}

/// The rows of a file that have a label, with the right candidate of each question that has one.
struct Labelled {
    name: String,
    rows: Vec<(Row, Vec<Option<usize>>)>,
}

pub fn run(args: Args) -> Result<()> {
    let inputs = Inputs::of_model(&args.model).and([&args.questions, &args.data]).and(&args.test);
    let destination = Destination::checked(&args.output, &inputs)?;
    if destination.is_stdout() && args.json {
        bail!(WrongCall("-o - and --json both need standard output; give -o a file".into()));
    }
    let questions = read_questions(&args.questions)?;
    let data = Labelled::read(&args.input, &args.data, &questions)?;
    let test = args.test.as_ref().map(|path| Labelled::read(&args.input, path, &questions)).transpose()?;
    let decider = load(&args.model)?;
    let prepared = decider.prepare(questions, args.rotations).with_context(|| cannot_use(&args.questions))?;
    let (jobs, test_jobs) = (data.jobs(&prepared)?, test.as_ref().map(|test| test.jobs(&prepared)).transpose()?);

    let examples = data.decide(&decider, &prepared, jobs)?;
    let calibration = Calibration {
        model: Some(decider.name().to_owned()),
        rotations: Some(args.rotations),
        prompt_version: Some(Calibration::PROMPT_VERSION),
        ..fit(examples.iter())
    };
    destination.save((serde_json::to_string_pretty(&calibration)? + "\n").as_bytes())?;

    let (before, after) = match test.zip(test_jobs) {
        None => (examples.clone(), cross_validate(&examples)),
        Some((test, jobs)) => {
            let examples = test.decide(&decider, &prepared, jobs)?;
            (examples.clone(), examples.iter().map(|example| example.under(&calibration)).collect())
        }
    };
    let quality = |all: &[Example], index| Quality::of(all.iter().filter(|example| example.question == index));
    let measured = prepared.questions().iter().enumerate();
    let measured =
        measured.filter_map(|(index, asked)| Some((asked, [quality(&before, index)?, quality(&after, index)?])));
    if args.json {
        stdio::print(json_report(measured, &calibration))
    } else if destination.is_stdout() {
        stdio::message(table(measured, &calibration));
        Ok(())
    } else {
        stdio::print(format!("{} Wrote {}.\n", table(measured, &calibration), args.output.display()))
    }
}

impl Labelled {
    fn read(input: &InputArgs, path: &Path, questions: &[Question]) -> Result<Self> {
        let source = input.open(path, questions)?;
        let (name, mut rows) = (source.name.clone(), Vec::new());
        for row in source {
            let labelled =
                |row: Row| Ok((questions.iter().map(|q| label(&row, q)).collect::<Result<Vec<_>, _>>()?, row));
            let (labels, row) = row?.and_then(labelled).with_context(|| name.clone())?;
            if labels.iter().any(Option::is_some) {
                rows.push((row, labels));
            }
        }
        if rows.len() < LEAST_ROWS {
            let (count, ids) = (rows.len(), Vec::from_iter(questions.iter().map(|question| &question.id)));
            bail!("{name} has {count} labelled rows, and needs {LEAST_ROWS}; labels stand in the columns {ids:?}");
        }
        Ok(Self { name, rows })
    }

    fn jobs(&self, prepared: &Prepared) -> Result<Vec<Job>> {
        self.rows.iter().map(|(row, _)| job(prepared, row).with_context(|| self.name.clone())).collect()
    }

    fn decide(&self, decider: &Decider, prepared: &Prepared, jobs: Vec<Job>) -> Result<Vec<Example>> {
        let bar = progress::rows(Some(jobs.len() as u64));
        let (mut jobs, mut running, mut examples) = (jobs.into_iter(), VecDeque::new(), Vec::new());
        for (row, (_, labels)) in self.rows.iter().enumerate() {
            let wanted = PROMPTS_AHEAD.div_ceil(prepared.width()) + 1 - running.len();
            running.extend(decider.start(jobs.by_ref().take(wanted).collect())?);
            let answers = running.pop_front().expect("each row has a job").wait()?.answers;
            for (question, (answer, label)) in answers.into_iter().zip(labels).enumerate() {
                let bucket = prepared.questions()[question].bucket();
                examples.extend(label.map(|label| Example { row, question, bucket, answer, label }));
            }
            bar.set_message(format!("{} rows", row + 1));
            bar.inc(1);
        }
        Ok(examples)
    }
}

/// An option's name, a level's number or text, or yes or no. An empty cell is no label.
fn label(row: &Row, Question { id, kind, candidates, .. }: &Question) -> Result<Option<usize>, BadRow> {
    let text = match field(&row.fields, id) {
        None | Some(Value::Null) => return Ok(None),
        Some(Value::String(text)) if text.trim().is_empty() => return Ok(None),
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    };
    let level_text = |index: usize| candidates[index].description.as_ref().and_then(Value::as_str);
    let number = |text: &str| text.trim().parse::<f64>().ok();
    // On a scale from "1" to "5", a 3 is the third level, not the level at index 3.
    let is_numbered = (0..candidates.len()).filter_map(level_text).any(|text| number(text).is_some());
    let spellings = |index: usize| match (kind, candidates[index].name.as_str()) {
        (QuestionType::Choice, name) => vec![name],
        (QuestionType::Noul, name) => [["no", "0", name], ["yes", "1", name]][index].to_vec(),
        (QuestionType::Score, name) => level_text(index).into_iter().chain((!is_numbered).then_some(name)).collect(),
    };
    let find =
        |is_meant: &dyn Fn(&str) -> bool| (0..candidates.len()).find(|&at| spellings(at).into_iter().any(is_meant));
    // A column of whole numbers that has gaps is often saved with decimal points.
    let found = find(&|name| name == text)
        .or_else(|| find(&|name| is_named(name, &text)))
        .or_else(|| find(&|name| number(name).is_some_and(|name| Some(name) == number(&text))));
    let names = || Vec::from_iter((0..candidates.len()).flat_map(spellings));
    found.map(Some).ok_or_else(|| row.place.bad(format!("{id} is {text:?}, which is not one of {:?}", names())))
}

/// A question, and its quality before and after calibration.
type Measured<'a> = (&'a Question, [Quality; 2]);

fn json_report<'a>(measured: impl Iterator<Item = Measured<'a>>, calibration: &Calibration) -> String {
    let entry =
        |(question, [before, after]): Measured| (question.id.clone(), json!({"before": before, "after": after}));
    let questions: Map<_, _> = measured.map(entry).collect();
    format!("{}\n", json!({"temperatures": calibration.temperatures, "questions": questions}))
}

fn table<'a>(measured: impl Iterator<Item = Measured<'a>>, calibration: &Calibration) -> String {
    let row = |(question, [before, after]): Measured| {
        vec![
            question.id.clone(),
            after.rows.to_string(),
            format!("{:.1}%", 100.0 * after.accuracy),
            format!("{:.2}", calibration.temperature(&question.bucket())),
            format!("{:.3} → {:.3}", before.calibration_error, after.calibration_error),
            format!("{:.3} → {:.3}", before.log_loss, after.log_loss),
        ]
    };
    let headings = ["question", "rows", "accuracy", "temperature", "calibration error", "log loss"].map(String::from);
    let table = Table { headings: headings.into(), rows: measured.map(row).collect() };
    format!("{table}\nEach row was measured under temperatures fitted without it.")
}
