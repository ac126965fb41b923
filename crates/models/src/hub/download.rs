//! Brings one file into the cache, where it appears only once its size and its hash are right.

use std::fs;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use super::cache::{Cache, open_for_writing};
use super::client::{Client, RemoteFile};
use super::progress::DownloadProgress;
use super::retry::{Failure, Patience};
use super::{etag, format};

/// The second attempt starts from nothing, in case the bytes of an earlier download were the wrong ones.
const ATTEMPTS: usize = 2;

pub struct Download<'a> {
    pub client: &'a Client,
    pub cache: &'a Cache,
    pub name: &'a str,
    pub remote: &'a RemoteFile,
    pub patience: Patience,
    pub progress: Option<&'a dyn DownloadProgress>,
}

/// What a download brought.
#[derive(PartialEq)]
enum Arrival {
    /// The partial file is complete, and matches the ETag.
    Checked,
    /// The bytes that are cached already, so the ETag is of an unknown kind.
    SameAsCached,
}

impl Download<'_> {
    pub fn run(&self, commit: &str) -> Result<(), Failure> {
        let (etag, blob) = (&self.remote.etag, self.cache.blob(&self.remote.etag));
        let on_wait = || tracing::info!("waiting for another download of {}", self.name);
        let _lock = self.cache.lock(etag, on_wait).map_err(unwritable(&blob))?;
        let (cached, partial) = (self.cache.path(commit, self.name), self.cache.partial_blob(etag));
        // The download that held the lock may have brought the blob, and another commit may share it.
        if !self.is_right(&blob).unwrap_or(false) {
            if self.bring(&partial, &cached)? == Arrival::SameAsCached {
                return self.cache.record_served(&cached).map_err(unwritable(&cached));
            }
            if blob.is_file() {
                warn_of_replacement(&cached, &self.cache.set_aside(&blob, self.name).map_err(unwritable(&blob))?);
            }
            fs::rename(&partial, &blob).map_err(unwritable(&blob))?;
        }
        // A server that has changed its ETags leaves the earlier blob where it is.
        if let Some(earlier) = fs::canonicalize(&cached).ok().filter(|earlier| !earlier.ends_with(etag)) {
            warn_of_replacement(&cached, &earlier);
        }
        self.cache.link(commit, self.name, etag).map_err(unwritable(&cached))
    }

    fn bring(&self, partial: &Path, cached: &Path) -> Result<Arrival, Failure> {
        for _ in 0..ATTEMPTS {
            if let Err(failure) = self.complete(partial) {
                if fs::metadata(partial).is_ok_and(|metadata| metadata.len() == 0) {
                    fs::remove_file(partial).ok();
                }
                return Err(failure);
            }
            if self.is_right(partial).map_err(unwritable(partial))? {
                return Ok(Arrival::Checked);
            }
            // A proxy may well send the same error page again, with status 200.
            let is_same = format::is_as_named(cached) && has_same_content(cached, partial).unwrap_or(false);
            fs::remove_file(partial).map_err(unwritable(partial))?;
            if is_same {
                return Ok(Arrival::SameAsCached);
            }
        }
        Err(Failure::Permanent(format!("what the server sent does not have the hash {}", self.remote.etag)))
    }

    /// Adds the bytes that the partial file lacks.
    fn complete(&self, partial: &Path) -> Result<(), Failure> {
        let mut file = open_for_writing(partial).map_err(unwritable(partial))?;
        if self.remote.size.is_none() {
            // Nothing says whether the file is complete already, and a range past its end would be refused.
            file.set_len(0).map_err(unwritable(partial))?;
        }
        let mut done = file.seek(SeekFrom::End(0)).map_err(unwritable(partial))?;
        self.report(done);
        self.client.download(self.remote, done..u64::MAX, self.patience, &mut |bytes| {
            file.write_all(bytes).map_err(unwritable(partial))?;
            done += bytes.len() as u64;
            self.report(done);
            Ok(())
        })?;
        // Large files are not hashed again, so a crash must not leave a blob whose bytes never reached the disk.
        file.sync_data().map_err(unwritable(partial))
    }

    fn is_right(&self, path: &Path) -> io::Result<bool> {
        let length = fs::metadata(path)?.len();
        Ok(self.remote.size.is_none_or(|size| size == length) && etag::matches(path, &self.remote.etag)?)
    }

    fn report(&self, done: u64) {
        if let Some(progress) = self.progress {
            progress.update(self.name, done, self.remote.size.unwrap_or(done));
        }
    }
}

fn has_same_content(one: &Path, other: &Path) -> io::Result<bool> {
    Ok(etag::sha256(one)? == etag::sha256(other)?)
}

fn warn_of_replacement(cached: &Path, kept: &Path) {
    let (cached, kept) = (cached.display(), kept.display());
    tracing::warn!(
        "{cached} did not match its hash and was downloaded again. Its earlier content is in {kept}; to use that, put \
         a copy in the link's place"
    );
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::Permanent(format!("could not write {}: {error}", path.display()))
}
