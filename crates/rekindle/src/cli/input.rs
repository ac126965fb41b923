//! Reads what users save or type.

use std::fs::{self, File};
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use rekindle_handoff::ContextFile as RawContextFile;

use super::WrongCall;
use crate::ContextFile;

/// Over ten million tokens, which no model's context holds.
const MAX_TEXT: ByteSize = ByteSize::mib(64);

/// Whether a path stands for standard input or output.
pub fn is_dash(path: &Path) -> bool {
    path == Path::new("-")
}

/// Comes before any work, so that a wrong `output` costs none of the `inputs`.
pub fn refuse_to_overwrite(output: &Path, inputs: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
    let Ok(target) = fs::canonicalize(output) else { return Ok(()) };
    if inputs.into_iter().any(|input| fs::canonicalize(input).is_ok_and(|input| input == target)) {
        bail!(WrongCall(format!("{} is an input, and would be lost; choose another --output", output.display())));
    }
    Ok(())
}

pub enum Input {
    Text(String),
    Context(Box<ContextFile>),
}

/// A document or a context file, from standard input for `-`.
pub fn read(source: &Path) -> Result<Input> {
    let (name, mut reader) = open(source)?;
    let mut start = Vec::new();
    let signature = reader.by_ref().take(RawContextFile::SIGNATURE_BYTES as u64).read_to_end(&mut start);
    signature.with_context(|| format!("cannot read {name}"))?;
    let whole = start.as_slice().chain(reader);
    // The name counts too, so that a file whose start is damaged is not called a binary document.
    if RawContextFile::starts_like_one(&start) || source.extension() == Some("ctx".as_ref()) {
        return Ok(Input::Context(ContextFile::read(whole).context(name)?.into()));
    }
    read_text(&name, whole).map(Input::Text)
}

/// The text of a file, or of standard input for `-`.
pub fn read_document(source: &Path) -> Result<String> {
    match read(source)? {
        Input::Text(text) => Ok(text),
        Input::Context(_) => bail!("{} is a context file; give the document itself", source.display()),
    }
}

pub fn read_context(source: &Path) -> Result<ContextFile> {
    let (name, reader) = open(source)?;
    ContextFile::read(reader).context(name)
}

fn open(source: &Path) -> Result<(String, Box<dyn Read>)> {
    if is_dash(source) {
        return Ok(("standard input".to_owned(), Box::new(io::stdin())));
    }
    let name = source.display().to_string();
    let file = File::open(source).with_context(|| format!("cannot read {name}"))?;
    Ok((name, Box::new(file)))
}

fn read_text(name: &str, reader: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(MAX_TEXT.as_u64() + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
    let text = decode(name, &bytes)?;
    if text.trim().is_empty() {
        bail!("{name} is empty; give a file with some text in it");
    }
    Ok(text)
}

fn decode(name: &str, bytes: &[u8]) -> Result<String> {
    if bytes.len() as u64 > MAX_TEXT.as_u64() {
        bail!("{name} is larger than {MAX_TEXT}, far beyond any model's context; split it");
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        bail!("{name} is binary, not text; export it as plain text or Markdown in UTF-8");
    }
    if malformed {
        let line = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)).unwrap_or_default() + 1;
        bail!("{name} is not UTF-8 text (line {line}); save it as plain text in UTF-8");
    }
    Ok(text.into_owned())
}

/// Calls `respond` with each line of standard input that is not blank. At a terminal it prompts, and goes on after a
/// line that was refused.
pub fn for_each_line(mut respond: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let interactive = io::stdin().is_terminal();
    if interactive {
        eprintln!("Ctrl-D ends the conversation.");
    }
    loop {
        if interactive {
            eprint!("> ");
        }
        let mut bytes = Vec::new();
        if io::stdin().lock().take(MAX_TEXT.as_u64() + 1).read_until(b'\n', &mut bytes)? == 0 {
            return Ok(());
        }
        let line = decode("standard input", &bytes)?;
        if line.trim().is_empty() {
            continue;
        }
        match respond(line.trim()) {
            Err(error) if interactive && error.is::<crate::Error>() => eprintln!("error: {error}"),
            outcome => outcome?,
        }
    }
}
