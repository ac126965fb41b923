//! The header of a safetensors file.

use std::path::Path;

use rekindle_kernels::{Encoding, Format};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::entry::Entry;
use crate::{Error, Result};

/// `file` is the whole file.
pub fn entries(path: &Path, file: &[u8]) -> Result<Vec<(String, Entry)>> {
    let (length, header) =
        SafeTensors::read_metadata(file).map_err(|error| Error::damaged(path, explain(&error, file)))?;
    let data = size_of::<u64>() + length;
    let entries = header.tensors().into_iter().map(|(name, info)| {
        let encoding = match info.dtype {
            Dtype::F32 => Ok(Encoding::Float(Format::F32)),
            Dtype::F16 => Ok(Encoding::Float(Format::F16)),
            Dtype::BF16 => Ok(Encoding::Float(Format::Bf16)),
            other => Err(other.to_string()),
        };
        (name, Entry::new(encoding, info.shape.clone(), data + info.data_offsets.0..data + info.data_offsets.1))
    });
    Ok(entries.collect())
}

fn explain(error: &SafeTensorError, bytes: &[u8]) -> String {
    match error {
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => {
            format!("it has {} bytes, which is not the length that its header gives", bytes.len())
        }
        other => other.to_string(),
    }
}
