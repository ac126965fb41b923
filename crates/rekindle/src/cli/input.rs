//! Reads what users save or type.

use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;

/// Over ten million tokens, which no model's context holds.
const MAX_TEXT: ByteSize = ByteSize::mib(64);

pub fn is_stdin(source: &Path) -> bool {
    source == Path::new("-")
}

/// The text of a file, or of standard input for `-`.
pub fn read_document(source: &Path) -> Result<String> {
    let name = if is_stdin(source) { "standard input".to_owned() } else { source.display().to_string() };
    let mut bytes = Vec::new();
    let mut read = |reader: &mut dyn Read| reader.take(MAX_TEXT.as_u64() + 1).read_to_end(&mut bytes);
    let outcome =
        if is_stdin(source) { read(&mut io::stdin()) } else { File::open(source).and_then(|mut file| read(&mut file)) };
    outcome.with_context(|| format!("cannot read {name}"))?;
    let text = decode(&name, &bytes)?;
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
