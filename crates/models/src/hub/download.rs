//! Brings one file into the cache, where it appears only once its size and its hash are right.

use std::fs;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use super::cache::{Cache, open_for_writing};
use super::client::{Client, RemoteFile};
use super::retry::{Failure, Patience};
use super::{DownloadProgress, etag};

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

impl Download<'_> {
    pub fn run(&self, commit: &str) -> Result<(), Failure> {
        let (etag, blob) = (&self.remote.etag, self.cache.blob(&self.remote.etag));
        let on_wait = || tracing::info!("waiting for another download of {}", self.name);
        let _lock = self.cache.lock(etag, on_wait).map_err(unwritable(&blob))?;
        // The download that held the lock may have brought the blob, and another commit may share it.
        if !self.is_right(&blob).unwrap_or(false) {
            self.replace(&blob)?;
        }
        self.cache.link(commit, self.name, etag).map_err(unwritable(&self.cache.path(commit, self.name)))
    }

    fn replace(&self, blob: &Path) -> Result<(), Failure> {
        let partial = self.cache.partial_blob(&self.remote.etag);
        for _ in 0..ATTEMPTS {
            if let Err(failure) = self.complete(&partial) {
                if fs::metadata(&partial).is_ok_and(|metadata| metadata.len() == 0) {
                    fs::remove_file(&partial).ok();
                }
                return Err(failure);
            }
            if self.is_right(&partial).map_err(unwritable(&partial))? {
                return fs::rename(&partial, blob).map_err(unwritable(blob));
            }
            fs::remove_file(&partial).map_err(unwritable(&partial))?;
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

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| Failure::Permanent(format!("could not write {}: {error}", path.display()))
}
