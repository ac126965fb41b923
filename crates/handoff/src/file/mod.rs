//! The context file: a `container` whose `header` says how to read its tensors.

mod container;
mod header;
pub(crate) mod kv;
mod text;

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use container::Container;
use container::Index;
pub(crate) use container::Part;
pub(crate) use header::{Header, dtype};
pub use header::{KvHeader, SourceKind, StateHeader, WindowHeader};
use rekindle_documents::Collection;
use rekindle_kernels::KvFormat;
use serde::Serialize;
pub use text::FileText;
use text::{FILES, PASSAGES, TEXT};
pub(crate) use text::{files_part, read_source_and_tokens};

use crate::{Codec, Error, Method, Recipe, Result, Source};

/// A whole context file in memory, checked as far as that is possible without a model. Clones share it.
#[derive(Clone)]
pub struct ContextFile {
    header: Header,
    pub(crate) container: Container,
}

/// What a file holds, as far as its start tells.
#[derive(Debug, Clone, Serialize)]
pub struct Description {
    pub version: u64,
    pub bytes: usize,
    #[serde(flatten)]
    pub recipe: Recipe,
    /// Neither its recipe nor its sender's cache has lost anything.
    pub lossless: bool,
    pub source: SourceKind,
    pub has_text: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv: Option<KvHeader>,
    /// The part of `bytes` that is keys, values and recurrent state.
    pub kv_bytes: usize,
    /// The part of `bytes` that is a digest's passages.
    pub passage_bytes: usize,
}

impl Description {
    /// Reads no more than the file's header, and so cannot tell whether the rest is whole.
    pub fn read(mut reader: impl Read) -> Result<Self> {
        let index = Index::read(&mut reader, &mut Vec::new())?;
        Ok(Self::new(Header::parse(index.metadata()?)?, &index))
    }

    /// About the memory that its KV takes once it is decoded.
    pub fn decoded_bytes(&self) -> usize {
        self.kv.as_ref().map_or(0, |kv| kv.decoded_bytes(kv.entries))
    }

    fn new(Header { version, recipe, source, kv }: Header, index: &Index) -> Self {
        let bytes = |names: &[&str]| names.iter().filter_map(|name| index.tensor_bytes(name)).sum();
        Self {
            bytes: index.file_bytes(),
            lossless: recipe.is_lossless() && kv.as_ref().is_none_or(|kv| kv.cache_format == KvFormat::Full),
            has_text: bytes(&TEXT) + bytes(&FILES) > 0,
            kv_bytes: kv.iter().flat_map(kv::tensors).filter_map(|name| index.tensor_bytes(&name)).sum(),
            passage_bytes: bytes(&PASSAGES),
            version,
            recipe,
            source,
            kv,
        }
    }
}

impl FileText {
    /// For a `file` that was packed from `source`, the text of any `files`, however much of that it holds.
    pub fn new(source: Source, files: Option<Arc<Collection>>, file: &ContextFile) -> Self {
        Self { source: Some(source), files, checksum: file.container.checksum }
    }

    pub fn of(file: &ContextFile) -> Result<Self> {
        Ok(Self { source: file.source()?, files: file.files()?.map(Arc::new), checksum: file.container.checksum })
    }
}

impl ContextFile {
    /// The bytes that [`starts_like_one`](Self::starts_like_one) needs.
    pub const SIGNATURE_BYTES: usize = 9;

    /// Tells a context file from a text by its first bytes.
    pub fn starts_like_one(start: &[u8]) -> bool {
        container::header_bytes(start).is_some()
    }

    /// The file of the `text` method, which takes no model. `files` are those that `source` was made of.
    pub fn of_text(source: &Source, files: Option<&Collection>, recipe: &Recipe) -> Result<Self> {
        assert_eq!(recipe.method, Method::Text, "only this method takes no model");
        Self::new(recipe.resolved()?, source, None, Vec::from_iter(files.map(files_part).transpose()?))
    }

    /// Refuses `files` that are more than a file holds.
    pub fn check_holds(files: &Collection) -> Result<()> {
        text::files_as_json(files).map(drop)
    }

    /// A file whose receiver searches `files`, after the turns of a `conversation` about them. It takes no model.
    pub fn of_sections(files: &Collection, conversation: Option<&Source>) -> Result<Self> {
        let mut parts = vec![files_part(files)?];
        parts.extend(conversation.map(|source| text::encode(TEXT, source.to_text(), true)).transpose()?);
        let recipe = Recipe { method: Method::Text, codec: Some(Codec::Zstd), ..Recipe::default() };
        Self::with_header(Header::new(recipe, SourceKind::Sections, None), parts)
    }

    /// Adds the text of `source` to `parts`, unless the recipe leaves it out.
    pub(crate) fn new(recipe: Recipe, source: &Source, kv: Option<KvHeader>, mut parts: Vec<Part>) -> Result<Self> {
        if !recipe.no_text {
            parts.push(text::encode(TEXT, source.to_text(), kv.is_some() || recipe.codec == Some(Codec::Zstd))?);
        }
        let source =
            if matches!(source, Source::Document(_)) { SourceKind::Document } else { SourceKind::Conversation };
        Self::with_header(Header::new(recipe, source, kv), parts)
    }

    fn with_header(header: Header, parts: Vec<Part>) -> Result<Self> {
        let metadata = serde_json::to_string(&header).expect("a header has only string keys");
        Ok(Self { header, container: Container::new(metadata, parts)? })
    }

    pub(crate) fn passages_part(passages: &[&str]) -> Result<Part> {
        text::encode(PASSAGES, serde_json::Value::from(passages).to_string(), true)
    }

    /// Reads a file to its end, and checks it.
    pub fn read(mut reader: impl Read) -> Result<Self> {
        let mut start = Vec::new();
        let index = Index::read(&mut reader, &mut start)?;
        let header = Header::parse(index.metadata()?)?;
        let file = Self { header, container: Container::read(reader, index, start)? };
        let (has_source, has_files) = (file.source()?.is_some(), file.files()?.is_some());
        let has_text = if file.header.source == SourceKind::Sections { has_files } else { has_source };
        if has_text == file.header.recipe.no_text {
            return Err(Error::damaged("its recipe and its text disagree"));
        }
        if file.passages()?.is_some() != (file.header.recipe.method == Method::Digest) {
            return Err(Error::damaged("its method and its passages disagree"));
        }
        file.header.kv.iter().try_for_each(|header| kv::check(&file.container, header, &file.header.recipe))?;
        Ok(file)
    }

    /// Replaces `path` in one step, so that nobody finds half a file there, even after a power cut.
    pub fn save(&self, path: &Path) -> Result<()> {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let usual = Permissions::from_mode(0o666);
        let mut file = tempfile::Builder::new().prefix(".rekindle-").permissions(usual).tempfile_in(folder)?;
        file.write_all(self.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path).map_err(|failure| failure.error)?;
        Ok(File::open(folder)?.sync_all()?)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.container.bytes
    }

    pub fn describe(&self) -> Description {
        Description::new(self.header.clone(), &self.container.index)
    }

    pub(crate) fn header(&self) -> &Header {
        &self.header
    }

    /// What the receiver reads, or would read without the KV.
    pub fn source(&self) -> Result<Option<Source>> {
        text::decode_source(self.header.source, TEXT.map(|name| self.container.blob(name)))
    }

    /// The files that it was made from, if it records them.
    pub fn files(&self) -> Result<Option<Collection>> {
        text::decode_files(FILES.map(|name| self.container.blob(name)))
    }

    /// The tokens that its KV stands for and those after it, if it has them.
    pub(crate) fn tokens(&self) -> Result<Vec<u32>> {
        self.header.kv.as_ref().map_or(Ok(Vec::new()), |kv| kv::tokens(&self.container, kv, &self.header.recipe))
    }

    pub(crate) fn passages(&self) -> Result<Option<Vec<String>>> {
        let blobs = PASSAGES.map(|name| self.container.blob(name));
        let Some(json) = text::decode(PASSAGES[0], blobs)? else { return Ok(None) };
        match serde_json::from_str::<Vec<String>>(&json).map_err(Error::damaged)? {
            passages if passages.is_empty() => Err(Error::damaged("its list of passages is empty")),
            passages => Ok(Some(passages)),
        }
    }
}
