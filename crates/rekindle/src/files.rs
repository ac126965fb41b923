//! Users' files and folders, as text.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use encoding_rs::Encoding;
use rekindle_documents::{Collection, Contents, Extractor, ReadError, Skipped, TextFile, Unreadable, read_paths};
use rekindle_handoff::{Agent, ContextFile as RawContextFile, Packer, Progress, Recipe, source_to_pack};

use crate::{ContextFile, Error, ErrorKind, Reading, Result};

/// The text of PDF, Word, PowerPoint, Excel, OpenDocument, RTF, EPUB, HTML and text files. Clones share it.
///
/// ```no_run
/// use rekindle::{Files, Generation, Model};
///
/// let files = Files::read(["contracts"])?;
/// let document = Model::load(rekindle::DEFAULT_MODEL)?.open(&files)?;
/// let answer = document.ask("When does the lease end?", &Generation::default())?.wait()?;
/// println!("{}", answer.text);
/// answer.sources.iter().for_each(|source| println!("{source}"));
/// # Ok::<(), rekindle::Error>(())
/// ```
#[derive(Clone)]
pub struct Files {
    pub(crate) collection: Arc<Collection>,
    pub(crate) reading: Reading,
    pub(crate) skipped: Vec<Skipped>,
    warnings: Vec<(PathBuf, String)>,
}

impl fmt::Debug for Files {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Files").field("count", &self.collection.files().len()).finish_non_exhaustive()
    }
}

impl Files {
    /// Reads files and folders with the default settings.
    pub fn read(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        Self::reader().read(paths)
    }

    /// Starts the settings for reading files.
    pub fn reader() -> FileReader {
        FileReader(Extractor::default())
    }

    /// A text of any length, which sources call `name`.
    pub fn text(name: &str, text: &str) -> Self {
        let collection = Arc::new(Collection::new(vec![TextFile::new(name, text)]));
        Self { collection, reading: Reading::Auto, skipped: Vec::new(), warnings: Vec::new() }
    }

    /// Whether the model reads them whole, or by the sections that a search finds.
    #[must_use]
    pub fn reading(self, reading: Reading) -> Self {
        Self { reading, ..self }
    }

    /// Those that were read.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.collection.files().iter().map(|file| Path::new(&file.path))
    }

    /// What a folder has besides, each with its cause, such as "is hidden".
    pub fn skipped(&self) -> impl Iterator<Item = (&Path, String)> {
        self.skipped.iter().map(|Skipped { path, cause }| (path.as_path(), cause.to_string()))
    }

    /// The files that were read only in part, such as a PDF with some scanned pages, each with what it lacks.
    pub fn warnings(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.warnings.iter().map(|(path, warning)| (path.as_path(), warning.as_str()))
    }

    pub(crate) fn of(Contents { files, skipped }: Contents) -> Self {
        let warnings =
            files.iter().filter_map(|it| Some((PathBuf::from(&it.file.path), it.warning.clone()?))).collect();
        let collection = Arc::new(Collection::new(files.into_iter().map(|extracted| extracted.file).collect()));
        Self { collection, reading: Reading::Auto, skipped, warnings }
    }

    /// Only the `text` method, and files that are searched whatever the model, do without an `agent`.
    pub(crate) fn pack(
        &self,
        agent: Option<&Agent>,
        recipe: &Recipe,
        progress: Progress,
    ) -> rekindle_handoff::Result<ContextFile> {
        // One file without pages is all in its text, and a second copy of that would only make the file larger.
        let recorded = Some(&*self.collection).filter(|all| !matches!(all.files(), [only] if !only.has_pages()));
        let file = match (source_to_pack(agent, &self.collection, self.reading, &recipe.resolved()?)?, agent) {
            (None, _) => RawContextFile::of_sections(&self.collection, None),
            (Some(source), None) => RawContextFile::of_text(&source, recorded, recipe),
            (Some(source), Some(agent)) => Packer::new(agent, &source, progress).made_of(recorded).pack(recipe),
        };
        file.map(ContextFile)
    }
}

/// Settings for reading [`Files`].
#[derive(Clone)]
#[must_use]
pub struct FileReader(Extractor);

impl fmt::Debug for FileReader {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("FileReader")
            .field("encoding", &self.0.encoding)
            .field("worker", &self.0.worker)
            .finish()
    }
}

impl FileReader {
    /// The encoding of text that is not Unicode, by its label in the WHATWG Encoding Standard, such as `windows-1252`.
    pub fn encoding(mut self, label: &str) -> Result<Self> {
        let unknown = || Error::invalid(format!("{label:?} is no label of the WHATWG Encoding Standard"));
        self.0.encoding = Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(unknown)?;
        Ok(self)
    }

    /// Converts each file in a child process of this `rekindle` command, under limits of time and memory. Use it for
    /// files that strangers wrote. By default they are converted in the caller's process.
    pub fn worker(mut self, program: impl Into<PathBuf>) -> Self {
        self.0.worker = Some(program.into());
        self
    }

    /// A file that is named itself must be readable, and at least one file must have text.
    pub fn read(&self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Files> {
        let paths = Vec::from_iter(paths.into_iter().map(|path| path.as_ref().to_owned()));
        let contents = read_paths(&paths, &self.0, &|_, _| ()).map_err(|error| match error {
            ReadError::Unreadable(Skipped { cause: Unreadable::Io(_), .. }) => Error::new(ErrorKind::Io, error),
            _ => Error::invalid(error),
        })?;
        if contents.files.is_empty() {
            let cause = contents.skipped.first().map(|first| format!(": {first}")).unwrap_or_default();
            return Err(Error::invalid(format!("there is no file with text{cause}")));
        }
        Ok(Files::of(contents))
    }
}
