//! `rekindle decide`, and what `calibrate` and `serve` share with it.

pub mod calibrate;
mod output;
mod rows;

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::BoolishValueParser;
use indicatif::ProgressBar;
use output::{OutputArgs, Writer};
use rekindle_decide::{Calibration, Decider, Job, Pending, Prepared, Questions, State};
use rows::{BadRow, InputArgs, Row, Rows};
use serde_json::value::RawValue;

use super::model_args::ModelArgs;
use super::overwrite::Inputs;
use super::{input, progress, stdio};

/// How many inputs of the model are submitted ahead of the row that is being waited for. It fills a GPU's batch.
const PROMPTS_AHEAD: usize = 256;

/// Answer typed questions about each row of a file, with probabilities
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rekindle decide questions.json tickets.csv --column text -o triaged.csv")]
pub struct Args {
    /// A JSON object from ids to choice, noul and score questions
    questions: PathBuf,
    /// A .csv, .tsv, .jsonl, .json or .txt file with one state in each row, a document or a folder of them, or - for standard input
    states: PathBuf,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    decisions: DecisionArgs,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Decisions")]
pub struct DecisionArgs {
    /// Temperatures that `rekindle calibrate` fitted
    #[arg(long, env = "REKINDLE_CALIBRATION", value_name = "FILE")]
    calibration: Option<PathBuf>,
    /// Average over rotations of a choice's options, and over both directions of a scale; each costs a question
    #[arg(long, env = "REKINDLE_ROTATIONS", value_parser = BoolishValueParser::new())]
    pub rotations: bool,
}

impl DecisionArgs {
    pub fn calibration(&self) -> Result<Calibration> {
        let Some(path) = &self.calibration else { return Ok(Calibration::default()) };
        let calibration = Calibration::parse(&input::read_settings(path)?);
        let calibration = calibration
            .with_context(|| format!("cannot use {}; `rekindle calibrate` writes such a file", path.display()))?;
        if let Some(fitted) = calibration.rotations.filter(|&fitted| fitted != self.rotations) {
            tracing::warn!("{} was fitted {} --rotations", path.display(), if fitted { "with" } else { "without" });
        }
        Ok(calibration)
    }
}

pub fn run(args: Args) -> Result<()> {
    let inputs = Inputs::of_model(&args.model).and([&args.questions, &args.states]).and(&args.decisions.calibration);
    let destination = args.output.destination(&inputs)?;
    let (questions, calibration) = (read_questions(&args.questions)?, args.decisions.calibration()?);
    let rows = args.input.open(&args.states, &questions)?;
    args.output.destination(&Inputs::default().and(&rows.paths))?;
    let decider = load(&args.model)?.calibrated(calibration);
    let prepared = decider.prepare(questions, args.decisions.rotations).with_context(|| cannot_use(&args.questions))?;

    let (name, bar) = (rows.name.clone(), progress::rows(rows.size));
    let (mut written, mut refused) = (0, 0);
    let mut writer = args.output.writer(destination, prepared.questions());
    let outcome = start_ahead(rows, decider, prepared.clone()).into_iter().try_for_each(|started| {
        match write_row(started?, &mut writer, &bar)? {
            Ok(()) => written += 1,
            Err(bad) => {
                refused += 1;
                bar.suspend(|| stdio::message(format_args!("{name}, {bad}")));
            }
        }
        bar.set_message(format!("{written} rows"));
        Ok(())
    });
    // An output that lacks rows must not replace an earlier one, which may even be the input behind a pipe.
    writer.finish(outcome.and_then(|()| {
        let total = written + refused;
        ensure!(total > 0, "{name} has no rows to decide on");
        ensure!(refused == 0, "{refused} of the {total} rows of {name} were left out, for the reasons above");
        Ok(())
    }))
}

type Started = Result<(Row, Pending), BadRow>;

/// Reads and submits rows on another thread, so that finished ones are written while the input is still arriving.
fn start_ahead(rows: Rows, decider: Decider, prepared: Prepared) -> mpsc::Receiver<Result<Started>> {
    let (sender, started) = mpsc::sync_channel(PROMPTS_AHEAD.div_ceil(prepared.width()));
    let start = move |row: Result<Row, BadRow>| match row.and_then(|row| Ok((job(&prepared, &row)?, row))) {
        Ok((job, row)) => Ok(Ok((row, decider.start(vec![job])?.remove(0)))),
        Err(bad) => Ok(Err(bad)),
    };
    thread::spawn(move || rows.map(|row| row.and_then(&start)).try_for_each(|row| sender.send(row).map_err(drop)));
    started
}

fn write_row(started: Started, writer: &mut Writer, bar: &ProgressBar) -> Result<Result<(), BadRow>> {
    let (row, pending) = match started {
        Ok(started) => started,
        Err(bad) => return Ok(Err(bad)),
    };
    let decision = pending.wait().with_context(|| format!("the row at {} failed", row.place))?;
    bar.set_position(row.bytes_read);
    bar.suspend(|| writer.write(row, &decision))
}

fn job(prepared: &Prepared, row: &Row) -> Result<Job, BadRow> {
    prepared.job(State::Content(&row.state, None)).map_err(|error| row.place.bad(error))
}

/// A table's rows are read once, so their KV goes to disk only if `--cache-disk` asks for that.
fn load(model: &ModelArgs) -> Result<Decider> {
    let mut options = model.options();
    options.tiers.disk_bytes.get_or_insert(0);
    let decider = model.load_decider(&options)?;
    progress::status(&format!("{} on {}", decider.name(), decider.runs_on()));
    Ok(decider)
}

/// The file holds the questions, or a whole request with them.
fn read_questions(path: &Path) -> Result<Questions> {
    let text = input::read_settings(path)?;
    let fields: std::collections::BTreeMap<String, &RawValue> =
        serde_json::from_str(&text).map_err(|error| anyhow!("{} is not a JSON object: {error}", path.display()))?;
    let is_question =
        |json: &RawValue| serde_json::from_str(json.get()).is_ok_and(|q: serde_json::Value| q["type"].is_string());
    let inner = fields.get("questions").filter(|json| !is_question(json));
    Questions::parse(inner.map_or(&text, |json| json.get())).with_context(|| cannot_use(path))
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use {}", path.display())
}
