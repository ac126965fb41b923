//! llama.cpp's GGUF files, which hold a model's settings, tokenizer, chat template and weights together.

mod config;
mod header;
mod locate;
mod names;
mod vocabulary;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use header::Header;
pub(crate) use locate::{choose, parts};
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
pub(crate) fn is_gguf(path: &Path) -> bool {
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
        let mut weights = Weights::named_by(&paths[0], names::in_file);
        let mut add = |index: usize| -> Result<Header> {
            let (shard, bytes) = Shard::open(paths[index].clone())?;
            let mut header = Header::read(&shard.path, &bytes)?;
            let settings = &header.settings;
            let place =
                (settings.get::<usize>("split.no")?.unwrap_or(0), settings.get("split.count")?.unwrap_or(1).max(1));
            if place != (index, paths.len()) {
                let (number, count) = (place.0.saturating_add(1), place.1);
                return Err(settings.damaged(format!(
                    "it is part {number} of {count}, and its name must end in -{number:05}-of-{count:05}.gguf"
                )));
            }
            let entries =
                header.tensors.drain(..).map(|info| (info.name, Entry::new(Ok(info.encoding), info.shape, info.bytes)));
            weights.add(shard, entries)?;
            Ok(header)
        };
        let header = add(0)?;
        (1..paths.len()).try_for_each(|index| add(index).map(drop))?;

        let config = config::read(&header.settings, &mut weights)?;
        weights.check(layout::tensors(&config), |name| name == names::ROPE_DIVISORS)?;
        let mixture = header.settings.get("general.file_type").ok().flatten().and_then(names::mixture);
        let vocabulary = Vocabulary::new(header)?;
        if vocabulary.size() > config.vocab_size {
            let (tokens, rows) = (vocabulary.size(), config.vocab_size);
            return Err(Error::damaged(&paths[0], format!("it has {tokens} tokens, but its embedding has {rows}")));
        }
        Ok(Self { config, weights, vocabulary, mixture })
    }
}
