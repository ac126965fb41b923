//! The state of the recurrent layers. It is always stored as the cache had it.

use bytes::Bytes;
use rekindle_kernels::state::DenseState;
use safetensors::Dtype;

use crate::Result;
use crate::file::container::{Container, Part};
use crate::file::header::{KvHeader, StateHeader};

pub(super) const TENSORS: [&str; 2] = ["state.matrices", "state.inputs"];

/// The type and shape of each of the [`TENSORS`].
fn types(header: &KvHeader, state: &StateHeader) -> [(Dtype, Vec<usize>); 2] {
    let StateHeader { layers, heads, key_dim, value_dim, inputs, input_width, .. } = *state;
    let tiles = if key_dim > 0 { value_dim / StateHeader::TILE_COLUMNS } else { 0 };
    [
        (Dtype::F32, vec![layers, heads, tiles, key_dim, StateHeader::TILE_COLUMNS]),
        (header.dtype, vec![layers, inputs, input_width]),
    ]
}

/// `states` has one for each layer of the header's state.
pub(crate) fn encode(header: &KvHeader, states: &[DenseState]) -> Vec<Part> {
    let joined = |of: fn(&DenseState) -> &[u8]| Bytes::from(Vec::from_iter(states.iter().map(of)).concat());
    let tensors = TENSORS.into_iter().zip([joined(|state| &state.matrices), joined(|state| &state.log)]);
    let parts = tensors.zip(header.state.iter().flat_map(|state| types(header, state)));
    let parts = parts.map(|((name, bytes), (dtype, shape))| Part { name: name.into(), dtype, shape, bytes });
    parts.filter(|part| !part.bytes.is_empty()).collect()
}

/// Each layer's state, with its log in the header's format.
pub(crate) fn read(container: &Container, header: &KvHeader) -> Result<Vec<DenseState>> {
    let Some(state) = &header.state else { return Ok(Vec::new()) };
    let read = |name: &str, (dtype, shape): &(Dtype, Vec<usize>)| match shape.contains(&0) {
        true => Ok(Bytes::new()),
        false => container.tensor(name, *dtype, shape),
    };
    let types = types(header, state);
    let (matrices, logs) = (read(TENSORS[0], &types[0])?, read(TENSORS[1], &types[1])?);
    let layer = |index: usize| {
        let share = |all: &Bytes| all.slice(all.len() / state.layers * index..all.len() / state.layers * (index + 1));
        DenseState { pending: state.pending, matrices: share(&matrices), log: share(&logs) }
    };
    Ok((0..state.layers).map(layer).collect())
}
