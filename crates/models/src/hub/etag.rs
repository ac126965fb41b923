//! Checks a file against its ETag, which on the Hub is a hash of the content.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

/// A file in Git has the SHA-1 of its Git blob as its ETag, and a file in LFS or Xet has its SHA-256. A mirror may
/// use the plain SHA-1, or ETags of another form, which any content matches.
pub fn matches(path: &Path, etag: &str) -> io::Result<bool> {
    let is_hex = etag.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_etag = |digest: String| digest.eq_ignore_ascii_case(etag);
    Ok(match etag.len() {
        40 if is_hex => {
            let git_blob = Sha1::new_with_prefix(format!("blob {}\0", path.metadata()?.len()));
            is_etag(hex_digest(git_blob, path)?) || is_etag(hex_digest(Sha1::new(), path)?)
        }
        64 if is_hex => is_etag(sha256(path)?),
        _ => true,
    })
}

pub fn sha256(path: &Path) -> io::Result<String> {
    hex_digest(Sha256::new(), path)
}

fn hex_digest(mut hasher: impl Digest, path: &Path) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(256 << 10, File::open(path)?);
    while !reader.fill_buf()?.is_empty() {
        hasher.update(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
