//! The hash of a weight file's content, remembered until the file changes.

use std::fs::{self, DirBuilder, Metadata};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{panic, thread};

use blake3::{Hash, Hasher};
use tempfile::NamedTempFile;

use super::fields::Fields;
use crate::weights::Shard;
use crate::{Error, Result};

/// The share of a file that one thread hashes at a time. It is part of every fingerprint's definition.
const CHUNK_BYTES: u64 = 16 << 20;
/// Small enough to stay in the processor's cache between the read and the hash.
const READ_BYTES: u64 = 256 << 10;
const MAX_THREADS: usize = 16;

pub(super) fn file_hash(shard: &Shard, memo_dir: Option<&Path>) -> Result<Hash> {
    let metadata = shard.unchanged()?;
    let memo = memo_dir.filter(|_| is_settled(&metadata)).and_then(|dir| Memo::new(dir, &shard.path, &metadata));
    if let Some(hash) = memo.as_ref().and_then(Memo::recall) {
        return Ok(hash);
    }
    let hash = content_hash(&shard.file, metadata.len());
    shard.unchanged()?;
    let hash = hash.map_err(|cause| Error::read(&shard.path, cause))?;
    if let Some(Err(error)) = memo.map(|memo| memo.remember(hash)) {
        tracing::debug!("could not remember the hash of {}: {error}", shard.path.display());
    }
    Ok(hash)
}

/// Whether another write would change the file's times. They advance in ticks, of up to 2 s where they are whole.
fn is_settled(metadata: &Metadata) -> bool {
    let tick = Duration::from_millis(if metadata.ctime_nsec() == 0 { 2000 } else { 20 });
    let changed = Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32);
    SystemTime::now().duration_since(UNIX_EPOCH).is_ok_and(|now| now.abs_diff(changed) > tick)
}

/// The hash of the file's length and of its chunks' hashes, whatever the number of threads.
fn content_hash(file: &fs::File, length: u64) -> io::Result<Hash> {
    let hash_run = |first_chunk: usize, hashes: &mut [[u8; 32]]| -> io::Result<()> {
        let mut buffer = vec![0; READ_BYTES as usize];
        for (chunk, hash) in (first_chunk as u64..).zip(hashes) {
            let (mut hasher, end) = (Hasher::new(), length.min((chunk + 1) * CHUNK_BYTES));
            for offset in (chunk * CHUNK_BYTES..end).step_by(READ_BYTES as usize) {
                let bytes = &mut buffer[..READ_BYTES.min(end - offset) as usize];
                file.read_exact_at(bytes, offset)?;
                hasher.update(bytes);
            }
            *hash = hasher.finalize().into();
        }
        Ok(())
    };
    let mut hashes = vec![[0; 32]; length.div_ceil(CHUNK_BYTES) as usize];
    let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_THREADS);
    let run_length = hashes.len().div_ceil(threads).max(1);
    thread::scope(|scope| {
        let runs = hashes.chunks_mut(run_length).enumerate();
        let workers: Vec<_> = runs.map(|(run, out)| scope.spawn(move || hash_run(run * run_length, out))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })?;
    Ok(Fields::new("rekindle file 1").add("length", length.to_le_bytes()).add_all("chunks", &hashes).hash())
}

/// A file that holds a weight file's hash, and a check that binds that hash to the weight file's path and state.
/// It is named after the path alone, so a new state replaces the old one.
struct Memo<'a> {
    dir: &'a Path,
    path: PathBuf,
    state: [u8; 32],
}

impl<'a> Memo<'a> {
    fn new(dir: &'a Path, weights: &Path, metadata: &Metadata) -> Option<Self> {
        let mut fields = Fields::new("rekindle file memo 1");
        let name = fields.add("path", weights.canonicalize().ok()?.as_os_str().as_encoded_bytes()).hash();
        fields
            .add("size", metadata.len().to_le_bytes())
            .add("inode", metadata.ino().to_le_bytes())
            .add_all("modified", &[metadata.mtime(), metadata.mtime_nsec()].map(i64::to_le_bytes))
            .add_all("changed", &[metadata.ctime(), metadata.ctime_nsec()].map(i64::to_le_bytes));
        Some(Self { dir, path: dir.join(format!("{name}.hash")), state: fields.hash().into() })
    }

    fn recall(&self) -> Option<Hash> {
        let record = fs::read(&self.path).ok()?;
        Some(Hash::from_bytes(*record.first_chunk()?)).filter(|&hash| self.record(hash) == record)
    }

    fn remember(&self, hash: Hash) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.dir)?;
        let mut file = NamedTempFile::new_in(self.dir)?;
        file.write_all(&self.record(hash))?;
        file.persist(&self.path)?;
        Ok(())
    }

    fn record(&self, hash: Hash) -> Vec<u8> {
        [*hash.as_bytes(), blake3::keyed_hash(&self.state, hash.as_bytes()).into()].concat()
    }
}
