//! Rotary embeddings and paged attention.

use super::{DeviceOps, KvStorage, Norm};
use crate::{AttentionShape, Mask, Result};

/// A rotary embedding, with one entry in each vector for each pair of a head's elements.
pub struct Rotary<B: DeviceOps> {
    /// Radians per position. Zero leaves a pair unrotated.
    pub frequencies: B::Vector,
    /// What the cosine and the sine are multiplied by, as YaRN and LongRoPE ask.
    pub magnitudes: B::Vector,
}

impl<B: DeviceOps> Rotary<B> {
    pub fn new(backend: &mut B, frequencies: &[f32], magnitudes: &[f32]) -> Result<Self> {
        assert_eq!(frequencies.len(), magnitudes.len(), "each frequency has a magnitude");
        Ok(Self { frequencies: backend.vector(frequencies)?, magnitudes: backend.vector(magnitudes)? })
    }

    /// One that only rotates.
    pub fn plain(backend: &mut B, frequencies: &[f32]) -> Result<Self> {
        Self::new(backend, frequencies, &vec![1.0; frequencies.len()])
    }
}

/// Norms of width `head_dim` that each head passes, before any rotation.
pub struct HeadNorms<B: DeviceOps> {
    pub query: Option<Norm<B>>,
    pub key: Option<Norm<B>>,
    pub value: Option<Norm<B>>,
}

/// A factor that grows in steps: `factors[position / step]`, or the last one beyond them.
pub struct PositionScales<B: DeviceOps> {
    pub step: usize,
    pub factors: B::Vector,
}

/// All that attention needs to know of a layer.
pub struct AttentionLayer<B: DeviceOps> {
    /// Which of the batch's groups has its page tables.
    pub group: usize,
    /// Where its keys and values lie among the layers of a page.
    pub layer: usize,
    /// If not, its rows hold only queries, and it reads the keys and values that an earlier layer stored.
    pub stores_kv: bool,
    pub norms: HeadNorms<B>,
    /// What queries are multiplied by after their rotation.
    pub query_scales: Option<PositionScales<B>>,
    /// In a group with a window, it reaches no further back than that.
    pub mask: Mask,
    /// Scores are `q·k / score_divisor`.
    pub score_divisor: f32,
    /// A logit for each query head that joins the softmax beside the scores, and has no value.
    pub sinks: Option<B::Vector>,
}

impl<B: DeviceOps> AttentionLayer<B> {
    /// A layer of the first group with no norms, no sinks and the usual scale.
    pub fn plain(layer: usize, head_dim: usize, mask: Mask) -> Self {
        Self {
            group: 0,
            layer,
            stores_kv: true,
            norms: HeadNorms { query: None, key: None, value: None },
            query_scales: None,
            mask,
            score_divisor: (head_dim as f32).sqrt(),
            sinks: None,
        }
    }

    /// The values in a row of its input: queries alone, if it reads another layer's KV.
    pub fn row_width(&self, shape: AttentionShape) -> usize {
        if self.stores_kv { shape.qkv_width() } else { shape.query_width() }
    }
}

/// `pages` is always the pool of the layer's group.
pub trait AttentionOps: KvStorage {
    /// For each row, the cosines and then the sines of its position times each frequency, that product taken in f32.
    fn angles(&mut self, batch: &Self::Batch, rotary: &Rotary<Self>, out: &mut Self::Floats) -> Result<()>;

    /// Normalizes the heads of `qkv`, rotates its queries and keys, and writes each row's keys and values to its slot.
    /// Afterwards `qkv` is good only for [`attend`](Self::attend) and [`weigh_keys`](Self::weigh_keys).
    ///
    /// Rotation pairs element `i` of a head with element `i + head_dim / 2`. A value that is not finite in the model's
    /// format is stored as zero and its head's key as NaN: rows that see the slot still fail, and kernels can give
    /// unseen slots a weight of zero without meeting `0 × NaN`. Keys and values are rounded to the model's
    /// format first, and then as [`KvFormat::round`](crate::KvFormat::round) says.
    fn rotate_and_store(
        &mut self,
        batch: &Self::Batch,
        layer: &AttentionLayer<Self>,
        qkv: &mut Self::Floats,
        angles: &Self::Floats,
        pages: &mut Self::Pages,
    ) -> Result<()>;

    /// The softmax of the scores times the values, for each query head, over the span's packed prefix and visible slots.
    fn attend(
        &mut self,
        batch: &Self::Batch,
        layer: &AttentionLayer<Self>,
        qkv: &Self::Floats,
        pages: &Self::Pages,
        out: &mut Self::Operand,
    ) -> Result<()>;

    /// Gives `out` one list for each of the batch's probes, and appends to it this layer's weights, head by head.
    /// The layer's group has no window. Its sinks play no part.
    fn weigh_keys(
        &mut self,
        batch: &Self::Batch,
        layer: &AttentionLayer<Self>,
        qkv: &Self::Floats,
        pages: &Self::Pages,
        out: &mut Vec<Vec<u64>>,
    ) -> Result<()>;
}
