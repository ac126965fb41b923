//! Number formats, and weights as a checkpoint stores them.

use std::fmt;
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::quant::{BLOCK, Quant, round_to_q4, round_to_q8};

/// A floating-point format. A back end keeps its KV and its unquantized matrices in one of these; sums are f32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Format {
    F32,
    F16,
    Bf16,
}

impl Format {
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// The value of this format nearest to `x`, ties to even.
    pub fn round(self, x: f32) -> f32 {
        match self {
            Self::F32 => x,
            Self::F16 => f16::from_f32(x).to_f32(),
            Self::Bf16 => bf16::from_f32(x).to_f32(),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}

/// How a tensor's bytes hold its values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Encoding {
    Float(Format),
    /// A back end keeps such weights quantized.
    Quantized(Quant),
}

impl Encoding {
    /// The bytes of `count` values, which are whole groups if they are quantized.
    pub fn bytes(self, count: usize) -> usize {
        match self {
            Self::Float(format) => count * format.size(),
            Self::Quantized(quant) => count / quant.group() * quant.group_bytes(),
        }
    }

    pub fn quant(self) -> Option<Quant> {
        match self {
            Self::Float(_) => None,
            Self::Quantized(quant) => Some(quant),
        }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(format) => format.fmt(f),
            Self::Quantized(quant) => quant.fmt(f),
        }
    }
}

/// The encodings that a tensor can be converted to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Conversion {
    Float(Format),
    Q8,
    Q4,
}

impl Conversion {
    pub fn encoding(self) -> Encoding {
        match self {
            Self::Float(format) => Encoding::Float(format),
            Self::Q8 => Encoding::Quantized(Quant::Q8_0),
            Self::Q4 => Encoding::Quantized(Quant::Q4_0),
        }
    }
}

impl fmt::Display for Conversion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(format) => format.fmt(f),
            Self::Q8 => f.write_str("q8"),
            Self::Q4 => f.write_str("q4"),
        }
    }
}

/// A row-major matrix in host memory. A linear layer's is `[outputs, inputs]`.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub encoding: Encoding,
    pub rows: usize,
    pub columns: usize,
    /// `rows × columns` little-endian values, at any alignment.
    pub bytes: &'a [u8],
}

impl<'a> Tensor<'a> {
    pub fn from_f32(values: &'a [f32], columns: usize) -> Self {
        let (rows, bytes) = (values.len() / columns, bytemuck::cast_slice(values));
        Self { encoding: Encoding::Float(Format::F32), rows, columns, bytes }
    }

    /// Some of the rows.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let row_bytes = self.encoding.bytes(self.columns);
        Self { rows: rows.len(), bytes: &self.bytes[rows.start * row_bytes..rows.end * row_bytes], ..*self }
    }

    /// Every element, widened, in row-major order.
    pub fn values(&self) -> impl Iterator<Item = f32> + use<'a> {
        self.blocks().flatten().take(self.rows * self.columns)
    }

    /// Writes the values to `out`, which has exactly their size in the new encoding.
    pub fn convert(&self, conversion: Conversion, out: &mut [u8]) {
        let encoding = conversion.encoding();
        assert!(encoding.quant().is_none() || self.columns.is_multiple_of(BLOCK), "rows are not whole blocks");
        assert_eq!(out.len(), encoding.bytes(self.rows * self.columns), "the result has another size");
        #[cfg(target_arch = "x86_64")]
        if (self.encoding, conversion) == (Encoding::Float(Format::Bf16), Conversion::Q8)
            && crate::quant::round_avx2::round_bf16_to_q8(self.bytes, out)
        {
            return;
        }
        for (values, out) in self.blocks().zip(out.chunks_mut(encoding.bytes(BLOCK))) {
            let mut copy = |bytes: &[u8]| out.copy_from_slice(&bytes[..out.len()]);
            match conversion {
                Conversion::Float(Format::F32) => copy(bytemuck::cast_slice(&values)),
                Conversion::Float(Format::F16) => {
                    let mut halves = [f16::ZERO; BLOCK];
                    halves.convert_from_f32_slice(&values);
                    copy(bytemuck::cast_slice(&halves));
                }
                Conversion::Float(Format::Bf16) => copy(bytemuck::cast_slice(&values.map(bf16::from_f32))),
                Conversion::Q8 => round_to_q8(&values, out),
                Conversion::Q4 => round_to_q4(&values, out),
            }
        }
    }

    /// The values in row-major order, and zeros to fill the last block.
    fn blocks(&self) -> impl Iterator<Item = [f32; BLOCK]> + use<'a> {
        let Self { encoding, bytes, .. } = *self;
        (0..(self.rows * self.columns).div_ceil(BLOCK)).map(move |index| match encoding {
            Encoding::Quantized(quant) => quant.weights(&quant.block(bytes, index)),
            Encoding::Float(Format::F32) => padded_block(bytes, index),
            Encoding::Float(Format::Bf16) => {
                padded_block::<u16>(bytes, index).map(|x| f32::from_bits(u32::from(x) << 16))
            }
            Encoding::Float(Format::F16) => {
                let mut values = [0.0; BLOCK];
                padded_block::<f16>(bytes, index).convert_to_f32_slice(&mut values);
                values
            }
        })
    }
}

fn padded_block<T: bytemuck::Pod>(bytes: &[u8], index: usize) -> [T; BLOCK] {
    let mut block = [T::zeroed(); BLOCK];
    let (to, from): (&mut [u8], _) = (bytemuck::cast_slice_mut(&mut block), &bytes[index * BLOCK * size_of::<T>()..]);
    match from.get(..to.len()) {
        Some(whole) => to.copy_from_slice(whole),
        None => to[..from.len()].copy_from_slice(from),
    }
    block
}
