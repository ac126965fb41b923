//! Safetensors files: an index of their tensors, and a short-lived mapping of each.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapOptions};
use rekindle_kernels::{Format, Tensor};
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::{Error, Result};

/// The tensors of a checkpoint's files. Only the headers have been read.
#[derive(Debug)]
pub(crate) struct Weights {
    model: String,
    shards: Vec<Shard>,
    entries: BTreeMap<String, Entry>,
}

#[derive(Debug)]
pub(crate) struct Shard {
    pub path: PathBuf,
    pub file: File,
    when_opened: Metadata,
    data_start: usize,
}

#[derive(Debug)]
struct Entry {
    shard: usize,
    info: TensorInfo,
}

/// One tensor, in memory until this is dropped. Mapping whole files would count them beside the packed weights.
pub(crate) struct Mapped {
    bytes: Mmap,
    format: Format,
    rows: usize,
    columns: usize,
}

impl Weights {
    pub fn open(model: &str, paths: Vec<PathBuf>) -> Result<Self> {
        let mut weights = Self { model: model.to_owned(), shards: Vec::new(), entries: BTreeMap::new() };
        for (shard, path) in paths.into_iter().enumerate() {
            let file = File::open(&path).map_err(|cause| Error::read(&path, cause))?;
            let when_opened = file.metadata().map_err(|cause| Error::read(&path, cause))?;
            let bytes = map(&MmapOptions::new(), &file, &path)?;
            let (header_length, header) =
                SafeTensors::read_metadata(&bytes).map_err(|error| Error::damaged(&path, explain(&error, &bytes)))?;
            for (name, info) in header.tensors() {
                if weights.entries.insert(name.clone(), Entry { shard, info: info.clone() }).is_some() {
                    return Err(weights.mismatched(format!("the tensor {name} is in two files")));
                }
            }
            weights.shards.push(Shard { path, file, when_opened, data_start: size_of::<u64>() + header_length });
        }
        Ok(weights)
    }

    /// Checks that the files hold the `expected` tensors in a known format, and only `harmless` ones besides.
    pub fn check(&self, expected: Vec<(String, Vec<usize>)>, harmless: impl Fn(&str) -> bool) -> Result<()> {
        let expected = BTreeMap::from_iter(expected);
        for (name, shape) in &expected {
            self.format(name)?;
            let found = &self.entry(name)?.info.shape;
            if found != shape {
                return Err(self.mismatched(format!("the tensor {name} has the shape {found:?}, not {shape:?}")));
            }
        }
        match self.entries.keys().find(|name| !expected.contains_key(*name) && !harmless(name)) {
            Some(name) => Err(self.mismatched(format!("the tensor {name} has no place in the model"))),
            None => Ok(()),
        }
    }

    pub fn shards(&self) -> &[Shard] {
        &self.shards
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn format(&self, name: &str) -> Result<Format> {
        match self.entry(name)?.info.dtype {
            Dtype::F32 => Ok(Format::F32),
            Dtype::F16 => Ok(Format::F16),
            Dtype::BF16 => Ok(Format::Bf16),
            other => Err(Error::Unsupported {
                what: format!("the format {other} of the tensor {name}"),
                instead: "the model's bf16, f16 or f32 checkpoint",
            }),
        }
    }

    /// A vector comes as a matrix of one row.
    pub fn map(&self, name: &str) -> Result<Mapped> {
        let Entry { shard, info } = self.entry(name)?;
        let shard @ Shard { path, file, data_start, .. } = &self.shards[*shard];
        shard.unchanged()?;
        let (start, end) = info.data_offsets;
        // Populating takes one call where reading would take a fault for every few pages.
        let bytes =
            map(MmapOptions::new().offset((data_start + start) as u64).len(end - start).populate(), file, path)?;
        let (&columns, outer) = info.shape.split_last().unwrap_or((&1, &[]));
        Ok(Mapped { bytes, format: self.format(name)?, rows: outer.iter().product(), columns })
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).ok_or_else(|| self.mismatched(format!("the tensor {name} is missing")))
    }

    fn mismatched(&self, problem: String) -> Error {
        Error::Mismatched { model: self.model.clone(), problem }
    }
}

impl Shard {
    /// The file's present state, unless it was written after its header was read.
    pub fn unchanged(&self) -> Result<Metadata> {
        let now = self.file.metadata().map_err(|cause| Error::read(&self.path, cause))?;
        let version = |metadata: &Metadata| (metadata.len(), metadata.modified().ok());
        if version(&now) != version(&self.when_opened) {
            return Err(Error::Changed(self.path.clone()));
        }
        Ok(now)
    }
}

impl Mapped {
    pub fn tensor(&self) -> Tensor<'_> {
        Tensor { format: self.format, rows: self.rows, columns: self.columns, bytes: &self.bytes }
    }
}

fn map(options: &MmapOptions, file: &File, path: &Path) -> Result<Mmap> {
    // SAFETY: the file must not be written or cut while it is mapped. Downloads replace a file by renaming another
    // over it, which leaves this one whole, and each mapping lasts only while one tensor or header is read.
    unsafe { options.map(file) }.map_err(|cause| Error::read(path, cause))
}

fn explain(error: &SafeTensorError, bytes: &[u8]) -> String {
    match error {
        _ if bytes.starts_with(b"version https://git-lfs") => "it is a Git LFS pointer, not the weights".into(),
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => {
            format!("it has {} bytes, which is not the length that its header gives", bytes.len())
        }
        other => other.to_string(),
    }
}
