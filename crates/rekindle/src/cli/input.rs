//! Reads what users save or type.

use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use encoding_rs::UTF_8;
use rekindle_handoff::ContextFile as RawContextFile;

use super::encoding::EncodingArgs;
use super::stdio;
use crate::ContextFile;

/// Over ten million tokens, which no model's context holds.
const MAX_TEXT: ByteSize = ByteSize::mib(64);

/// Whether a path stands for standard input or output.
pub fn is_dash(path: &Path) -> bool {
    path == Path::new("-")
}

/// What messages call an input.
pub fn name(source: &Path) -> String {
    if is_dash(source) { "standard input".to_owned() } else { source.display().to_string() }
}

pub enum Input {
    Text(String),
    Context(Box<ContextFile>),
}

/// A document or a context file, from standard input for `-`.
pub fn read(source: &Path, encoding: EncodingArgs) -> Result<Input> {
    let (name, mut reader) = open(source)?;
    let mut start = Vec::new();
    let signature = reader.by_ref().take(RawContextFile::SIGNATURE_BYTES as u64).read_to_end(&mut start);
    signature.with_context(|| format!("cannot read {name}"))?;
    let whole = start.as_slice().chain(reader);
    // The name counts too, so that a file whose start is damaged is not called a binary document.
    if RawContextFile::starts_like_one(&start) || source.extension() == Some("ctx".as_ref()) {
        return Ok(Input::Context(ContextFile::read(whole).context(name)?.into()));
    }
    read_text(&name, whole, Some(encoding)).map(Input::Text)
}

/// The text of a file, or of standard input for `-`.
pub fn read_document(source: &Path, encoding: EncodingArgs) -> Result<String> {
    match read(source, encoding)? {
        Input::Text(text) => Ok(text),
        Input::Context(_) => bail!("{} is a context file; give the document itself", name(source)),
    }
}

/// A file of settings, such as questions. It is Unicode whatever `--encoding` says of the data beside it.
pub fn read_settings(source: &Path) -> Result<String> {
    let (name, reader) = open(source)?;
    read_text(&name, reader, None)
}

pub fn read_context(source: &Path) -> Result<ContextFile> {
    let (name, reader) = open(source)?;
    ContextFile::read(reader).context(name)
}

/// The name and the bytes of a file, or of standard input for `-`.
pub fn open(source: &Path) -> Result<(String, Box<dyn Read + Send>)> {
    let name = name(source);
    if is_dash(source) {
        return Ok((name, Box::new(io::stdin())));
    }
    let file = File::open(source).with_context(|| format!("cannot read {name}"))?;
    Ok((name, Box::new(file)))
}

fn read_text(name: &str, reader: impl Read, encoding: Option<EncodingArgs>) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(MAX_TEXT.as_u64() + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
    let text = decode(name, &bytes, encoding)?;
    if text.trim().is_empty() {
        bail!("{name} is empty; give a file with some text in it");
    }
    Ok(text)
}

/// `encoding` is `None` for an input that `--encoding` does not apply to.
fn decode(name: &str, bytes: &[u8], encoding: Option<EncodingArgs>) -> Result<String> {
    if bytes.len() as u64 > MAX_TEXT.as_u64() {
        bail!("{name} is larger than {MAX_TEXT}, far beyond any model's context; split it");
    }
    let (text, used, malformed) = encoding.map_or(UTF_8, EncodingArgs::get).decode(bytes);
    if text.contains('\0') {
        bail!("{name} is binary, not text; export it as plain text or Markdown in UTF-8");
    }
    if malformed {
        let line = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)).unwrap_or_default() + 1;
        let way_out = encoding.map_or("save it in UTF-8", EncodingArgs::way_out);
        bail!("{name} is not {} text (line {line}); {way_out}", used.name());
    }
    Ok(text.into_owned())
}

/// Calls `respond` with each line of standard input that is not blank. At a terminal it prompts, and goes on after a
/// line that was refused.
pub fn for_each_line(encoding: Option<EncodingArgs>, mut respond: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let interactive = io::stdin().is_terminal();
    if interactive {
        stdio::message("Ctrl-D ends the conversation.");
    }
    loop {
        if interactive {
            stdio::prompt("> ");
        }
        let mut bytes = Vec::new();
        if io::stdin().lock().take(MAX_TEXT.as_u64() + 1).read_until(b'\n', &mut bytes)? == 0 {
            return Ok(());
        }
        let line = decode("standard input", &bytes, encoding)?;
        if line.trim().is_empty() {
            continue;
        }
        match respond(line.trim()) {
            Err(error) if interactive && error.is::<crate::Error>() => stdio::message(format_args!("error: {error}")),
            outcome => outcome?,
        }
    }
}
