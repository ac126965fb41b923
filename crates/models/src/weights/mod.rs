//! Weight files: an index of their tensors, and a short-lived mapping of each.

mod conversion;
mod safetensors;
#[allow(unsafe_code)]
mod shard;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::{Mmap, MmapMut, MmapOptions};
use rekindle_kernels::{Conversion, Encoding, Format, Tensor};
pub(crate) use shard::Shard;

use crate::{Error, Result};

/// The tensors of a checkpoint's files. Only the headers have been read.
#[derive(Debug, Clone)]
pub(crate) struct Weights {
    origin: Origin,
    shards: Vec<Arc<Shard>>,
    /// By the files' own names.
    entries: BTreeMap<String, Entry>,
    /// What the matrices are to become.
    pub conversion: Option<Conversion>,
}

#[derive(Debug, Clone)]
enum Origin {
    /// A model whose `config.json` says what its files must hold.
    Model(String),
    /// A file that describes itself, and its names for the tensors that transformers names.
    File(PathBuf, fn(&str) -> String),
}

#[derive(Debug, Clone)]
pub(crate) struct Entry {
    shard: usize,
    /// Or the name of a format that cannot be read.
    encoding: Result<Encoding, String>,
    shape: Vec<usize>,
    bytes: Range<usize>,
    /// The rows of a head, if those that rotate together are stored as neighbours.
    paired_head: Option<usize>,
}

/// One tensor, in memory until this is dropped. Mapping whole files would count them beside the packed weights.
pub(crate) struct Mapped {
    bytes: Bytes,
    encoding: Encoding,
    rows: usize,
    columns: usize,
}

enum Bytes {
    File(Mmap),
    Made(MmapMut),
}

impl Entry {
    pub fn new(encoding: Result<Encoding, String>, shape: Vec<usize>, bytes: Range<usize>) -> Self {
        Self { shard: 0, encoding, shape, bytes, paired_head: None }
    }
}

impl Weights {
    /// Opens safetensors files.
    pub fn open(model: &str, paths: Vec<PathBuf>) -> Result<Self> {
        let mut weights = Self::empty(Origin::Model(model.to_owned()));
        for path in paths {
            let (shard, bytes) = Shard::open(path)?;
            let entries = safetensors::entries(&shard.path, &bytes)?;
            weights.add_entries(weights.shards.len(), entries)?;
            weights.add_shard(shard);
        }
        Ok(weights)
    }

    /// No tensors yet, of a file that calls them by other names than transformers does.
    pub fn named_by(path: &Path, in_file: fn(&str) -> String) -> Self {
        Self::empty(Origin::File(path.to_owned(), in_file))
    }

    fn empty(origin: Origin) -> Self {
        Self { origin, shards: Vec::new(), entries: BTreeMap::new(), conversion: None }
    }

    /// Notes the tensors of the file number `shard`. They can be checked without the file, and mapped once it is added.
    pub fn add_entries(&mut self, shard: usize, entries: impl IntoIterator<Item = (String, Entry)>) -> Result<()> {
        for (name, entry) in entries {
            if self.entries.insert(name.clone(), Entry { shard, ..entry }).is_some() {
                return Err(self.mismatched(format!("the tensor {name} is in two files, or twice in one")));
            }
        }
        Ok(())
    }

    pub fn add_shard(&mut self, shard: Shard) {
        self.shards.push(Arc::new(shard));
    }

    /// Replaces the tensor `fused`, if there is one, by `parts` of so many rows each. Names are the files' own.
    pub fn split_rows(&mut self, fused: &str, parts: &[(String, usize)]) -> Result<()> {
        let Some(whole) = self.entries.remove(fused) else { return Ok(()) };
        let rows: usize = parts.iter().map(|(_, rows)| rows).sum();
        if whole.shape[0] != rows {
            return Err(self.mismatched(format!("the tensor {fused} has {} rows, not {rows}", whole.shape[0])));
        }
        let (row_bytes, mut start) = (whole.bytes.len() / rows, whole.bytes.start);
        for (name, rows) in parts {
            let (shape, bytes) = ([&[*rows], &whole.shape[1..]].concat(), start..start + rows * row_bytes);
            start = bytes.end;
            self.add_entries(whole.shard, [(name.clone(), Entry::new(whole.encoding.clone(), shape, bytes))])?;
        }
        Ok(())
    }

    /// The tensors' names as the files spell them.
    pub fn stored_names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// Notes that queries and keys are stored for a rotation of neighbours, as llama.cpp's converter leaves them.
    pub fn pair_rotated_rows(&mut self, head_dim: usize) {
        let modules = ["self_attn.q_proj.", "self_attn.k_proj."].map(|module| self.in_file(module));
        for (_, entry) in self.entries.iter_mut().filter(|(name, _)| modules.iter().any(|module| name.contains(module)))
        {
            entry.paired_head = Some(head_dim);
        }
    }

    /// Checks that the files hold the `expected` tensors in a known format, and only `harmless` ones besides.
    pub fn check(&self, expected: Vec<(String, Vec<usize>)>, harmless: impl Fn(&str) -> bool) -> Result<()> {
        let expected = BTreeMap::from_iter(expected.iter().map(|(name, shape)| (self.in_file(name), (name, shape))));
        for (stored, &(name, shape)) in &expected {
            let (encoding, found) = (self.encoding(name)?, self.shape(name)?);
            if found != shape {
                return Err(self.mismatched(format!("the tensor {stored} has the shape {found:?}, not {shape:?}")));
            }
            if shape.len() == 1 && encoding.quant().is_some() {
                return Err(self.mismatched(format!("the tensor {stored} is in {encoding}, but only matrices may be")));
            }
        }
        match self.entries.keys().find(|name| !expected.contains_key(*name) && !harmless(name)) {
            Some(name) => Err(self.mismatched(format!("the tensor {name} has no place in the model"))),
            None => Ok(()),
        }
    }

    pub fn shards(&self) -> &[Arc<Shard>] {
        &self.shards
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(&self.in_file(name))
    }

    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.entry(name)?.shape)
    }

    /// The format of a back end that suits the tensor. Quantized weights go with bf16.
    pub fn format(&self, name: &str) -> Result<Format> {
        Ok(match self.loaded_encoding(name)? {
            Encoding::Float(format) => format,
            Encoding::Quantized(_) => Format::Bf16,
        })
    }

    /// The tensor, converted if that was asked for. A vector comes as a matrix of one row.
    pub fn map(&self, name: &str) -> Result<Mapped> {
        let Entry { shard, shape, bytes, paired_head, .. } = self.entry(name)?;
        let stored = self.shards[*shard].map(bytes)?;
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        let (encoding, rows) = (self.encoding(name)?, outer.iter().product());
        let mut mapped = Mapped { bytes: Bytes::File(stored), encoding, rows, columns };
        if let Some(head_dim) = *paired_head {
            mapped.bytes = Bytes::Made(unpaired(mapped.tensor().bytes, bytes.len() / shape[0], head_dim)?);
        }
        if let Some(conversion) = self.conversion_of(name)? {
            mapped.bytes = Bytes::Made(conversion::convert(mapped.tensor(), conversion)?);
            mapped.encoding = conversion.encoding();
        }
        Ok(mapped)
    }

    /// The elements of a tensor of 64-bit integers.
    pub fn integers(&self, name: &str) -> Result<Vec<i64>> {
        let Entry { shard, encoding, bytes, .. } = self.entry(name)?;
        if encoding.as_ref().err().is_none_or(|format| format != "I64") {
            return Err(self.mismatched(format!("the tensor {name} does not hold 64-bit integers")));
        }
        let stored = self.shards[*shard].map(bytes)?;
        Ok(stored.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect())
    }

    fn encoding(&self, name: &str) -> Result<Encoding> {
        self.entry(name)?.encoding.clone().map_err(|format| Error::Unsupported {
            what: format!("the format {format} of the tensor {name}"),
            instead: "the model's bf16, f16 or f32 checkpoint",
        })
    }

    fn in_file(&self, name: &str) -> String {
        match self.origin {
            Origin::Model(_) => name.to_owned(),
            Origin::File(_, in_file) => in_file(name),
        }
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        let name = self.in_file(name);
        self.entries.get(&name).ok_or_else(|| self.mismatched(format!("the tensor {name} is missing")))
    }

    pub fn mismatched(&self, problem: String) -> Error {
        match &self.origin {
            Origin::Model(model) => Error::Mismatched { model: model.clone(), problem },
            Origin::File(path, _) => Error::damaged(path, problem),
        }
    }
}

/// Puts each head's even rows before its odd ones.
fn unpaired(stored: &[u8], row_bytes: usize, head_dim: usize) -> Result<MmapMut> {
    let mut bytes = anonymous(stored.len())?;
    for (row, to) in bytes.chunks_exact_mut(row_bytes).enumerate() {
        let (head, half, pair) = (row / head_dim, row % head_dim / (head_dim / 2), row % (head_dim / 2));
        to.copy_from_slice(&stored[(head * head_dim + 2 * pair + half) * row_bytes..][..row_bytes]);
    }
    Ok(bytes)
}

/// Unlike the heap's, this memory goes back to the system when it is dropped.
fn anonymous(bytes: usize) -> Result<MmapMut> {
    let memory = MmapOptions::new().len(bytes).populate().map_anon();
    Ok(memory.map_err(|_| rekindle_kernels::Error::OutOfMemory { what: "converting weights", bytes })?)
}

impl Mapped {
    pub fn tensor(&self) -> Tensor<'_> {
        let bytes: &[u8] = match &self.bytes {
            Bytes::File(bytes) => bytes,
            Bytes::Made(bytes) => bytes,
        };
        Tensor { encoding: self.encoding, rows: self.rows, columns: self.columns, bytes }
    }
}
