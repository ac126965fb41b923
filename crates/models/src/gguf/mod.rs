//! llama.cpp's GGUF files, which hold a model's settings, tokenizer, chat template and weights together.

mod config;
mod find;
mod header;
mod locate;
mod metadata;
mod names;
mod pre_tokenizer;
mod vocabulary;

use std::fs::File;
use std::io::Read;
use std::mem;
use std::path::Path;

pub(crate) use find::find;
pub use find::local_path;
use header::{Header, TensorInfo};
use locate::parts;
pub(crate) use vocabulary::Vocabulary;

use crate::weights::{Entry, Shard, Weights};
use crate::{DecoderConfig, Error, Result, layout};

/// A file's model, whose weights are known to fit its config.
pub(crate) struct Gguf {
    pub config: DecoderConfig,
    pub weights: Weights,
    pub vocabulary: Vocabulary,
    /// The name of its mixture of block types, such as `Q4_K_M`.
    pub mixture: Option<&'static str>,
}

/// Whether `path` is a file that is named as GGUF or starts as one. Ollama's have no extension.
fn is_gguf(path: &Path) -> bool {
    let starts_so = || {
        let mut start = [0; 4];
        File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == header::MAGIC
    };
    path.is_file() && (path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf")) || starts_so())
}

impl Gguf {
    /// `path` is the file, or any of the parts that it is split into.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let paths =
            parts(&name).map_or(vec![path.to_owned()], |parts| parts.map(|part| path.with_file_name(part)).collect());
        let mut shards = Vec::new();
        let mut gguf = check_headers(paths.into_iter().map(|path| {
            let (shard, bytes) = Shard::open(path)?;
            let header = Header::read(&shard.path, &bytes);
            shards.push(shard);
            header
        }))?;
        shards.into_iter().for_each(|shard| gguf.weights.add_shard(shard));
        gguf.config.rope.scaling = config::rope_divisors(&gguf.weights)?;
        Ok(gguf)
    }
}

/// Checks all that the headers of a file's parts say. The result lacks the files, and so the rope's divisors too.
fn check_headers(headers: impl ExactSizeIterator<Item = Result<Header>>) -> Result<Gguf> {
    let part_count = headers.len();
    let mut headers = headers.enumerate().map(|(index, header)| check_place(header?, index, part_count));
    let mut header = headers.next().expect("a file has at least one part")?;
    let path = header.settings.path().to_owned();
    let mut weights = Weights::named_by(&path, names::in_file);
    let mut add = |index, tensors: Vec<TensorInfo>| {
        let entries =
            tensors.into_iter().map(|info| (info.name, Entry::new(Ok(info.encoding), info.shape, info.bytes)));
        weights.add_entries(index, entries)
    };
    add(0, mem::take(&mut header.tensors))?;
    for (index, later) in (1..).zip(headers) {
        add(index, later?.tensors)?;
    }

    let config = config::read(&header, &mut weights)?;
    weights.check(layout::tensors(&config), |name| name == names::ROPE_DIVISORS)?;
    let mixture = header.settings.get("general.file_type").ok().flatten().and_then(names::mixture);
    let vocabulary = Vocabulary::new(header)?;
    if vocabulary.size() > config.vocab_size {
        let (tokens, rows) = (vocabulary.size(), config.vocab_size);
        return Err(Error::damaged(&path, format!("it has {tokens} tokens, but its embedding has {rows}")));
    }
    Ok(Gguf { config, weights, vocabulary, mixture })
}

/// Checks that a header is that of the part which the file's name says.
fn check_place(header: Header, index: usize, part_count: usize) -> Result<Header> {
    let settings = &header.settings;
    let number = settings.get::<usize>("split.no")?.unwrap_or(0).saturating_add(1);
    let count: usize = settings.get("split.count")?.unwrap_or(1).max(1);
    if (number, count) != (index + 1, part_count) {
        return Err(settings.damaged(format!(
            "it is part {number} of {count}, and its name must end in -{number:05}-of-{count:05}.gguf"
        )));
    }
    Ok(header)
}
