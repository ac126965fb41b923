//! Weight files: an index of their tensors, and a short-lived mapping of each.

mod conversion;
mod entry;
mod mapped;
mod quantized;
mod safetensors;
#[allow(unsafe_code)]
mod shard;
mod view;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use entry::Entry;
use entry::Scales;
pub(crate) use mapped::Mapped;
pub(crate) use quantized::Quantization;
use rekindle_kernels::{Conversion, Encoding, Format};
pub(crate) use shard::Shard;
pub(crate) use view::{Role, View};

use crate::{Error, Result};

/// How the names of a multi-token prediction head start. It lies beside the model, which runs without it.
pub(crate) const MTP: &str = "mtp.";

/// The tensors of a checkpoint's files. Only the headers have been read.
///
/// A tensor is asked for by the name of a view, or else by the name that the files give it.
#[derive(Debug, Clone)]
pub(crate) struct Weights {
    origin: Origin,
    shards: Vec<Arc<Shard>>,
    entries: BTreeMap<String, Entry>,
    views: BTreeMap<String, View>,
    /// What the matrices are to become.
    pub conversion: Option<Conversion>,
}

#[derive(Debug, Clone)]
enum Origin {
    /// A model whose `config.json` says what its files must hold.
    Model(String),
    /// A file that describes itself.
    File(PathBuf),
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

    /// No tensors yet, of a file that describes itself.
    pub fn of_file(path: &Path) -> Self {
        Self::empty(Origin::File(path.to_owned()))
    }

    fn empty(origin: Origin) -> Self {
        Self { origin, shards: Vec::new(), entries: BTreeMap::new(), views: BTreeMap::new(), conversion: None }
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

    /// If the tensors are named as a multimodal checkpoint's, keeps only the text model, under the names that it would
    /// have by itself.
    pub fn keep_text_model(&mut self) {
        const TEXT_MODEL: &str = "language_model.";
        if self.stored_names().any(|name| name.contains(TEXT_MODEL)) {
            let is_beside_it = |name: &str| ["lm_head.", MTP, "model.mtp."].iter().any(|start| name.starts_with(start));
            self.entries.retain(|name, _| name.contains(TEXT_MODEL) || is_beside_it(name));
            self.rename(|name| Some(name.replacen(TEXT_MODEL, "", 1)));
        }
    }

    /// Has the names that start with `old` start with `new` instead.
    pub fn rename_prefix(&mut self, old: &str, new: &str) {
        self.rename(|name| name.strip_prefix(old).map(|rest| format!("{new}{rest}")));
    }

    fn rename(&mut self, new_name: impl Fn(&str) -> Option<String>) {
        let entries = std::mem::take(&mut self.entries).into_iter();
        self.entries = entries.map(|(name, entry)| (new_name(&name).unwrap_or(name), entry)).collect();
    }

    /// Makes each quantized tensor and its scales one tensor.
    pub fn join_scales(&mut self, quantization: Quantization) -> Result<()> {
        quantization.join_scales(&mut self.entries).map_err(|problem| self.mismatched(problem))
    }

    /// The tensors' names as the files spell them.
    pub fn stored_names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// Checks that the files hold the `expected` tensors in a known format, and only `harmless` ones besides.
    pub fn check(&self, expected: Vec<(String, Vec<usize>)>, harmless: impl Fn(&str) -> bool) -> Result<()> {
        let expected = BTreeMap::from_iter(expected);
        expected.iter().try_for_each(|(name, shape)| self.check_view(&View::whole(name, shape), shape))?;
        match self.stored_names().find(|name| !expected.contains_key(*name) && !harmless(name)) {
            Some(name) => Err(self.stray(name)),
            None => Ok(()),
        }
    }

    /// Checks that the tensor from which `view` is cut has this shape, and a format that it can be cut from.
    pub fn check_view(&self, view: &View, stored_shape: &[usize]) -> Result<()> {
        let (stored, entry) = (&view.stored, self.entry(&view.stored)?);
        let (encoding, found) = (readable_encoding(stored, entry)?, &entry.shape);
        if !view.fits(found, stored_shape) {
            return Err(self.mismatched(format!("the tensor {stored} has the shape {found:?}, not {stored_shape:?}")));
        }
        let is_quantized = encoding.quant().is_some() || entry.scales.is_some();
        if is_quantized && (view.shape.len() == 1 || view.transposed) {
            return Err(self.mismatched(format!("the tensor {stored} is in {encoding}, but only matrices may be")));
        }
        Ok(())
    }

    /// Each has been [checked](Self::check_view).
    pub fn set_views(&mut self, views: impl IntoIterator<Item = (String, View)>) {
        self.views = views.into_iter().collect();
    }

    pub fn shards(&self) -> &[Arc<Shard>] {
        &self.shards
    }

    /// Whether the files have a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// That of the files' tensor of this name.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.entry(name)?.shape)
    }

    /// The format of a back end that suits the tensor. Quantized weights go with bf16, and FP8 is widened to it.
    pub fn format(&self, name: &str) -> Result<Format> {
        let is_fp8 = matches!(self.entry(&self.view(name)?.stored)?.scales, Some(Scales::Fp8 { .. }));
        Ok(match self.loaded_encoding(name)? {
            Encoding::Float(format) if !is_fp8 => format,
            _ => Format::Bf16,
        })
    }

    /// The tensor, converted if that was asked for. A vector comes as a matrix of one row.
    pub fn map(&self, name: &str) -> Result<Mapped> {
        let view = self.view(name)?;
        let mapped = view.read(self.entry(&view.stored)?, self.encoding(name)?, &self.shards)?;
        match self.conversion_of(name)? {
            Some(conversion) => mapped.converted(conversion),
            None => Ok(mapped),
        }
    }

    /// The tensor's elements, widened.
    pub fn values(&self, name: &str) -> Result<Vec<f32>> {
        Ok(self.map(name)?.tensor().values().collect())
    }

    /// The elements of a tensor of 64-bit integers.
    pub fn integers(&self, name: &str) -> Result<Vec<i64>> {
        let entry = self.entry(name)?;
        if !entry.has_raw_format("I64") {
            return Err(self.mismatched(format!("the tensor {name} does not hold 64-bit integers")));
        }
        let stored = self.shards[entry.shard].map(&entry.bytes)?;
        Ok(stored.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect())
    }

    /// The encoding in which the tensor is read, before any conversion.
    pub fn encoding(&self, name: &str) -> Result<Encoding> {
        let stored = self.views.get(name).map_or(name, |view| &view.stored);
        readable_encoding(stored, self.entry(stored)?)
    }

    fn view(&self, name: &str) -> Result<Cow<'_, View>> {
        match self.views.get(name) {
            Some(view) => Ok(Cow::Borrowed(view)),
            None => Ok(Cow::Owned(View::whole(name, self.shape(name)?))),
        }
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).ok_or_else(|| self.mismatched(format!("the tensor {name} is missing")))
    }

    pub fn stray(&self, name: &str) -> Error {
        self.mismatched(format!("the tensor {name} has no place in the model"))
    }

    pub fn mismatched(&self, problem: String) -> Error {
        match &self.origin {
            Origin::Model(model) => Error::Mismatched { model: model.clone(), problem },
            Origin::File(path) => Error::damaged(path, problem),
        }
    }
}

fn readable_encoding(name: &str, entry: &Entry) -> Result<Encoding> {
    entry.encoding.clone().map_err(|format| Error::Unsupported {
        what: format!("the format {format} of the tensor {name}"),
        instead: "the model's bf16, f16 or f32 checkpoint",
    })
}
