//! A recurrent layer's weights, as the kernels read them.

use std::ops::Range;

use crate::cpu::convolution::{Convolution, TILE};
use crate::cpu::memory::{Arena, Region};
use crate::cpu::scan::Rule;
use crate::state::{InputColumns, Recurrence, RecurrentShape};
use crate::{KeyHeadOrder, RecurrentWeights, Result};

pub struct RecurrentLayer {
    pub shape: RecurrentShape,
    pub(super) columns: InputColumns,
    pub(super) logged_width: usize,
    /// Which of a span's pages has its state.
    pub(super) index: usize,
    /// In the order of [`Convolution::weights`], with zeros to fill the last tile.
    conv: Region,
    /// One for each value head, if the layer has matrices.
    pub(super) heads: Vec<Head>,
    pub(super) norm_width: usize,
    pub(super) norm_gain: Vec<f32>,
    pub(super) norm_epsilon: f32,
}

pub struct Head {
    pub key_head: usize,
    pub rule: Rule,
    pub decay_rate: f32,
    pub step_bias: f32,
}

impl RecurrentLayer {
    pub fn new(arena: &mut Arena, weights: RecurrentWeights) -> Result<Self> {
        let RecurrentWeights { shape, layer, conv, conv_bias, heads } = weights;
        shape.check()?;
        let (channels, taps) = (shape.conv_channels(), shape.taps);
        assert!(shape.kind == Recurrence::TokenShift || conv.len() == channels * taps, "the taps have another shape");
        assert_eq!(heads.is_some(), shape.matrix_values() > 0, "the layer's kind has other weights");
        let mut memory = arena.take(channels.div_ceil(TILE) * (1 + taps) * size_of::<[f32; TILE]>())?;
        let tiles: &mut [[f32; TILE]] = bytemuck::cast_slice_mut(&mut memory);
        for (channel, weights) in conv.chunks(taps).enumerate() {
            let bias = conv_bias.map_or(0.0, |bias| bias[channel]);
            for (row, &weight) in tiles[channel / TILE * (1 + taps)..].iter_mut().zip([bias].iter().chain(weights)) {
                row[channel % TILE] = weight;
            }
        }
        let each_head = heads.iter().flat_map(|heads| {
            (0..shape.value_heads).map(|head| Head {
                key_head: match heads.order {
                    KeyHeadOrder::Grouped => head / (shape.value_heads / shape.key_heads),
                    KeyHeadOrder::Tiled => head % shape.key_heads,
                },
                rule: match shape.kind {
                    Recurrence::DeltaNet => Rule::Delta,
                    _ => Rule::Additive { skip: heads.skip[head] },
                },
                decay_rate: heads.decay_rates[head],
                step_bias: heads.step_bias[head],
            })
        });
        let (norm_width, norm_gain, norm_epsilon) =
            heads.map(|heads| (heads.norm_width, heads.norm_gain.to_vec(), heads.norm_epsilon)).unwrap_or_default();
        let (columns, logged_width, heads) = (shape.columns(), shape.logged_width(), each_head.collect());
        Ok(Self {
            shape,
            columns,
            logged_width,
            index: layer,
            conv: memory,
            heads,
            norm_width,
            norm_gain,
            norm_epsilon,
        })
    }

    /// The column of an input row at which the convolution's channels start, unless they are a product of two parts.
    pub(super) fn first_channel(&self) -> usize {
        self.columns.q.start.min(self.columns.v.start)
    }

    /// The convolution's channels for `count` columns of a `part` of the row, from its `first` on.
    pub(super) fn channels(&self, part: &Range<usize>, first: usize, count: usize) -> Range<usize> {
        let start = part.start - self.first_channel() + first;
        start..start + count
    }

    /// That of some `channels`, which start a tile.
    pub(super) fn convolution(&self, channels: &Range<usize>) -> Convolution<'_> {
        let taps = self.shape.taps;
        let weights = self.conv.get(channels.start / TILE * (1 + taps)..channels.end.div_ceil(TILE) * (1 + taps));
        Convolution { weights, taps, activated: !self.heads.is_empty() }
    }
}
