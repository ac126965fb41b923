//! A file's lines, whatever editor saved it.

use std::io::{BufReader, Bytes, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use bytesize::ByteSize;

use super::record::{Content, Place, Record};
use crate::cli::encoding::EncodingArgs;
use crate::cli::input;

/// Millions of tokens, which no model's context holds.
pub const MAX_ROW: ByteSize = ByteSize::mib(16);

pub struct Lines {
    bytes: Bytes<BufReader<Box<dyn Read + Send>>>,
    pub encoding: EncodingArgs,
    after_return: bool,
    /// Of the line that was last read.
    pub number: u64,
    pub bytes_read: u64,
}

impl Lines {
    pub fn open(path: &Path, encoding: EncodingArgs) -> Result<Self> {
        let transcoded: Box<dyn Read + Send> = Box::new(encoding.transcode(input::open(path)?.1));
        Ok(Self { bytes: BufReader::new(transcoded).bytes(), encoding, after_return: false, number: 0, bytes_read: 0 })
    }

    /// The next line, ending in `\n` whether the file has LF, CRLF, CR or nothing there.
    pub fn read(&mut self) -> Result<Option<Vec<u8>>> {
        let (mut line, mut ended) = (Vec::new(), false);
        self.number += 1;
        while !ended && let Some(byte) = self.bytes.next().transpose()? {
            ensure!(byte != 0, "it is binary, not text; export it as CSV or plain text in UTF-8");
            ensure!((line.len() as u64) < MAX_ROW.as_u64(), "line {} is longer than {MAX_ROW}", self.number);
            self.bytes_read += 1;
            match (std::mem::replace(&mut self.after_return, byte == b'\r'), byte) {
                (true, b'\n') => {}
                (_, b'\r' | b'\n') => ended = true,
                _ => line.push(byte),
            }
        }
        if !ended && line.is_empty() {
            return Ok(None);
        }
        line.push(b'\n');
        Ok(Some(line))
    }

    /// One record for each line that is not blank.
    pub fn records(mut self, parse: fn(&str) -> Result<Content, String>) -> impl Iterator<Item = Result<Record>> {
        std::iter::from_fn(move || {
            loop {
                let line = match self.read().transpose()? {
                    Ok(line) => line,
                    Err(error) => return Some(Err(error)),
                };
                let content = match self.encoding.checked(&line) {
                    Ok(line) if line.trim().is_empty() => continue,
                    checked => checked.and_then(|line| parse(line.trim_end())),
                };
                return Some(Ok((Place::Line(self.number), content, self.bytes_read)));
            }
        })
    }
}
