//! The last window of each group of window layers. It is always stored as the cache had it.

use rekindle_kernels::DenseKv;

use crate::Result;
use crate::file::container::{Container, Part};
use crate::file::header::{KvHeader, WindowHeader};

pub(super) fn names(index: usize) -> [String; 2] {
    ["keys", "values"].map(|tensor| format!("windows.{index}.{tensor}"))
}

fn shape(window: &WindowHeader) -> [usize; 4] {
    [window.layers, window.kv_heads, window.positions, window.head_dim]
}

/// `windows` has the KV of each of the header's.
pub(crate) fn encode(header: &KvHeader, windows: &[DenseKv]) -> Vec<Part> {
    let parts = |(index, (window, kv)): (usize, (&WindowHeader, &DenseKv))| {
        let (dtype, shape) = (header.dtype, shape(window));
        let tensors = names(index).into_iter().zip([kv.keys.clone(), kv.values.clone()]);
        tensors.map(move |(name, bytes)| Part { name, dtype, shape: shape.into(), bytes })
    };
    header.windows.iter().zip(windows).enumerate().flat_map(parts).collect()
}

pub(crate) fn read(container: &Container, header: &KvHeader) -> Result<Vec<DenseKv>> {
    let read = |(index, window): (usize, &WindowHeader)| {
        let [keys, values] = names(index).map(|name| container.tensor(&name, header.dtype, &shape(window)));
        Ok(DenseKv { format: header.format()?, tokens: window.positions, keys: keys?, values: values? })
    };
    header.windows.iter().enumerate().map(read).collect()
}
