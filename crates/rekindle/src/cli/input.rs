//! Reads what users save or type.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use encoding_rs::UTF_8;
use rekindle_documents::{MAX_TEXT, Unreadable};

use super::encoding::EncodingArgs;
use super::overwrite::stream_metadata;
use super::stdio;
use crate::ContextFile;

/// Whether a path stands for standard input or output.
pub fn is_dash(path: &Path) -> bool {
    path == Path::new("-")
}

/// What messages call an input.
pub fn name(source: &Path) -> String {
    if is_dash(source) { "standard input".to_owned() } else { source.display().to_string() }
}

/// A file that is text as it is, or standard input for `-`.
pub fn read_plain_text(source: &Path, encoding: EncodingArgs) -> Result<String> {
    let (name, reader) = open(source)?;
    read_text(&name, reader, Some(encoding))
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
    let text = match bytes.len() as u64 > MAX_TEXT.as_u64() {
        true => Err(Unreadable::TooMuchText),
        false => rekindle_documents::decode(bytes, encoding.map_or(UTF_8, EncodingArgs::get)),
    };
    match text {
        Ok(text) => Ok(text.into_owned()),
        Err(Unreadable::Binary) => bail!("{name} is binary, not text; export it as plain text in UTF-8"),
        Err(cause @ Unreadable::Encoding { .. }) => {
            bail!("{name} {cause}; {}", encoding.map_or("save it in UTF-8", EncodingArgs::way_out))
        }
        Err(cause) => bail!("{name} {cause}"),
    }
}

/// Calls `respond` with each line of standard input that is not blank.
pub fn for_each_line(encoding: Option<EncodingArgs>, mut respond: impl FnMut(&str) -> Result<()>) -> Result<()> {
    loop {
        let mut bytes = Vec::new();
        if io::stdin().lock().take(MAX_TEXT.as_u64() + 1).read_until(b'\n', &mut bytes)? == 0 {
            return Ok(());
        }
        let line = decode("standard input", &bytes, encoding)?;
        if !line.trim().is_empty() {
            respond(line.trim())?;
        }
    }
}

/// Whether a text was piped or redirected to standard input. This waits for its first byte, or for its end.
pub fn stdin_has_text() -> bool {
    const PATIENCE: Duration = Duration::from_secs(3);
    let Some(kind) = stream_metadata(io::stdin()).map(|stream| stream.file_type()) else { return false };
    if !(kind.is_file() || kind.is_fifo() || kind.is_socket()) {
        return false;
    }
    // The rest of a file that a shell's `while read` loop is in the middle of is that loop's.
    if kind.is_file() && stdio::as_file(io::stdin()).and_then(|mut file| file.stream_position()).is_ok_and(|at| at > 0)
    {
        return false;
    }
    let (sender, has_text) = mpsc::channel();
    thread::spawn(move || sender.send(has_more_than_blanks(io::stdin().lock()).unwrap_or_default()));
    has_text.recv_timeout(PATIENCE).unwrap_or_else(|_| {
        // A shell's pipe may come from a slow program. A socket is what Node.js gives a child and never writes to.
        if kind.is_socket() {
            stdio::message("Nothing came on standard input, so it is not read. To wait for it, give --document -.");
            return false;
        }
        stdio::message("Waiting for a text on standard input. If there is none, close it, or give < /dev/null.");
        has_text.recv().unwrap_or_default()
    })
}

/// Takes nothing from `reader` but buffers that are all blank.
fn has_more_than_blanks(mut reader: impl BufRead) -> io::Result<bool> {
    loop {
        let buffer = reader.fill_buf()?;
        let (length, is_blank) = (buffer.len(), buffer.trim_ascii().is_empty());
        if length == 0 || !is_blank {
            return Ok(!is_blank);
        }
        reader.consume(length);
    }
}
