//! The kinds of recurrent layers, and the rows that they take in.

use std::ops::Range;

use crate::{Error, Result};

/// What a layer computes for each token. `conv` is a causal convolution of each channel by itself, which takes the
/// tokens before the first as zeros. Each value head has a matrix `S` of `key_dim × value_dim`, and `dt` is
/// `softplus(a + step_bias)`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Recurrence {
    /// Gated DeltaNet. A row is `[q, k, v, z, b, a]`.
    ///
    /// 1. `q, k, v = silu(conv(q, k, v))`. Each head of `q` and `k` is divided by `sqrt(sum of squares + 1e-6)`, and `q`
    ///    also by `sqrt(key_dim)`.
    /// 2. `S *= exp(decay_rate × dt)`, and then `S += k ⊗ sigmoid(b) (v − Sᵀk)`.
    /// 3. The output is `norm(Sᵀq) × silu(z)`.
    DeltaNet,
    /// Mamba-2, whose `x`, `B`, `C` and groups are called `v`, `k`, `q` and key heads here. A row is `[z, v, k, q, a]`.
    ///
    /// 1. `v, k, q = silu(conv(v, k, q))`
    /// 2. `S *= exp(decay_rate × dt)`, and then `S += k ⊗ dt v`.
    /// 3. The output is `norm((Sᵀq + skip × v) × silu(z))`.
    Mamba2,
    /// LFM2's gated short convolution, which has no matrices. A row is `[k, z, v]`, and the output `z × conv(k × v)`.
    ShortConv,
    /// Has neither matrices nor weights. A row is `[v]`, and the output is the `v` of the token before.
    TokenShift,
}

impl Recurrence {
    /// A drafter reads a token shift with a span of one row, which confirms nothing and may come between any two steps.
    /// What that span logs must not replace a row that the next step's snapshots need.
    pub(crate) fn spare_log_rows(self) -> usize {
        usize::from(self == Self::TokenShift)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RecurrentShape {
    pub kind: Recurrence,
    /// Without matrices it is 0.
    pub key_heads: usize,
    /// A multiple of [`TILE_COLUMNS`](Self::TILE_COLUMNS), and at most [`MAX_KEY_DIM`](Self::MAX_KEY_DIM).
    pub key_dim: usize,
    /// A multiple of `key_heads`. Without matrices it is 1.
    pub value_heads: usize,
    /// With matrices, a multiple of [`TILE_COLUMNS`](Self::TILE_COLUMNS).
    pub value_dim: usize,
    /// The tokens that the convolution sees, the current one included: 2 to [`MAX_TAPS`](Self::MAX_TAPS).
    pub taps: usize,
}

/// Where each part lies in a layer's input row. The parts that a kind lacks are empty.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct InputColumns {
    pub q: Range<usize>,
    pub k: Range<usize>,
    pub v: Range<usize>,
    pub z: Range<usize>,
    pub b: Range<usize>,
    pub a: Range<usize>,
}

impl InputColumns {
    /// The columns with one value for each head, which end the row.
    pub fn per_head(&self) -> Range<usize> {
        self.a.end - self.a.len() - self.b.len()..self.a.end
    }
}

impl RecurrentShape {
    /// A head's matrix is stored in tiles of so many value columns.
    pub const TILE_COLUMNS: usize = 16;
    pub const MAX_KEY_DIM: usize = 256;
    pub const MAX_TAPS: usize = 8;

    pub fn short_conv(width: usize, taps: usize) -> Self {
        Self { kind: Recurrence::ShortConv, key_heads: 0, key_dim: 0, value_heads: 1, value_dim: width, taps }
    }

    pub fn token_shift(width: usize) -> Self {
        Self { kind: Recurrence::TokenShift, ..Self::short_conv(width, 2) }
    }

    /// Fails if no back end has kernels for this shape.
    pub(crate) fn check(&self) -> Result<()> {
        let Self { key_dim, value_dim, taps, .. } = *self;
        let (most_taps, most_key_dim, tile) = (Self::MAX_TAPS, Self::MAX_KEY_DIM, Self::TILE_COLUMNS);
        if !(2..=most_taps).contains(&taps) {
            return Err(Error::Unsupported(format!(
                "a convolution has {taps} taps; the kernels take 2 to {most_taps}"
            )));
        }
        let whole_tiles = key_dim.is_multiple_of(tile) && value_dim.is_multiple_of(tile);
        if self.matrix_values() > 0 && !(whole_tiles && key_dim <= most_key_dim) {
            return Err(Error::Unsupported(format!(
                "a recurrent head has keys of {key_dim} and values of {value_dim}; the kernels take multiples of {tile}, \
                 and keys of up to {most_key_dim}"
            )));
        }
        Ok(())
    }

    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_dim
    }

    /// The width of `v`, and of the layer's output.
    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The values in the matrices of all heads.
    pub fn matrix_values(&self) -> usize {
        self.key_dim * self.value_width()
    }

    /// The channels of the convolution: `q`, `k` and `v` in the order of the row, or else one for each column of `v`.
    pub fn conv_channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// The width of a row of the log, which has the inputs of the convolution and then [`InputColumns::per_head`].
    pub fn logged_width(&self) -> usize {
        self.conv_channels() + self.columns().per_head().len()
    }

    pub fn input_width(&self) -> usize {
        let InputColumns { q, k, v, z, b, a } = self.columns();
        [q, k, v, z, b, a].into_iter().map(|part| part.len()).sum()
    }

    pub fn columns(&self) -> InputColumns {
        let (keys, values, heads, mut end) = (self.key_width(), self.value_width(), self.value_heads, 0);
        let mut next = |width: usize| {
            end += width;
            end - width..end
        };
        // Fields are evaluated in the order in which they are written.
        match self.kind {
            Recurrence::DeltaNet => InputColumns {
                q: next(keys),
                k: next(keys),
                v: next(values),
                z: next(values),
                b: next(heads),
                a: next(heads),
            },
            Recurrence::Mamba2 => InputColumns {
                z: next(values),
                v: next(values),
                k: next(keys),
                q: next(keys),
                b: next(0),
                a: next(heads),
            },
            Recurrence::ShortConv => {
                InputColumns { k: next(values), z: next(values), v: next(values), ..InputColumns::default() }
            }
            Recurrence::TokenShift => InputColumns { v: next(values), ..InputColumns::default() },
        }
    }
}
