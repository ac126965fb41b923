//! The files, folders and context files that commands are given.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use rekindle_cache::DiskStore;
use rekindle_documents::{Extracted, Extractor, ReadError, Skipped, Unreadable, printable, read_paths};
use rekindle_handoff::{ContextFile as RawContextFile, KvHeader};

use super::encoding::EncodingArgs;
use super::model_args::ModelArgs;
use super::overwrite::Inputs;
use super::values::{Choices, one_of};
use super::wrong_call::WrongCall;
use super::{input, progress, stdio};
use crate::{ContextFile, Document, Files, Model, Reading};

const READINGS: Choices<Reading> = &[
    ("auto", Reading::Auto, "Whole for one file that fits, or several of up to 32 KiB together"),
    ("whole", Reading::Whole, "All of the text, which must fit the model's context"),
    ("sections", Reading::Sections, "The sections that a search finds for each question"),
];
/// Of the hidden, ignored and binary files of a folder, so many are named.
const MAX_ROUTINE_NAMED: usize = 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Documents")]
pub struct DocumentArgs {
    /// A further file or folder; may be repeated
    #[arg(long = "source", value_name = "PATH")]
    sources: Vec<PathBuf>,
    /// What the model reads
    #[arg(long, value_name = "WHAT", default_value = "auto", value_parser = one_of(READINGS))]
    read: Reading,
    #[command(flatten)]
    pub encoding: EncodingArgs,
}

pub enum Input {
    Files(Files),
    /// With its name.
    Context(Box<ContextFile>, String),
}

impl DocumentArgs {
    /// The `first` ones, and those of `--source`.
    pub fn paths(&self, first: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
        first.into_iter().chain(self.sources.iter().cloned()).collect()
    }

    pub fn read(&self, paths: &[PathBuf], model: &ModelArgs) -> Result<Input> {
        match read(paths, self.encoding, model.disk_cache(), MAX_ROUTINE_NAMED)? {
            Input::Files(files) => Ok(Input::Files(files.reading(self.read))),
            Input::Context(_, name) if self.read != Reading::Auto => {
                bail!(WrongCall(format!(
                    "--read goes with files, but {name} is a context file, which has settled that"
                )))
            }
            context => Ok(context),
        }
    }
}

impl Input {
    pub fn into_files(self) -> Result<Files> {
        match self {
            Self::Files(files) => Ok(files),
            Self::Context(_, name) => bail!("{name} is a context file; give the document itself"),
        }
    }

    /// Loads the model, which for a context file is by default the one that packed it.
    pub fn open(self, args: &mut ModelArgs) -> Result<(Model, Document)> {
        let file = match self {
            Self::Context(file, _) => file,
            Self::Files(files) => {
                let model = args.load_model()?;
                let document = model.open(&files)?;
                return Ok((model, document));
            }
        };
        let kv = file.0.describe().kv;
        if let Some(kv) = &kv {
            args.default_to_sender(kv)?;
            Inputs::of_model(args).protect(&[])?;
        }
        let model = args.load_model()?;
        let document = model.unpack(&file)?;
        if let Some(kv) = kv.filter(|_| document.falls_back_to_text()) {
            stdio::message(why_kv_is_unused(&kv, args));
        }
        Ok((model, document))
    }
}

fn why_kv_is_unused(kv: &KvHeader, args: &ModelArgs) -> String {
    let (sender, format) = (kv.model.escape_debug(), kv.cache_format);
    if kv.serves_under(args.options().kv) {
        format!(
            "The context file's KV is for other weights or another chat template ({sender}), or has outdated tools, \
             so its text is read instead. To use the KV, give the sender's --model, --weights and --chat-template."
        )
    } else {
        format!(
            "The context file was packed with --kv {format}, so its text is read instead. To use its KV, give \
             --kv {format} with the sender's model ({sender})."
        )
    }
}

/// For a command that leaves nothing in the disk cache.
pub fn read_uncached(path: &Path, encoding: EncodingArgs) -> Result<Files> {
    read(&[path.to_owned()], encoding, None, MAX_ROUTINE_NAMED)?.into_files()
}

/// Tells on standard error what it leaves out, but names at most `max_routine` hidden, ignored and binary files.
pub fn read(paths: &[PathBuf], encoding: EncodingArgs, cache: Option<DiskStore>, max_routine: usize) -> Result<Input> {
    let extractor =
        Extractor { encoding: encoding.get(), worker: Some(std::env::current_exe()?), cache: cache.map(Arc::new) };
    let (mut streamed, mut on_disk) = (Vec::<Extracted>::new(), Vec::new());
    for path in paths {
        if path.is_dir() && !input::is_dash(path) {
            on_disk.push(path.clone());
            continue;
        }
        let (name, mut reader) = input::open(path)?;
        let mut start = Vec::new();
        let signature = reader.by_ref().take(RawContextFile::SIGNATURE_BYTES as u64).read_to_end(&mut start);
        signature.with_context(|| format!("cannot read {name}"))?;
        let whole = start.as_slice().chain(reader);
        // The name counts too, so that a file whose start is damaged is not called a binary document.
        if RawContextFile::starts_like_one(&start) || path.extension() == Some("ctx".as_ref()) {
            if paths.len() > 1 {
                bail!(WrongCall(format!("{name} is a context file, which cannot stand beside other sources")));
            }
            return Ok(Input::Context(ContextFile::read(whole).with_context(|| name.clone())?.into(), name));
        }
        if path.is_file() && !input::is_dash(path) {
            on_disk.push(path.clone());
        } else {
            // A pipe cannot be opened again.
            let unreadable = |cause| anyhow!(explained(&Skipped { path: name.clone().into(), cause }, encoding));
            streamed.push(extractor.extract(&name, whole).map_err(unreadable)?);
        }
    }
    let bar = progress::files();
    let draw = |done, all| {
        bar.update(|state| {
            state.set_len(all as u64);
            state.set_pos(done as u64);
        })
    };
    let mut contents = read_paths(&on_disk, &extractor, &draw).map_err(|error| match error {
        ReadError::Unreadable(skipped) => anyhow!(explained(&skipped, encoding)),
        other => other.into(),
    })?;
    drop(bar);
    contents.files.extend(streamed);
    let files = Files::of(contents);
    report(&files, encoding, max_routine);
    if files.paths().next().is_none() {
        bail!("{} has no file with text", input::name(&paths[0]));
    }
    Inputs::default().and(files.paths().filter(|path| path.is_file())).protect(&[])?;
    Ok(Input::Files(files))
}

fn report(files: &Files, encoding: EncodingArgs, max_routine: usize) {
    let (routine, others): (Vec<_>, Vec<_>) = files.skipped.iter().partition(|skipped| skipped.cause.is_routine());
    for Skipped { path, cause } in routine.iter().take(max_routine) {
        let cause = if *cause == Unreadable::Binary { "is binary".to_owned() } else { cause.to_string() };
        stdio::message(format_args!("skipped: {} {cause}", printable(&path.to_string_lossy())));
    }
    if let more @ 1.. = routine.len().saturating_sub(max_routine) {
        stdio::message(format_args!("skipped: {more} more like those, which `rekindle extract` lists"));
    }
    others.iter().for_each(|skipped| stdio::message(format_args!("skipped: {}", explained(skipped, encoding))));
    for (path, warning) in files.warnings() {
        stdio::message(format_args!("warning: {} {warning}", printable(&path.to_string_lossy())));
    }
}

fn explained(skipped: &Skipped, encoding: EncodingArgs) -> String {
    match skipped.cause {
        Unreadable::Encoding { .. } => format!("{skipped}; {}", encoding.way_out()),
        Unreadable::Empty => format!("{skipped}; give a file with some text in it"),
        _ => skipped.to_string(),
    }
}
