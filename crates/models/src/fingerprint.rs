//! A name for what a checkpoint computes: the same for every copy of it, and another after any change.

use std::fs::{self, DirBuilder, Metadata};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{panic, thread};

use blake3::{Hash, Hasher};
use rekindle_kernels::AttentionShape;
use tempfile::NamedTempFile;

use crate::weights::Shard;
use crate::{Checkpoint, DecoderConfig, DrafterCheckpoint, Error, Llama3Scaling, Result, Rope, RopeScaling, layout};

/// The share of a file that one thread hashes at a time. It is part of every fingerprint's definition.
const CHUNK_BYTES: u64 = 16 << 20;
/// Small enough to stay in the processor's cache between the read and the hash.
const READ_BYTES: u64 = 256 << 10;
const MAX_THREADS: usize = 16;
/// Rises whenever a conversion gives other weights than before.
const CONVERSION_VERSION: u32 = 1;

impl Checkpoint {
    /// A BLAKE3 hash of the resolved config, the content of the weight files and their conversion. Names and places
    /// play no part.
    ///
    /// Reading the weights takes seconds, so each file's hash is remembered in `memo_dir` until the file changes.
    /// A memo that cannot be read or written costs only that time.
    pub fn fingerprint(&self, memo_dir: Option<&Path>) -> Result<[u8; 32]> {
        let mut fields = config_fields(self.config());
        for shard in self.weights.shards() {
            fields.add("weights", file_hash(shard, memo_dir)?.as_bytes());
        }
        for (name, _) in layout::tensors(self.config()) {
            if let Some(conversion) = self.weights.conversion_of(&name)? {
                fields.add("conversion", format!("{name} {conversion} {CONVERSION_VERSION}"));
            }
        }
        Ok(fields.hash().into())
    }
}

impl DrafterCheckpoint {
    /// The same for what a drafter's keys and values depend on, besides the target.
    pub fn fingerprint(&self, memo_dir: Option<&Path>) -> Result<[u8; 32]> {
        let mut fields = config_fields(&self.config.backbone);
        fields.add_all("taps", &Vec::from_iter(self.config.taps.iter().map(|&tap| (tap as u64).to_le_bytes())));
        for shard in self.weights.shards() {
            fields.add("weights", file_hash(shard, memo_dir)?.as_bytes());
        }
        Ok(fields.hash().into())
    }
}

/// Each field goes in with its tag and its length, so no two lists of fields give the same bytes.
struct Fields(Hasher);

impl Fields {
    fn new(purpose: &str) -> Self {
        Self(Hasher::new_derive_key(purpose))
    }

    fn add(&mut self, tag: &str, value: impl AsRef<[u8]>) -> &mut Self {
        for bytes in [tag.as_bytes(), value.as_ref()] {
            self.0.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
        }
        self
    }

    fn add_all<const N: usize>(&mut self, tag: &str, values: &[[u8; N]]) -> &mut Self {
        self.add(tag, values.as_flattened())
    }

    fn hash(&self) -> Hash {
        self.0.finalize()
    }
}

fn config_fields(config: &DecoderConfig) -> Fields {
    // Without `..`, a new option does not compile until it is hashed.
    let &DecoderConfig {
        vocab_size,
        context_length,
        hidden_size,
        mlp_size,
        attention: AttentionShape { layers, query_heads, kv_heads, head_dim },
        rope: Rope { theta, ref scaling },
        norm_epsilon,
        qkv_bias,
        output_bias,
        head_norms,
        tied_head,
    } = config;
    let sizes = [vocab_size, context_length, hidden_size, mlp_size, layers, query_heads, kv_heads, head_dim];
    let mut fields = Fields::new("rekindle decoder checkpoint 1");
    fields
        .add_all("sizes", &sizes.map(|size| (size as u64).to_le_bytes()))
        .add("switches", [qkv_bias, output_bias, head_norms, tied_head].map(u8::from))
        .add("norm epsilon", norm_epsilon.to_le_bytes())
        .add("rope theta", theta.to_le_bytes());
    match *scaling {
        None => {}
        Some(RopeScaling::Llama3(Llama3Scaling { factor, low_turns, high_turns, original_context })) => {
            fields.add_all("llama3 scaling", &[factor, low_turns, high_turns, original_context].map(f32::to_le_bytes));
        }
        Some(RopeScaling::Divisors(ref divisors)) => {
            fields.add_all("rope divisors", &Vec::from_iter(divisors.iter().map(|divisor| divisor.to_le_bytes())));
        }
    }
    fields
}

fn file_hash(shard: &Shard, memo_dir: Option<&Path>) -> Result<Hash> {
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
