//! Reads hyperparameters from either kind of file, and notes which were read.

use std::cell::RefCell;
use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::keys::{self, Key};
use crate::json::Settings;
use crate::weights::Weights;
use crate::{Error, Result};

pub(crate) struct Config<'a> {
    pub(super) settings: Settings,
    /// A GGUF file's architecture, with which its keys start, and its tensors.
    pub(super) gguf: Option<(&'a str, &'a Weights)>,
    /// The keys, and in a GGUF file also the tensors, that have been read.
    read: RefCell<BTreeSet<String>>,
}

impl<'a> Config<'a> {
    /// Rope settings have had several places in `config.json`. They become keys like `rope_parameters.factor`, and
    /// `rope_parameters.sliding_attention.rope_theta` for window layers that have their own.
    pub fn json(settings: &Settings) -> Result<Self> {
        let mut rope = Map::new();
        let mut add = |prefix: &str, section: &Settings| {
            let fields = section.iter().filter(|(_, value)| !value.is_object() && !value.is_null());
            rope.extend(fields.map(|(key, value)| (format!("rope_parameters.{prefix}{key}"), value.clone())));
        };
        let scaling = settings.section("rope_scaling")?;
        let parameters = settings.section("rope_parameters")?.unwrap_or_default();
        add("sliding_attention.", &parameters.section("sliding_attention")?.unwrap_or_default());
        add("", &parameters.section("full_attention")?.unwrap_or_default());
        add("", scaling.as_ref().unwrap_or(&parameters));
        for key in ["rope_theta", "partial_rotary_factor"] {
            if let Some(value) = settings.value(key) {
                rope.entry(format!("rope_parameters.{key}")).or_insert_with(|| value.clone());
            }
        }
        // Unlike those two, this one overrides the section's in transformers.
        let original_context = settings.value("original_max_position_embeddings");
        rope.extend(original_context.map(|value| (keys::ORIGINAL_CONTEXT.0.to_owned(), value.clone())));
        Ok(Self { settings: settings.with(rope), gguf: None, read: RefCell::default() })
    }

    pub fn gguf(settings: Settings, architecture: &'a str, tensors: &'a Weights) -> Self {
        Self { settings, gguf: Some((architecture, tensors)), read: RefCell::default() }
    }

    pub fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// Gives `key` a value, unless the file mentions it or its kind of file has no such key.
    pub fn default(&mut self, key: Key, value: impl Into<Value>) {
        if !self.settings.mentions(&self.name(key)) {
            self.set(key, value);
        }
    }

    /// Gives `key` a value in place of the file's, unless its kind of file has no such key.
    pub fn set(&mut self, key: Key, value: impl Into<Value>) {
        let name = self.name(key);
        if !name.is_empty() {
            self.settings = self.settings.with([(name, value.into())]);
        }
    }

    /// The values that transformers takes for the keys that a `config.json` leaves out.
    pub fn json_defaults(&mut self, defaults: &[(&'static str, f64)]) {
        for &(name, value) in defaults {
            let value = if value.fract() == 0.0 { Value::from(value as u64) } else { value.into() };
            self.default(Key::json(name), value);
        }
    }

    /// Lets `alias` stand for `key`, if only it is there.
    pub fn alias(&mut self, key: Key, alias: Key) {
        let name = self.mark(alias);
        if let Some(value) = self.settings.value(&name).filter(|_| !name.is_empty()).cloned() {
            self.default(key, value);
        }
    }

    /// Whether the file gives `key` a value. Asking does not count as reading it.
    pub fn has(&self, key: Key) -> bool {
        let name = self.name(key);
        !name.is_empty() && self.settings.value(&name).is_some()
    }

    /// Declares that the keys that start so have no effect on this family's results.
    pub fn ignore(&self, start: Key) {
        let start = self.name(start);
        let ignored = self.settings.iter().filter(|(key, _)| !start.is_empty() && key.starts_with(&start));
        self.read.borrow_mut().extend(ignored.map(|(key, _)| key.to_owned()));
    }

    /// The key as this file spells it, or empty.
    pub fn name(&self, Key(json, gguf): Key) -> String {
        match self.gguf {
            Some((architecture, _)) if !gguf.is_empty() => format!("{architecture}.{gguf}"),
            Some(_) => String::new(),
            None => json.to_owned(),
        }
    }

    fn mark(&self, key: Key) -> String {
        let name = self.name(key);
        self.read.borrow_mut().insert(name.clone());
        name
    }

    pub fn was_read(&self, name: &str) -> bool {
        self.read.borrow().contains(name)
    }

    pub fn get<'s, T: Deserialize<'s>>(&'s self, key: Key) -> Result<Option<T>> {
        let name = self.mark(key);
        if name.is_empty() { Ok(None) } else { self.settings.get(&name) }
    }

    /// Whether a switch is on. It is off if it is absent.
    pub fn flag(&self, key: Key) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A whole number from 1 to `most`, which is required unless it has a `default`.
    pub fn size(&self, key: Key, default: Option<usize>, most: usize) -> Result<usize> {
        self.settings.size(&self.mark(key), default, most)
    }

    /// The same, or `None` if it is absent or zero.
    pub fn optional_size(&self, key: Key, most: usize) -> Result<Option<usize>> {
        self.get::<usize>(key)?.filter(|&size| size > 0).map(|_| self.size(key, None, most)).transpose()
    }

    /// A size for each of so many `layers`. A GGUF file may list them.
    pub fn sizes(&self, key: Key, default: Option<usize>, most: usize, layers: usize) -> Result<Vec<usize>> {
        if !(self.is_gguf() && self.is_list(key)?) {
            return Ok(vec![self.size(key, default, most)?; layers]);
        }
        let sizes: Vec<usize> = self.per_layer(key, layers)?.unwrap_or_default();
        match sizes.iter().find(|&size| !(1..=most).contains(size)) {
            Some(size) => Err(self.damaged(key, format!("holds {size}, and each must be from 1 to {most}"))),
            None => Ok(sizes),
        }
    }

    pub fn is_list(&self, key: Key) -> Result<bool> {
        Ok(self.get::<Value>(key)?.is_some_and(|value| value.is_array()))
    }

    /// A list with an entry for each of so many `layers`.
    pub fn per_layer<'s, T: Deserialize<'s>>(&'s self, key: Key, layers: usize) -> Result<Option<Vec<T>>> {
        match self.get::<Vec<T>>(key)? {
            Some(list) if list.len() != layers => {
                Err(self.damaged(key, format!("has {} entries for {layers} layers", list.len())))
            }
            list => Ok(list),
        }
    }

    /// Such a list of booleans, or of ones and zeros.
    pub fn per_layer_flags(&self, key: Key, layers: usize) -> Result<Option<Vec<bool>>> {
        let flag = |value: &Value| value.as_bool().or_else(|| Some(value.as_u64()? != 0));
        let flags = |list: Vec<Value>| {
            list.iter().map(flag).collect::<Option<_>>().ok_or_else(|| self.damaged(key, "is not a list of booleans"))
        };
        self.per_layer(key, layers)?.map(flags).transpose()
    }

    /// A number that is above zero, and finite as an f32.
    pub fn positive(&self, key: Key) -> Result<Option<f32>> {
        let name = self.mark(key);
        if name.is_empty() { Ok(None) } else { self.settings.positive(&name) }
    }

    /// The same, or `None` if it is zero, which switches an option off.
    pub fn positive_if_on(&self, key: Key) -> Result<Option<f32>> {
        if self.get::<f64>(key)? == Some(0.0) { Ok(None) } else { self.positive(key) }
    }

    /// Whether a GGUF file has this tensor. It has no keys for what its tensors show.
    pub fn has_tensor(&self, name: &str) -> bool {
        self.gguf.is_some_and(|(_, tensors)| tensors.contains(name))
    }

    /// Whether any layer of a GGUF file has a tensor of this name.
    pub fn has_layer_tensor(&self, name: &str) -> bool {
        let is_it = |stored: &str| {
            stored.strip_suffix(name).is_some_and(|layer| layer.starts_with("blk.") && layer.ends_with('.'))
        };
        self.gguf.is_some_and(|(_, tensors)| tensors.stored_names().any(is_it))
    }

    /// The rows of a GGUF file's matrix, if it has one of this name.
    pub fn tensor_rows(&self, name: &str) -> Option<usize> {
        self.gguf?.1.shape(name).ok()?.first().copied()
    }

    /// A GGUF file's tensor of `count` positive numbers, which stands for a list in `config.json`.
    pub(super) fn tensor_list(&self, name: &str, count: usize) -> Result<Option<Vec<f32>>> {
        let Some((_, tensors)) = self.gguf.filter(|_| self.has_tensor(name)) else { return Ok(None) };
        self.read.borrow_mut().insert(name.to_owned());
        let damaged = || self.settings.damaged(format!("{name} is not {count} positive numbers"));
        if tensors.shape(name)? != [count] {
            return Err(damaged());
        }
        // Before a download only the header is here to be checked, and any values will do.
        let values = if tensors.shards().is_empty() { vec![1.0; count] } else { tensors.values(name)? };
        if values.iter().all(|&value| value > 0.0 && value.is_normal()) { Ok(Some(values)) } else { Err(damaged()) }
    }

    pub fn damaged(&self, key: Key, problem: impl AsRef<str>) -> Error {
        self.settings.damaged(format!("{} {}", self.name(key), problem.as_ref()))
    }

    /// Refuses the value under `key`, by name.
    pub fn unsupported(&self, key: Key, instead: &'static str) -> Error {
        self.settings.unsupported(&self.name(key), instead)
    }
}
