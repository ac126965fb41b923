//! Opens a GGUF file or its parts, and checks the model that it holds.

use std::fs::File;
use std::io::Read;
use std::mem;
use std::path::Path;

use super::header::{self, Header, TensorInfo};
use super::locate::parts;
use super::mixture;
use super::vocabulary::Vocabulary;
use crate::config::{Config, keys};
use crate::families::{self, Family};
use crate::spec::MAX_LAYERS;
use crate::tensors::{ModelTensors, Naming};
use crate::weights::{Entry, MTP, Shard, Weights};
use crate::{Error, ModelSpec, Result};

/// Ollama keeps the vision and audio towers, and their projector, in the same file. Their tensors' names start so.
const TOWERS: [&str; 4] = ["v.", "a.", "mm.", "model.vision_tower."];

/// A file's model, whose weights are known to fit its config.
pub(crate) struct Gguf {
    pub spec: ModelSpec,
    pub weights: Weights,
    pub naming: Naming,
    pub vocabulary: Vocabulary,
    /// The name of its mixture of block types, such as `Q4_K_M`.
    pub mixture: Option<&'static str>,
}

/// Whether `path` is a file that is named as GGUF or starts as one. Ollama's have no extension.
pub(super) fn is_gguf(path: &Path) -> bool {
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
        let (mut headers, mut shards) = (Vec::new(), Vec::new());
        let part_count = paths.len();
        for (index, path) in paths.into_iter().enumerate() {
            let (shard, bytes) = Shard::open(path)?;
            headers.push(check_place(Header::read(&shard.path, &bytes)?, index, part_count)?);
            shards.push(shard);
        }
        read_model(headers.into_iter().map(Ok), shards)
    }
}

/// Checks all that the headers of a file's parts say, before the parts are downloaded.
pub(super) fn check_headers(headers: impl ExactSizeIterator<Item = Result<Header>>) -> Result<()> {
    let part_count = headers.len();
    read_model(headers.enumerate().map(|(index, header)| check_place(header?, index, part_count)), Vec::new()).map(drop)
}

fn read_model(mut headers: impl Iterator<Item = Result<Header>>, shards: Vec<Shard>) -> Result<Gguf> {
    let mut header = headers.next().expect("a file has at least one part")?;
    let path = header.settings.path().to_owned();
    let mut weights = Weights::of_file(&path);
    let mut add = |index, tensors: Vec<TensorInfo>| {
        let entries =
            tensors.into_iter().map(|info| (info.name, Entry::new(Ok(info.encoding), info.shape, info.bytes)));
        weights.add_entries(index, entries)
    };
    add(0, mem::take(&mut header.tensors))?;
    for (index, later) in (1..).zip(headers) {
        add(index, later?.tensors)?;
    }
    shards.into_iter().for_each(|shard| weights.add_shard(shard));

    let (family, architecture) = families::of_gguf(&header.settings)?;
    let spec = read_spec(&header, family, architecture, &mut weights)?;
    let mixture = header.settings.get("general.file_type").ok().flatten().and_then(mixture::name);
    let vocabulary = Vocabulary::new(header, family.gguf_pre_tokenizer)?;
    if !vocabulary.fits(spec.vocab_size) {
        let (tokens, rows) = (vocabulary.size(), spec.vocab_size);
        return Err(Error::damaged(&path, format!("it has {tokens} tokens, but its embedding has {rows}")));
    }
    Ok(Gguf { spec, weights, naming: family.naming(true), vocabulary, mixture })
}

/// Also finds the spec's tensors among `weights`.
fn read_spec(header: &Header, family: &Family, architecture: &str, weights: &mut Weights) -> Result<ModelSpec> {
    let mut config = Config::gguf(header.hyperparameters(architecture), architecture, weights);
    let spec = family.spec(&mut config)?;
    let mtp_layers =
        spec.layers.len()..spec.layers.len() + config.optional_size(keys::MTP_LAYERS, MAX_LAYERS)?.unwrap_or(0);
    let read_tensors = Vec::from_iter(weights.stored_names().filter(|name| config.was_read(name)).map(str::to_owned));

    let is_in_tower = |name: &str| TOWERS.iter().any(|tower| name.starts_with(tower));
    let layer_of =
        |name: &str| name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')?.0.parse::<usize>().ok());
    let is_in_mtp_head =
        |name: &str| name.starts_with(MTP) || layer_of(name).is_some_and(|layer| mtp_layers.contains(&layer));
    let stray = family.naming(true).resolve(&ModelTensors::of(&spec).list, weights)?;
    let Some(name) =
        stray.iter().find(|name| !read_tensors.contains(name) && !is_in_tower(name) && !is_in_mtp_head(name))
    else {
        return Ok(spec);
    };
    if layer_of(name).is_some_and(|layer| layer >= spec.layers.len()) {
        return Err(weights.stray(name));
    }
    // It is a bias, a scale or a head that the decoder would ignore.
    Err(header.settings.unsupported(&format!("the tensor {name}"), "a file without it, or llama.cpp"))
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
