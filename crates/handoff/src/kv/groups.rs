//! A model's groups of KV, as a file has them.

use rekindle_engine::{GroupKind, Model, PAGE_TOKENS};
use rekindle_kernels::state::{Recurrence, RecurrentShape};
use rekindle_kernels::{AttentionShape, KvGroup};

use crate::{Error, Result, StateHeader, WindowHeader};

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

/// What a file of so many `positions` has of the recurrent layers, if the last of those are still `pending`.
pub(super) fn state_header(model: &Model, positions: usize, pending: usize) -> Option<StateHeader> {
    let shape @ RecurrentShape { kind, key_dim, value_heads, value_dim, taps, .. } = model.spec.recurrent_shape()?;
    let kind = match kind {
        Recurrence::DeltaNet => "delta_net",
        Recurrence::Mamba2 => "mamba2",
        Recurrence::ShortConv => "short_conv",
        Recurrence::TokenShift => "token_shift",
    };
    let pending = if key_dim > 0 { pending } else { 0 };
    Some(StateHeader {
        kind: kind.to_owned(),
        layers: model.spec.recurrent_layer_count(),
        heads: value_heads,
        key_dim,
        value_dim,
        pending,
        inputs: positions.min(taps - 1 + pending),
        input_width: shape.logged_width(),
    })
}

/// How many of a file's last `positions` every head must keep. Beside windows or a state, which go by position, a
/// packed prefix has to end with a page.
pub(super) fn unpacked_end(model: &Model, positions: usize) -> usize {
    if model.resumes_anywhere() { 0 } else { positions % PAGE_TOKENS }
}
