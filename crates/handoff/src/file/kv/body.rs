//! The tensors that hold the full-attention layers' kept keys and values, one head after another.
//!
//! A head's first entries are stored as the cache had them: all of them, or with `bits` only the attention sinks.

use std::ops::Range;

use bytes::Bytes;
use rayon::prelude::*;
use rekindle_kernels::{DenseKv, Format};
use safetensors::Dtype;

use super::floats::{self, decode, require_finite};
use super::kept::{KEPT, Kept};
use super::quantize::{Along, Quantized, Scheme};
use super::rotation::{Rotation, Rotations};
use crate::file::container::{Container, Part};
use crate::file::header::KvHeader;
use crate::{Error, Quantizer, Recipe, Result};

/// The first tokens take in attention that has nowhere else to go, and a model falls apart without them.
pub(crate) const SINKS: usize = 4;

/// The first seven hold a run of bytes for each head, and a [`Share`] is in this order.
pub(super) const TENSORS: [&str; 8] =
    ["keys", "values", "key_means", "key_codes", "key_ranges", "value_codes", "value_ranges", KEPT];
type Share<T> = [T; 7];

/// One head's kept entries, with rotated keys.
pub(crate) struct Head {
    pub keys: Vec<f32>,
    pub values: Vec<f32>,
}

/// What decides the tensors' sizes.
#[derive(Clone, Copy)]
struct TensorFormat {
    format: Format,
    dtype: Dtype,
    head_dim: usize,
    /// For keys and for values.
    schemes: Option<[Scheme; 2]>,
}

impl TensorFormat {
    fn new(header: &KvHeader, recipe: &Recipe) -> Result<Self> {
        let keys_along = if recipe.quantizer == Some(Quantizer::PerToken) { Along::Channels } else { Along::Tokens };
        let schemes = |bits| [keys_along, Along::Channels].map(|along| Scheme { bits, along, width: header.head_dim });
        let schemes = recipe.bits.map(schemes);
        Ok(Self { format: header.format()?, dtype: header.dtype, head_dim: header.head_dim, schemes })
    }

    fn exact(self, entries: usize) -> usize {
        if self.schemes.is_some() { entries.min(SINKS) } else { entries }
    }

    fn per_channel(self) -> bool {
        self.schemes.is_some_and(|[keys, _]| keys.along == Along::Tokens)
    }

    /// Each tensor's type, and the elements in one of its rows.
    fn columns(self) -> Share<(Dtype, usize)> {
        let (entry, code, range) = ((self.dtype, self.head_dim), (Dtype::U8, 1), (Dtype::F16, 2));
        [entry, entry, (Dtype::F32, self.head_dim), code, range, code, range]
    }

    /// The rows that a head of so many entries has in each tensor.
    fn rows(self, entries: usize) -> Share<usize> {
        let (exact, rest) = (self.exact(entries), entries - self.exact(entries));
        let Some([keys, values]) = self.schemes else { return [exact, exact, 0, 0, 0, 0, 0] };
        let means = usize::from(self.per_channel());
        [exact, exact, means, keys.code_bytes(rest), keys.groups(rest), values.code_bytes(rest), values.groups(rest)]
    }

    fn encode(self, dense: &DenseKv, head: usize, positions: &[usize], rotation: &Rotation) -> Share<Vec<u8>> {
        let entry_bytes = self.head_dim * self.format.size();
        let gather = |tensor: &[u8], positions: &[usize]| {
            let entry = |position: &usize| &tensor[(head * dense.tokens + position) * entry_bytes..][..entry_bytes];
            positions.iter().map(entry).collect::<Vec<_>>().concat()
        };
        let (exact, rest) = positions.split_at(self.exact(positions.len()));
        let [mut keys, values] =
            [&dense.keys, &dense.values].map(|tensor| decode(&gather(tensor, rest), self.format).collect::<Vec<_>>());
        let mut means = Vec::new();
        if self.per_channel() {
            rotation.undo(&mut keys, rest);
            means = take_out_means(&mut keys, self.head_dim);
        }
        let [keys, values]: [Quantized; 2] =
            self.schemes.map(|schemes| [schemes[0].quantize(&keys), schemes[1].quantize(&values)]).unwrap_or_default();
        let [exact_keys, exact_values] = [&dense.keys, &dense.values].map(|tensor| gather(tensor, exact));
        let means = floats::encode(&means, Format::F32);
        [exact_keys, exact_values, means, keys.codes, keys.ranges, values.codes, values.ranges]
    }
}

/// A channel's bias may be hundreds, where an offset in f16 has no precision left for what varies around it.
fn take_out_means(keys: &mut [f32], head_dim: usize) -> Vec<f32> {
    let count = (keys.len() / head_dim).max(1) as f64;
    let sum = |channel: usize| keys.iter().skip(channel).step_by(head_dim).map(|&x| f64::from(x)).sum::<f64>();
    let means: Vec<f32> = (0..head_dim).map(|channel| (sum(channel) / count) as f32).collect();
    keys.iter_mut().zip(means.iter().cycle()).for_each(|(key, mean)| *key -= mean);
    means
}

pub(crate) fn encode(
    dense: &DenseKv,
    kept: &Kept,
    header: &KvHeader,
    recipe: &Recipe,
    rotations: &Rotations,
) -> Result<Vec<Part>> {
    let tensor_format = TensorFormat::new(header, recipe)?;
    let encode_head = |head| tensor_format.encode(dense, head, &kept.of(head).collect::<Vec<_>>(), rotations.of(head));
    let tensors: Share<Bytes> = if recipe.bits.is_none() && kept.is_all() && kept.positions() == dense.tokens {
        std::array::from_fn(|index| [&dense.keys, &dense.values].get(index).map_or(Bytes::new(), |&all| all.clone()))
    } else {
        let heads: Vec<_> = (0..header.heads()).into_par_iter().map(encode_head).collect();
        std::array::from_fn(|index| heads.iter().map(|head| &head[index][..]).collect::<Vec<_>>().concat().into())
    };
    let [.., key_ranges, _, value_ranges] = &tensors;
    if require_finite(Format::F16, [key_ranges, value_ranges]).is_err() {
        return Err(Error::invalid("bits", "cannot hold this model's KV, which is too large for f16; leave it out"));
    }
    let part = |((name, (dtype, columns)), bytes): ((&str, (Dtype, usize)), Bytes)| Part {
        name: name.into(),
        dtype,
        shape: vec![bytes.len() * 8 / (dtype.bitsize() * columns), columns],
        bytes,
    };
    Ok(TENSORS
        .into_iter()
        .zip(tensor_format.columns())
        .zip(tensors)
        .map(part)
        .filter(|part| part.shape[0] > 0)
        .collect())
}

/// A file's tensors, known to have the sizes that its header implies.
pub(crate) struct Body {
    pub kept: Kept,
    tensor_format: TensorFormat,
    tensors: Share<Bytes>,
    /// Each head's bytes in each tensor.
    shares: Vec<Share<Range<usize>>>,
}

impl Body {
    pub fn read(container: &Container, header: &KvHeader, recipe: &Recipe) -> Result<Self> {
        let (tensor_format, kept) = (TensorFormat::new(header, recipe)?, Kept::read(container, header)?);
        let totals = kept.lengths().map(|entries| tensor_format.rows(entries));
        let totals = totals.fold([0; _], |totals: Share<usize>, rows| std::array::from_fn(|i| totals[i] + rows[i]));
        let mut tensors = Share::<Bytes>::default();
        for (index, (dtype, columns)) in tensor_format.columns().into_iter().enumerate().filter(|&(i, _)| totals[i] > 0)
        {
            tensors[index] = container.tensor(TENSORS[index], dtype, &[totals[index], columns])?;
        }

        let (row_bytes, mut ends) =
            (tensor_format.columns().map(|(dtype, columns)| dtype.bitsize() / 8 * columns), [0; 7]);
        let share = |entries| {
            let rows = tensor_format.rows(entries);
            std::array::from_fn(|index| {
                let start = ends[index];
                ends[index] += rows[index] * row_bytes[index];
                start..ends[index]
            })
        };
        Ok(Self { shares: kept.lengths().map(share).collect(), kept, tensor_format, tensors })
    }

    /// The keys and values without a copy, if they are all stored in `format`.
    pub fn stored_as(&self, format: Format) -> Option<(Bytes, Bytes)> {
        let [keys, values, ..] = &self.tensors;
        (self.tensor_format.schemes.is_none() && self.tensor_format.format == format)
            .then(|| (keys.clone(), values.clone()))
    }

    pub fn head(&self, head: usize, rotations: &Rotations) -> Head {
        let TensorFormat { format, head_dim, schemes, .. } = self.tensor_format;
        let [keys, values, means, key_codes, key_ranges, value_codes, value_ranges] =
            std::array::from_fn(|index| &self.tensors[index][self.shares[head][index].clone()]);
        let [mut keys, mut values] = [keys, values].map(|exact| decode(exact, format).collect::<Vec<_>>());
        if let Some([key_scheme, value_scheme]) = schemes {
            let exact = keys.len();
            let rest: Vec<usize> = self.kept.of(head).skip(exact / head_dim).collect();
            key_scheme.restore(rest.len(), key_codes, key_ranges, &mut keys);
            value_scheme.restore(rest.len(), value_codes, value_ranges, &mut values);
            if self.tensor_format.per_channel() {
                let means: Vec<f32> = decode(means, Format::F32).collect();
                for key in keys[exact..].chunks_exact_mut(head_dim) {
                    key.iter_mut().zip(&means).for_each(|(key, mean)| *key += mean);
                }
                rotations.of(head).apply(&mut keys[exact..], &rest);
            }
        }
        Head { keys, values }
    }
}
