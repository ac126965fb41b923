//! Takes a sound GGUF file apart, so that a test can edit it and write it again.

use std::fs;

use rekindle_models::{Checkpoint, Result};
use tempfile::NamedTempFile;

use crate::fixture;

pub struct Parts {
    /// Each key, the type of its value, and the value's bytes.
    pub keys: Vec<(String, u32, Vec<u8>)>,
    pub tensors: Vec<Stored>,
}

#[derive(Clone)]
pub struct Stored {
    pub name: String,
    /// The innermost dimension first.
    pub shape: Vec<u64>,
    pub kind: u32,
    /// With the padding after them.
    pub bytes: Vec<u8>,
}

pub fn original(name: &str) -> Vec<u8> {
    fs::read(fixture::path(&format!("gguf/{name}.gguf"))).unwrap()
}

pub fn open(bytes: &[u8]) -> Result<Checkpoint> {
    let file = NamedTempFile::with_suffix(".gguf").unwrap();
    fs::write(&file, bytes).unwrap();
    fixture::open_folder(file.path())
}

pub fn string(text: impl AsRef<[u8]>) -> Vec<u8> {
    [&(text.as_ref().len() as u64).to_le_bytes(), text.as_ref()].concat()
}

fn number(from: &mut &[u8], size: usize) -> u64 {
    from.split_off(..size).unwrap().iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}

fn text(from: &mut &[u8]) -> String {
    let length = number(from, 8) as usize;
    String::from_utf8(from.split_off(..length).unwrap().into()).unwrap()
}

fn skip_value(from: &mut &[u8], kind: u64) {
    match kind {
        8 => drop(text(from)),
        9 => {
            let kind = number(from, 4);
            (0..number(from, 8)).for_each(|_| skip_value(from, kind));
        }
        _ => _ = number(from, [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8][kind as usize]),
    }
}

impl Parts {
    pub fn of(name: &str) -> Self {
        Self::parse(&original(name))
    }

    pub fn parse(file: &[u8]) -> Self {
        let from = &mut &file[8..];
        let (tensor_count, key_count) = (number(from, 8), number(from, 8));
        let keys = Vec::from_iter((0..key_count).map(|_| {
            let (key, kind, start) = (text(from), number(from, 4), *from);
            skip_value(from, kind);
            (key, kind as u32, start[..start.len() - from.len()].to_vec())
        }));
        let (mut tensors, offsets): (Vec<_>, Vec<_>) = (0..tensor_count)
            .map(|_| {
                let (name, shape) = (text(from), (0..number(from, 4)).map(|_| number(from, 8)).collect());
                (Stored { name, shape, kind: number(from, 4) as u32, bytes: Vec::new() }, number(from, 8) as usize)
            })
            .unzip();
        let mut data = file.get((file.len() - from.len()).next_multiple_of(32)..).unwrap_or_default();
        for (tensor, offset) in tensors.iter_mut().zip(offsets).rev() {
            tensor.bytes = data.split_off(offset..).unwrap().to_vec();
        }
        Self { keys, tensors }
    }

    pub fn without(mut self, name: &str) -> Self {
        self.keys.retain(|(key, ..)| key != name);
        self.tensors.retain(|tensor| tensor.name != name);
        self
    }

    pub fn set(self, key: &str, kind: u32, value: impl Into<Vec<u8>>) -> Self {
        let mut parts = self.without(key);
        parts.keys.push((key.to_owned(), kind, value.into()));
        parts
    }

    pub fn tensor(&mut self, name: &str) -> &mut Stored {
        self.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap()
    }

    /// Up to the end of the last tensor's offset.
    pub fn header(&self) -> Vec<u8> {
        let mut bytes = b"GGUF\x03\0\0\0".to_vec();
        bytes.extend([self.tensors.len(), self.keys.len()].map(|count| (count as u64).to_le_bytes()).concat());
        for (key, kind, value) in &self.keys {
            bytes.extend([&string(key), &kind.to_le_bytes()[..], value].concat());
        }
        let mut offset = 0;
        for Stored { name, shape, kind, bytes: data } in &self.tensors {
            bytes.extend(string(name).into_iter().chain((shape.len() as u32).to_le_bytes()));
            bytes.extend(shape.iter().flat_map(|size| size.to_le_bytes()).chain(kind.to_le_bytes()));
            bytes.extend((offset as u64).to_le_bytes());
            offset += data.len().next_multiple_of(32);
        }
        bytes
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = self.header();
        for tensor in &self.tensors {
            bytes.resize(bytes.len().next_multiple_of(32), 0);
            bytes.extend(&tensor.bytes);
        }
        bytes
    }

    /// The two files of a split model.
    pub fn split(mut self) -> [Vec<u8>; 2] {
        let second = Self { keys: Vec::new(), tensors: self.tensors.split_off(9) };
        [(0u16, self), (1, second)].map(|(number, part)| {
            part.set("split.no", 2, number.to_le_bytes()).set("split.count", 2, 2u16.to_le_bytes()).bytes()
        })
    }

    pub fn open(&self) -> Result<Checkpoint> {
        open(&self.bytes())
    }
}
