//! How a file stores KV: a section for the full-attention layers, one for each group of window layers, one for the
//! recurrent layers, and the tokens.

pub(crate) mod body;
pub(crate) mod floats;
mod kept;
mod quantize;
mod rotation;
pub(crate) mod state;
pub(crate) mod windows;

use body::Body;
pub(crate) use kept::Kept;
pub(crate) use rotation::Rotations;
use safetensors::Dtype;

use super::container::{Container, Part};
use super::header::KvHeader;
use crate::{Error, Recipe, Result};

pub(super) const TOKENS: &str = "tokens";

/// The names of all tensors that may hold keys, values or state.
pub(super) fn tensors(header: &KvHeader) -> Vec<String> {
    body::TENSORS
        .into_iter()
        .chain(state::TENSORS)
        .map(String::from)
        .chain((0..header.windows.len()).flat_map(windows::names))
        .collect()
}

/// Whether the tensors are those that the header promises.
pub(super) fn check(container: &Container, header: &KvHeader, recipe: &Recipe) -> Result<()> {
    tokens(container, header, recipe)?;
    windows::read(container, header)?;
    state::read(container, header)?;
    Body::read(container, header, recipe).map(drop)
}

pub(crate) fn tokens_part(tokens: &[u32]) -> Part {
    let bytes = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
    Part { name: TOKENS.into(), dtype: Dtype::U32, shape: vec![tokens.len()], bytes }
}

/// The tokens that the KV stands for and those after it, or none in a file without its text.
pub(crate) fn tokens(container: &Container, header: &KvHeader, recipe: &Recipe) -> Result<Vec<u32>> {
    if recipe.no_text {
        let needed = || Error::damaged("it leaves tokens to be recomputed, but does not have them");
        return (header.recomputed == 0).then(Vec::new).ok_or_else(needed);
    }
    Ok(decode_tokens(&container.tensor(TOKENS, Dtype::U32, &[header.tokens()])?))
}

pub(super) fn decode_tokens(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|&token| u32::from_le_bytes(token)).collect()
}
