//! A file's lines, whatever editor saved it.

use std::fs::File;
use std::io::{self, BufReader, Bytes, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::Value;

use super::{Place, Record};
use crate::cli::input;

/// Millions of tokens, which no model's context holds.
pub const MAX_ROW: ByteSize = ByteSize::mib(16);
pub const NOT_UTF8: &str = "it is not UTF-8 text; save the file in UTF-8";

pub struct Lines {
    bytes: Bytes<BufReader<Box<dyn Read + Send>>>,
    after_return: bool,
    /// Of the line that was last read.
    pub number: u64,
    pub bytes_read: u64,
}

impl Lines {
    pub fn open(path: &Path) -> io::Result<Self> {
        let source: Box<dyn Read + Send> =
            if input::is_dash(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let decoded: Box<dyn Read + Send> =
            Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source));
        Ok(Self { bytes: BufReader::new(decoded).bytes(), after_return: false, number: 0, bytes_read: 0 })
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
    pub fn records(mut self, parse: fn(&str) -> Result<Value, String>) -> impl Iterator<Item = Result<Record>> {
        std::iter::from_fn(move || {
            loop {
                let value = match self.read().transpose()?.map(String::from_utf8) {
                    Err(error) => return Some(Err(error)),
                    Ok(Ok(line)) if line.trim().is_empty() => continue,
                    Ok(Ok(line)) => parse(line.trim_end()),
                    Ok(Err(_)) => Err(NOT_UTF8.to_owned()),
                };
                return Some(Ok((Place::Line(self.number), value, self.bytes_read)));
            }
        })
    }
}
