//! Checks a file against its ETag, which on the Hub is a hash of the content.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

/// A file in Git has the SHA-1 of its Git blob as its ETag, and a file in LFS or Xet has its SHA-256. A mirror may
/// use ETags of another form, which any content matches.
pub fn matches(path: &Path, etag: &str) -> io::Result<bool> {
    let file = File::open(path)?;
    let is_hex = etag.bytes().all(|byte| byte.is_ascii_hexdigit());
    let found = match etag.len() {
        40 if is_hex => hex_digest(Sha1::new_with_prefix(format!("blob {}\0", file.metadata()?.len())), file)?,
        64 if is_hex => hex_digest(Sha256::new(), file)?,
        _ => return Ok(true),
    };
    Ok(found.eq_ignore_ascii_case(etag))
}

fn hex_digest(mut hasher: impl Digest, file: File) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(256 << 10, file);
    while !reader.fill_buf()?.is_empty() {
        hasher.update(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
