//! `rekindle pack`

use std::io::{self, IsTerminal};
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Result, bail};
use rekindle_handoff::{Agent, Codec, Error, Method, Recipe, Select, Stage};

use super::destination::Destination;
use super::documents::DocumentArgs;
use super::model_args::ModelArgs;
use super::overwrite::Inputs;
use super::values::{Choices, one_of};
use super::wrong_call::WrongCall;
use super::{inspect, progress};
use crate::{ContextFile, Files};

/// Read a document, and write a context file that another agent answers from
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rekindle pack report.md -o report.ctx --keep 0.25 --bits 4\n  \
    rekindle ask report.ctx \"What was decided?\"")]
pub struct Args {
    /// A file or a folder, or - for standard input
    document: PathBuf,
    /// The context file to write, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// What the receiver gets
    #[arg(long, default_value = "kv", value_parser = one_of(METHODS))]
    method: Method,
    /// Keep what this question needs [default: keep what any question might]
    #[arg(long, value_name = "TEXT")]
    question: Option<String>,
    /// Describe the file in JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    documents: DocumentArgs,

    /// Quantize to 8, 4, 3 or 2 bits
    #[arg(long, help_heading = "KV")]
    bits: Option<u8>,
    /// Keep only this share, such as 0.25
    #[arg(long, value_name = "FRACTION", help_heading = "KV")]
    keep: Option<f64>,
    /// How to choose that share [default: replay]
    #[arg(long, value_parser = one_of(SELECTIONS), help_heading = "KV")]
    select: Option<Select>,
    /// Leave this share of the tokens, the last ones, for the receiver to compute on top of what is kept
    #[arg(long, value_name = "FRACTION", help_heading = "KV")]
    recompute: Option<f64>,
    /// Leave the text out, so that the file serves only these weights
    #[arg(long, help_heading = "KV")]
    no_text: bool,

    /// The most tokens that a shortened text has [default: 512]
    #[arg(long, value_name = "TOKENS", help_heading = "Text")]
    budget: Option<usize>,
    /// How to store the text [default: none]
    #[arg(long, value_parser = one_of(CODECS), help_heading = "Text")]
    codec: Option<Codec>,
    /// The most passages of a digest that one question fetches [default: 6]
    #[arg(long, value_name = "N", help_heading = "Text")]
    max_lookups: Option<usize>,
    /// The most bytes in those passages together [default: 2000]
    #[arg(long, value_name = "N", help_heading = "Text")]
    max_fetch_bytes: Option<usize>,
    #[command(flatten)]
    model: ModelArgs,
}

const METHODS: Choices<Method> = &[
    ("kv", Method::Kv, "The model's keys and values, so that nothing is read again"),
    ("text", Method::Text, "The whole text"),
    ("truncate", Method::Truncate, "The text's start"),
    ("extract", Method::Extract, "Sentences that are chosen without a model"),
    ("summary", Method::Summary, "Prose that the model writes"),
    ("notes", Method::Notes, "A list of facts that the model writes"),
    ("digest", Method::Digest, "An outline, from which the receiver asks for passages"),
    ("prune", Method::Prune, "The words that the model finds least predictable"),
];
const SELECTIONS: Choices<Select> = &[
    ("replay", Select::Replay, "What the model needs to repeat the text"),
    ("attention", Select::Attention, "What the question, or else the text's end, attends to"),
    ("recent", Select::Recent, "The last tokens"),
    ("stride", Select::Stride, "Evenly spaced tokens"),
];
const CODECS: Choices<Codec> = &[("none", Codec::None, "As it is"), ("zstd", Codec::Zstd, "Compressed")];

pub fn run(args: Args) -> Result<()> {
    let Args { method, bits, keep, select, recompute, no_text, budget, codec, max_lookups, max_fetch_bytes, .. } = args;
    let question = args.question;
    let recipe = Recipe {
        method,
        bits,
        quantizer: None,
        keep,
        select,
        recompute,
        no_text,
        budget,
        codec,
        max_lookups,
        max_fetch_bytes,
        question,
    };
    let recipe = recipe.resolved().map_err(as_option)?;
    let paths = args.documents.paths([args.document]);
    let destination = Destination::checked(&args.output, &Inputs::of_model(&args.model).and(&paths))?;
    if destination.is_stdout() && (args.json || io::stdout().is_terminal()) {
        bail!(WrongCall("-o - writes the file's bytes, so it needs a pipe and no --json".to_owned()));
    }

    let files = args.documents.read(&paths, &args.model)?.into_files()?;
    Inputs::default().and(files.paths()).protect(&[args.output])?;
    let needs_model =
        method != Method::Text && !(recipe.suits_sections() && files.collection.is_always_searched(files.reading));
    let agent = needs_model.then(|| args.model.load_model()).transpose()?.map(|model| model.agent());
    let file = pack(agent.as_ref(), &files, &recipe)?;
    destination.save(file.as_bytes())?;
    if destination.is_stdout() { Ok(()) } else { inspect::print(&file, args.json) }
}

fn pack(agent: Option<&Agent>, files: &Files, recipe: &Recipe) -> Result<ContextFile> {
    let (bar, mut drawn) = (progress::prefill(), Stage::Prefill);
    let mut draw = |stage, done, total| {
        if std::mem::replace(&mut drawn, stage) != stage {
            bar.reset();
            bar.set_message(format!("{stage:?}"));
        }
        bar.set_length(total as u64);
        bar.set_position(done as u64);
        ControlFlow::Continue(())
    };
    files.pack(agent, recipe, &mut draw).map_err(as_option)
}

/// Spells a recipe's field as its option.
fn as_option(error: Error) -> anyhow::Error {
    match error {
        Error::Invalid { field, reason } if field != "text" && field != "messages" => {
            WrongCall::of_field(field, &reason).into()
        }
        other => other.into(),
    }
}
