//! Keeps a command from writing over what it reads.

use std::fs::{self, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::input::{self, is_dash};
use super::model_args::ModelArgs;
use super::stdio;
use super::wrong_call::WrongCall;

/// A file's device and inode, which are the same under all of its names, links and descriptors.
#[derive(Clone, Copy, PartialEq)]
pub struct FileId(u64, u64);

impl FileId {
    pub fn of(file: &Metadata) -> Self {
        Self(file.dev(), file.ino())
    }
}

pub fn stream_metadata(stream: impl AsFd) -> Option<Metadata> {
    stdio::as_file(stream).and_then(|file| file.metadata()).ok()
}

/// The paths that a command reads, with `-` for standard input.
#[derive(Default)]
pub struct Inputs(Vec<PathBuf>);

impl Inputs {
    pub fn of_model(model: &ModelArgs) -> Self {
        model.names().fold(Self::default(), Self::and_model)
    }

    pub fn and(mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        self.0.extend(paths.into_iter().map(|path| path.as_ref().to_owned()));
        self
    }

    /// Adds a model's files, if its `name` is a path.
    pub fn and_model(self, name: &str) -> Self {
        let path = Path::new(name);
        if path.is_file() { self.and([path]) } else { self.and(checkpoint_files(path, CHECKPOINT_DEPTH)) }
    }

    /// Refuses a call whose standard output, or any of whose `outputs`, is an input. It comes before any other work.
    pub fn protect(&self, outputs: &[PathBuf]) -> Result<(), WrongCall> {
        if self.0.iter().filter(|path| is_dash(path)).count() > 1 {
            return Err(WrongCall("standard input can be read only once; give the other input as a file".into()));
        }
        if let Some(input) = self.find(stream_metadata(io::stdout())) {
            let name = input::name(input);
            return Err(WrongCall(format!(
                "standard output goes to the same file as {name}, which is an input; redirect it to another file"
            )));
        }
        for output in outputs {
            if let Some(input) = self.find(fs::metadata(output).ok()) {
                let alias = if input == output { String::new() } else { format!(" ({})", input::name(input)) };
                let name = output.display();
                return Err(WrongCall(format!("{name} is an input{alias}, and would be lost; choose another -o")));
            }
        }
        Ok(())
    }

    /// The input that is the file `output`. A terminal, a socket or `/dev/null` may well be both read and written.
    fn find(&self, output: Option<Metadata>) -> Option<&PathBuf> {
        let output = FileId::of(&output.filter(Metadata::is_file)?);
        self.0.iter().find(|path| {
            let input = if is_dash(path) { stream_metadata(io::stdin()) } else { fs::metadata(path).ok() };
            input.is_some_and(|input| FileId::of(&input) == output)
        })
    }
}

/// A decision encoder has files as deep as `native/encoder/config.json`.
const CHECKPOINT_DEPTH: usize = 2;
/// How the names of a checkpoint's files end. Its folder may also hold results, which a second run may replace.
const CHECKPOINT_ENDINGS: [&str; 7] =
    [".safetensors", ".gguf", ".jinja", "config.json", ".index.json", "tokenizer.json", "special_tokens_map.json"];

fn checkpoint_files(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if CHECKPOINT_ENDINGS.iter().any(|ending| path.to_string_lossy().ends_with(ending)) {
            files.push(path);
        } else if depth > 0 {
            files.extend(checkpoint_files(&path, depth - 1));
        }
    }
    files
}
