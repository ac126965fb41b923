//! The text in a context file, which can be read without the KV beside it.

use std::fs::File;
use std::io::{Cursor, Read};
use std::sync::Arc;

use bytes::Bytes;
use rekindle_documents::{Collection, TextFile};

use super::container::{CHECKSUM, Index, Part};
use super::header::{Header, MAX_TEXT_BYTES, SourceKind};
use super::kv::{TOKENS, decode_tokens};
use crate::{Error, Result, Source};

/// The names of a tensor of text: as it is, and compressed.
pub(super) const TEXT: [&str; 2] = ["text", "text.zst"];
pub(super) const PASSAGES: [&str; 2] = ["passages", "passages.zst"];
pub(super) const FILES: [&str; 2] = ["files", "files.zst"];
/// Each page is a section, which takes memory however short it is.
const MAX_PAGES: usize = 1_000_000;
const ZSTD_LEVEL: i32 = 12;

/// A file's source, unchecked against its checksum, which would take reading all of the file.
pub struct FileText {
    pub(crate) source: Option<Source>,
    /// The files that it was made from, whose sections prompts may have read.
    pub(crate) files: Option<Arc<Collection>>,
    pub(crate) checksum: [u8; 32],
}

impl FileText {
    /// `None` for a file without a checksum.
    pub(crate) fn read(mut file: File) -> Result<Option<Self>> {
        let index = Index::read(&mut file, &mut Vec::new())?;
        let checksum = index.read_blob(&file, CHECKSUM, MAX_TEXT_BYTES)?.and_then(|bytes| bytes[..].try_into().ok());
        let [plain, compressed] = FILES.map(|name| index.read_blob(&file, name, MAX_TEXT_BYTES));
        let (source, files) = (read_source(&index, &file)?, decode_files([plain?, compressed?])?.map(Arc::new));
        Ok(checksum.map(|checksum| Self { source, files, checksum }))
    }
}

/// `None` for a file that lacks either.
pub(crate) fn read_source_and_tokens(mut file: File) -> Result<Option<(Source, Vec<u32>)>> {
    let index = Index::read(&mut file, &mut Vec::new())?;
    let tokens = index.read_blob(&file, TOKENS, MAX_TEXT_BYTES)?.map(|bytes| decode_tokens(&bytes));
    Ok(read_source(&index, &file)?.zip(tokens))
}

fn read_source(index: &Index, file: &File) -> Result<Option<Source>> {
    let [plain, compressed] = TEXT.map(|name| index.read_blob(file, name, MAX_TEXT_BYTES));
    decode_source(Header::parse(index.metadata()?)?.source, [plain?, compressed?])
}

pub(super) fn decode_source(kind: SourceKind, blobs: [Option<Bytes>; 2]) -> Result<Option<Source>> {
    let parse = |text: String| match kind {
        SourceKind::Document => Source::document(&text).map_err(Error::damaged),
        SourceKind::Conversation | SourceKind::Sections => Source::conversation_from_text(&text),
    };
    decode(TEXT[0], blobs)?.map(parse).transpose()
}

pub(super) fn decode_files(blobs: [Option<Bytes>; 2]) -> Result<Option<Collection>> {
    let Some(json) = decode(FILES[0], blobs)? else { return Ok(None) };
    match serde_json::from_str::<Vec<TextFile>>(&json).map_err(Error::damaged)? {
        files if files.is_empty() => Err(Error::damaged("its list of files is empty")),
        files if has_too_many_pages(&files) => Err(Error::damaged(format!("its files have over {MAX_PAGES} pages"))),
        files => Ok(Some(Collection::new(files))),
    }
}

pub(crate) fn files_part(files: &Collection) -> Result<Part> {
    encode(FILES, files_as_json(files)?, true)
}

/// Refuses more than a context file holds.
pub(super) fn files_as_json(files: &Collection) -> Result<String> {
    let json = serde_json::to_string(files.files()).expect("a file has only string keys");
    if json.len() > MAX_TEXT_BYTES || has_too_many_pages(files.files()) {
        let limits = format!("{} MiB of text or {MAX_PAGES} pages", MAX_TEXT_BYTES >> 20);
        return Err(Error::invalid("files", format!("have over {limits}, which no context file holds; name fewer")));
    }
    Ok(json)
}

fn has_too_many_pages(files: &[TextFile]) -> bool {
    files.iter().map(TextFile::page_count).sum::<usize>() > MAX_PAGES
}

/// The text of the tensor `name`, from whichever of its two forms the file has.
pub(super) fn decode(name: &str, blobs: [Option<Bytes>; 2]) -> Result<Option<String>> {
    let reader: Box<dyn Read> = match blobs {
        [Some(plain), _] => Box::new(Cursor::new(plain)),
        [None, Some(compressed)] => Box::new(zstd::Decoder::new(Cursor::new(compressed))?),
        [None, None] => return Ok(None),
    };
    let mut text = String::new();
    let read = reader.take(MAX_TEXT_BYTES as u64 + 1).read_to_string(&mut text);
    match read.map_err(|cause| Error::damaged(format!("its {name} cannot be read ({cause})")))? {
        ..=MAX_TEXT_BYTES => Ok(Some(text)),
        _ => Err(Error::damaged(format!("its {name} has over {MAX_TEXT_BYTES} bytes"))),
    }
}

pub(super) fn encode([plain, compressed]: [&'static str; 2], text: String, compress: bool) -> Result<Part> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(Error::invalid("text", format!("has over {MAX_TEXT_BYTES} bytes; split it")));
    }
    Ok(if compress {
        Part::bytes(compressed, zstd::bulk::compress(text.as_bytes(), ZSTD_LEVEL)?)
    } else {
        Part::bytes(plain, text.into_bytes())
    })
}
