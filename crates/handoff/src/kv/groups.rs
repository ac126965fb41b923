//! A model's groups of KV, as a file has them.

use rekindle_engine::{GroupKind, Model, PAGE_TOKENS};
use rekindle_kernels::{AttentionShape, KvGroup};

use crate::{Error, Result, WindowHeader};

pub(super) struct Groups<'a> {
    pub full: Option<AttentionShape>,
    windows: &'a [KvGroup],
}

impl<'a> Groups<'a> {
    pub fn of(model: &'a Model) -> Result<Self> {
        match model.kv_groups.split_at(model.kv_groups.partition_point(|group| group.window.is_none())) {
            (full @ ([] | [_]), windows) => Ok(Self { full: full.first().map(|group| group.shape), windows }),
            _ => Err(Error::invalid("method", "cannot be kv for full-attention layers of several shapes; use text")),
        }
    }

    /// The layers, KV heads and head size of the full-attention layers.
    pub fn full_shape(&self) -> [usize; 3] {
        self.full.map_or([0; 3], |shape| [shape.layers, shape.kv_heads, shape.head_dim])
    }

    /// What a file of so many `positions` has of each window group: whole pages, as the cache shares and stores them.
    pub fn window_headers(&self, positions: usize) -> Vec<WindowHeader> {
        let header = |&KvGroup { shape: AttentionShape { layers, kv_heads, head_dim, .. }, window }: &KvGroup| {
            let positions = positions - GroupKind::of(window).pages_before(positions).start * PAGE_TOKENS;
            Some(WindowHeader { window: window?, layers, kv_heads, head_dim, positions })
        };
        self.windows.iter().filter_map(header).collect()
    }
}

/// How many of a file's last `positions` every head must keep. Beside windows, whose pages lie at fixed positions, a
/// packed prefix has to end with a page.
pub(super) fn unpacked_end(model: &Model, positions: usize) -> usize {
    if model.has_windows() { positions % PAGE_TOKENS } else { 0 }
}
