//! The outside of a context file: a safetensors file with one entry of metadata and a checksum over all of it.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use bytesize::ByteSize;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};

use crate::{Error, Result};

const METADATA_KEY: &str = "rekindle";
pub(super) const CHECKSUM: &str = "checksum";
const LENGTH_BYTES: usize = size_of::<u64>();
const MAX_HEADER: ByteSize = ByteSize::mib(1);
/// Above the KV of a million tokens in any supported model.
const MAX_FILE: ByteSize = ByteSize::tib(1);

/// A tensor on its way into a file.
pub(crate) struct Part {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

impl Part {
    pub fn bytes(name: &str, bytes: Vec<u8>) -> Self {
        Self { name: name.into(), dtype: Dtype::U8, shape: vec![bytes.len()], bytes: bytes.into() }
    }
}

/// The start of a file, which says what the rest holds.
#[derive(Clone)]
pub(crate) struct Index {
    tensors: Metadata,
    data_start: usize,
}

impl Index {
    /// Reads the index into `start`, and no further.
    pub fn read(reader: &mut impl Read, start: &mut Vec<u8>) -> Result<Self> {
        reader.take(LENGTH_BYTES as u64 + 1).read_to_end(start)?;
        let Some(header_bytes) = header_bytes(start) else {
            let problem =
                if start.is_empty() { "is empty" } else { "is not one that Rekindle wrote, or its start is damaged" };
            return Err(Error::Refused(format!("{problem}; make one with rekindle pack")));
        };
        reader.take(header_bytes as u64 - 1).read_to_end(start)?;
        let data_start = LENGTH_BYTES + header_bytes;
        if start.len() < data_start {
            return Err(cut(start.len(), data_start));
        }
        let tensors = serde_json::from_slice(&start[LENGTH_BYTES..]);
        let tensors: Metadata = tensors.map_err(|cause| Error::damaged(format!("its index is wrong ({cause})")))?;
        if tensors.data_len() as u64 > MAX_FILE.as_u64() {
            return Err(Error::damaged(format!("it claims {} bytes, above {MAX_FILE}", tensors.data_len())));
        }
        Ok(Self { tensors, data_start })
    }

    pub fn metadata(&self) -> Result<&str> {
        let entry = self.tensors.metadata().as_ref().and_then(|entries| entries.get(METADATA_KEY));
        let foreign = || Error::Refused("is safetensors, but damaged or not made by rekindle pack".to_owned());
        entry.map(String::as_str).ok_or_else(foreign)
    }

    pub fn file_bytes(&self) -> usize {
        self.data_start + self.tensors.data_len()
    }

    pub fn tensor_bytes(&self, name: &str) -> Option<usize> {
        self.range(name).map(|range| range.len())
    }

    /// Reads one tensor from the `file` that this is the index of, if it has one of at most `max_bytes`.
    pub fn read_blob(&self, file: &File, name: &str, max_bytes: usize) -> Result<Option<Bytes>> {
        let Some(range) = self.range(name).filter(|range| range.len() <= max_bytes) else { return Ok(None) };
        let mut bytes = vec![0; range.len()];
        file.read_exact_at(&mut bytes, range.start as u64)?;
        Ok(Some(bytes.into()))
    }

    fn range(&self, name: &str) -> Option<Range<usize>> {
        let (start, end) = self.tensors.info(name)?.data_offsets;
        Some(self.data_start + start..self.data_start + end)
    }

    fn checksum_range(&self) -> Result<Range<usize>> {
        self.range(CHECKSUM).ok_or_else(|| Error::damaged("it has no checksum"))
    }
}

/// The length of the header that follows, if `start` is that of a safetensors file. No text starts so.
pub(crate) fn header_bytes(start: &[u8]) -> Option<usize> {
    let (length, rest) = start.split_first_chunk()?;
    let length = u64::from_le_bytes(*length);
    (rest.starts_with(b"{") && (1..=MAX_HEADER.as_u64()).contains(&length)).then_some(length as usize)
}

fn cut(found: usize, expected: usize) -> Error {
    Error::Refused(format!("is cut short, at {found} of at least {expected} bytes; copy it again"))
}

/// A whole file whose checksum is right.
#[derive(Clone)]
pub(crate) struct Container {
    pub index: Index,
    pub bytes: Bytes,
    pub checksum: [u8; 32],
}

impl Container {
    pub fn new(metadata: String, mut parts: Vec<Part>) -> Result<Self> {
        parts.push(Part::bytes(CHECKSUM, vec![0; 32]));
        let views = parts.iter().map(|Part { name, dtype, shape, bytes }| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).expect("a part has the bytes of its shape"))
        });
        let entries = HashMap::from([(METADATA_KEY.to_owned(), metadata)]);
        let mut bytes = safetensors::serialize(views, Some(entries)).expect("the header is small");
        let index = Index::read(&mut bytes.as_slice(), &mut Vec::new())?;
        let place = index.checksum_range()?;
        let checksum = hash_around(&bytes, &place);
        bytes[place].copy_from_slice(&checksum);
        Ok(Self { index, bytes: bytes.into(), checksum })
    }

    /// Reads the rest of the file whose `index` was read into `bytes`.
    pub fn read(reader: impl Read, index: Index, mut bytes: Vec<u8>) -> Result<Self> {
        let (expected, rest) = (index.file_bytes(), index.tensors.data_len() + 1);
        // Memory is taken only as bytes arrive, so a size that is merely claimed costs nothing.
        if bytes.try_reserve_exact(rest).is_err() {
            return Err(Error::Refused(format!("claims {}, more than the memory holds", ByteSize(expected as u64))));
        }
        reader.take(rest as u64).read_to_end(&mut bytes)?;
        if bytes.len() < expected {
            return Err(cut(bytes.len(), expected));
        }
        if bytes.len() > expected {
            return Err(Error::damaged(format!("it goes on after its {expected} bytes")));
        }
        let place = index.checksum_range()?;
        let checksum = hash_around(&bytes, &place);
        if bytes[place] != checksum {
            return Err(Error::damaged("its checksum does not match, so it was altered"));
        }
        Ok(Self { index, bytes: bytes.into(), checksum })
    }

    /// The bytes of a tensor that must have this type and shape.
    pub fn tensor(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Result<Bytes> {
        let found = self.index.tensors.info(name).filter(|info| info.dtype == dtype && info.shape == shape);
        let range = found.and(self.index.range(name));
        let wrong = || Error::damaged(format!("it lacks the tensor {name} of {dtype} {shape:?}"));
        range.map(|range| self.bytes.slice(range)).ok_or_else(wrong)
    }

    /// The bytes of a tensor of any type and shape.
    pub fn blob(&self, name: &str) -> Option<Bytes> {
        self.index.range(name).map(|range| self.bytes.slice(range))
    }
}

fn hash_around(bytes: &[u8], gap: &Range<usize>) -> [u8; 32] {
    blake3::Hasher::new().update(&bytes[..gap.start]).update(&bytes[gap.end..]).finalize().into()
}
