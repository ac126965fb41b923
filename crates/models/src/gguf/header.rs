//! The header of a GGUF file: its metadata, and where its tensors lie.
//!
//! No count or length in it is believed before the bytes that it promises have been seen.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use rekindle_kernels::{Encoding, Format, Quant};
use serde_json::{Map, Value};

use crate::json::Settings;
use crate::spec::MAX_LAYERS;
use crate::{Error, Result};

pub const MAGIC: &[u8] = b"GGUF";
/// Four times the header of the largest published vocabulary.
const MAX_HEADER_BYTES: usize = 64 << 20;
const MAX_KEYS: usize = 4096;
const MAX_TENSORS: usize = 16_384;
const MAX_NAME_BYTES: usize = 256;

const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// Ollama gave MXFP4 this id before ggml had the type, with another order of a block's codes.
const EARLY_MXFP4: u32 = 4;

pub struct Header {
    /// Lists stand here as empty ones.
    pub settings: Settings,
    pub lists: BTreeMap<String, List>,
    pub tensors: Vec<TensorInfo>,
}

/// A list as the file holds it. Parsing it only when it is needed keeps the memory to the file's own size.
#[derive(Debug)]
pub struct List {
    kind: u32,
    pub length: usize,
    bytes: Box<[u8]>,
}

pub struct TensorInfo {
    pub name: String,
    /// The outermost dimension first.
    pub shape: Vec<usize>,
    pub encoding: Encoding,
    pub bytes: Range<usize>,
}

impl Header {
    /// `file` is the whole file.
    pub fn read(path: &Path, file: &[u8]) -> Result<Self> {
        Self::parse(&mut Reader::new(path, file, file.len()))
    }

    /// Reads the `start` of a file of `size` bytes. `None` if the header goes on past that start.
    pub fn read_start(path: &Path, start: &[u8], size: Option<u64>) -> Result<Option<Self>> {
        let mut reader = Reader::new(path, start, size.map_or(usize::MAX, |size| size as usize));
        match Self::parse(&mut reader) {
            Err(_) if reader.needs_more => Ok(None),
            parsed => parsed.map(Some),
        }
    }

    /// The settings, with the lists under the `architecture`'s name filled in.
    pub fn hyperparameters(&self, architecture: &str) -> Settings {
        let prefix = format!("{architecture}.");
        let values = |list: &List| {
            let mut reader = list.reader();
            // One more than any list by layer has, so that a longer list is still refused.
            (0..list.length.min(MAX_LAYERS + 1)).map_while(|_| reader.scalar("", list.kind).ok()).collect()
        };
        let own_lists = self.lists.iter().filter(|(key, _)| key.starts_with(&prefix));
        self.settings.with(own_lists.map(|(key, list)| (key.clone(), values(list))))
    }

    fn parse(reader: &mut Reader) -> Result<Self> {
        reader.signature()?;
        let (tensor_count, key_count) = (reader.count("tensors", MAX_TENSORS)?, reader.count("keys", MAX_KEYS)?);
        let (mut fields, mut lists) = (Map::new(), BTreeMap::new());
        for _ in 0..key_count {
            let key = reader.name()?;
            let value = match u32::from_le_bytes(reader.array()?) {
                ARRAY => {
                    lists.insert(key.clone(), reader.list(&key)?);
                    Value::Array(Vec::new())
                }
                kind => reader.scalar(&key, kind)?,
            };
            if fields.insert(key.clone(), value).is_some() {
                return Err(reader.damaged(format!("it has the key {key} twice")));
            }
        }
        let settings = Settings::new(reader.path, fields);
        let mut tensors: Vec<_> = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<_>>()?;

        let alignment: u32 = settings.get("general.alignment")?.unwrap_or(32);
        if !alignment.is_power_of_two() {
            return Err(reader.damaged(format!("general.alignment is {alignment}, not a power of two")));
        }
        let data = reader.at.next_multiple_of(alignment as usize);
        tensors.sort_by_key(|tensor| tensor.bytes.start);
        let mut free = data;
        for TensorInfo { name, bytes, .. } in &mut tensors {
            *bytes = bytes.start.saturating_add(data)..bytes.end.saturating_add(data);
            if bytes.end > reader.file_size {
                let (length, end) = (reader.file_size, bytes.end);
                return Err(reader.damaged(format!("it is cut: it has {length} bytes, but {name} ends at {end}")));
            }
            if bytes.start < free || !bytes.start.is_multiple_of(alignment as usize) {
                return Err(reader.damaged(format!("the tensor {name} is not aligned, or overlaps another")));
            }
            free = bytes.end;
        }
        Ok(Self { settings, lists, tensors })
    }
}

impl List {
    /// `None` if it is a list of something else.
    pub fn strings(&self) -> Option<impl Iterator<Item = &[u8]>> {
        let mut reader = self.reader();
        (self.kind == STRING).then(|| (0..self.length).map_while(move |_| reader.string().ok()))
    }

    /// `None` if it is a list of something else.
    pub fn numbers(&self) -> Option<impl Iterator<Item = f64>> {
        let mut reader = self.reader();
        let mut next = move || Some(reader.scalar("", self.kind).ok()?.as_f64().unwrap_or(f64::NAN));
        (self.kind != STRING).then(|| (0..self.length).map_while(move |_| next()))
    }

    /// It cannot fail, since the list has been read once.
    fn reader(&self) -> Reader<'_> {
        Reader::new(Path::new(""), &self.bytes, self.bytes.len())
    }
}

struct Reader<'a> {
    path: &'a Path,
    /// The start of the file, or all of it.
    bytes: &'a [u8],
    file_size: usize,
    at: usize,
    /// Whether a read failed only because `bytes` ended before the file does.
    needs_more: bool,
}

impl<'a> Reader<'a> {
    fn new(path: &'a Path, bytes: &'a [u8], file_size: usize) -> Self {
        Self { path, bytes, file_size, at: 0, needs_more: false }
    }

    fn take(&mut self, length: u64) -> Result<&'a [u8]> {
        let end = (self.at as u64).saturating_add(length);
        let is_in_file = end <= self.file_size as u64;
        if is_in_file && end > MAX_HEADER_BYTES as u64 {
            return Err(self.damaged(format!("its header is longer than {} MiB", MAX_HEADER_BYTES >> 20)));
        }
        if end > self.bytes.len() as u64 {
            self.needs_more = is_in_file;
            return Err(self.damaged(format!("it is cut: its header goes on past its {} bytes", self.file_size)));
        }
        let start = std::mem::replace(&mut self.at, end as usize);
        Ok(&self.bytes[start..self.at])
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into().expect("it has that length"))
    }

    fn count(&mut self, what: &str, most: usize) -> Result<usize> {
        match u64::from_le_bytes(self.array()?) {
            count if count <= most as u64 => Ok(count as usize),
            count => Err(self.damaged(format!("it claims {count} {what}, and may have at most {most}"))),
        }
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = u64::from_le_bytes(self.array()?);
        self.take(length)
    }

    /// The name of a key or a tensor, fit for a message.
    fn name(&mut self) -> Result<String> {
        let length = self.count("bytes in a name", MAX_NAME_BYTES)?;
        Ok(self.take(length as u64)?.escape_ascii().to_string())
    }

    fn signature(&mut self) -> Result<()> {
        if self.array::<4>()? != MAGIC {
            return Err(self.damaged("it does not start as a GGUF file does".into()));
        }
        let what = match u32::from_le_bytes(self.array()?) {
            2 | 3 => return Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => "big-endian GGUF".to_owned(),
            version => format!("GGUF version {version}"),
        };
        let what = format!("{what} in {}", self.path.display());
        Err(Error::Unsupported { what, instead: "a little-endian file of version 2 or 3" })
    }

    fn scalar(&mut self, key: &str, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => u32::from_le_bytes(self.array()?).into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => real(f32::from_le_bytes(self.array()?).into()),
            7 => (self.array()? != [0]).into(),
            STRING => String::from_utf8_lossy(self.string()?).into(),
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => real(f64::from_le_bytes(self.array()?)),
            _ => return Err(self.damaged(format!("{key} has a value of the unknown type {kind}"))),
        })
    }

    fn list(&mut self, key: &str) -> Result<List> {
        let kind = u32::from_le_bytes(self.array()?);
        let (length, start) = (self.count(&format!("items in {key}"), MAX_HEADER_BYTES)?, self.at);
        for _ in 0..length {
            if kind == STRING { self.string().map(drop) } else { self.scalar(key, kind).map(drop) }?;
        }
        Ok(List { kind, length, bytes: self.bytes[start..self.at].into() })
    }

    /// Its bytes count from the start of the data.
    fn tensor(&mut self) -> Result<TensorInfo> {
        let (name, rank) = (self.name()?, u32::from_le_bytes(self.array()?));
        if !(1..=4).contains(&rank) {
            return Err(self.damaged(format!("the tensor {name} has {rank} dimensions")));
        }
        let what = format!("elements in a dimension of {name}");
        let mut shape: Vec<_> = (0..rank).map(|_| self.count(&what, 1 << 30)).collect::<Result<_>>()?;
        let (columns, elements) = (shape[0], shape.iter().fold(1usize, |count, &size| count.saturating_mul(size)));
        shape.reverse();
        let id = u32::from_le_bytes(self.array()?);
        let encoding = encoding(id).map_err(|kind| Error::Unsupported {
            what: format!("the type {kind} of the tensor {name} in {}", self.path.display()),
            instead: match id {
                EARLY_MXFP4 => "a newer copy: run `ollama pull`",
                _ => "a Q4_K_M, Q5_K_M, Q6_K, Q8_0, Q4_0, IQ4_XS, Q3_K_M, F16 or BF16 file",
            },
        })?;
        if !(1..1 << 40).contains(&elements) || encoding.quant().is_some_and(|q| !columns.is_multiple_of(q.group())) {
            return Err(self.damaged(format!("the tensor {name} cannot have the shape {shape:?} in {encoding}")));
        }
        let start = u64::from_le_bytes(self.array()?) as usize;
        Ok(TensorInfo { name, shape, encoding, bytes: start..start.saturating_add(encoding.bytes(elements)) })
    }

    fn damaged(&self, problem: String) -> Error {
        Error::damaged(self.path, problem)
    }
}

/// JSON would make a number that is not finite null, which counts as absent.
fn real(number: f64) -> Value {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}

/// The encoding of a ggml type, or else that type's name.
fn encoding(kind: u32) -> Result<Encoding, String> {
    const OTHERS: [(u32, &str); 13] = [
        (EARLY_MXFP4, "4 (Ollama's early MXFP4)"),
        (16, "IQ2_XXS"),
        (17, "IQ2_XS"),
        (18, "IQ3_XXS"),
        (19, "IQ1_S"),
        (22, "IQ2_S"),
        (29, "IQ1_M"),
        (34, "TQ1_0"),
        (35, "TQ2_0"),
        (40, "NVFP4"),
        (41, "Q1_0"),
        (42, "Q2_0"),
        (43, "F8_E4M3"),
    ];
    Ok(match kind {
        0 => Encoding::Float(Format::F32),
        1 => Encoding::Float(Format::F16),
        30 => Encoding::Float(Format::Bf16),
        2 => Encoding::Quantized(Quant::Q4_0),
        3 => Encoding::Quantized(Quant::Q4_1),
        6 => Encoding::Quantized(Quant::Q5_0),
        7 => Encoding::Quantized(Quant::Q5_1),
        8 => Encoding::Quantized(Quant::Q8_0),
        10 => Encoding::Quantized(Quant::Q2_K),
        11 => Encoding::Quantized(Quant::Q3_K),
        12 => Encoding::Quantized(Quant::Q4_K),
        13 => Encoding::Quantized(Quant::Q5_K),
        14 => Encoding::Quantized(Quant::Q6_K),
        20 => Encoding::Quantized(Quant::IQ4_NL),
        21 => Encoding::Quantized(Quant::IQ3_S),
        23 => Encoding::Quantized(Quant::IQ4_XS),
        39 => Encoding::Quantized(Quant::MXFP4),
        _ => return Err(OTHERS.iter().find(|other| other.0 == kind).map_or(kind.to_string(), |other| other.1.into())),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn block_types_have_the_ids_of_the_gguf_package() {
        let blocks: Value = serde_json::from_str(include_str!("../../../../tests/fixtures/gguf/blocks.json")).unwrap();
        for quant in Quant::ALL {
            let id = blocks[quant.to_string()]["id"].as_u64().unwrap();
            assert_eq!(encoding(id as u32), Ok(Encoding::Quantized(quant)));
        }
    }
}
