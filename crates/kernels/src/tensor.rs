//! Number formats, and weights as a checkpoint stores them.

use std::fmt;

use half::{bf16, f16};

/// A floating-point format. A back end keeps its matrices and its KV in one of these; sums are always f32.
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

/// A row-major matrix in host memory. A linear layer's is `[outputs, inputs]`.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    /// `rows × columns` little-endian elements, at any alignment.
    pub bytes: &'a [u8],
}

impl<'a> Tensor<'a> {
    pub fn from_f32(values: &'a [f32], columns: usize) -> Self {
        Self { format: Format::F32, rows: values.len() / columns, columns, bytes: bytemuck::cast_slice(values) }
    }

    /// Every element, widened, in row-major order.
    pub fn values(&self) -> impl Iterator<Item = f32> + use<'a> {
        let format = self.format;
        self.bytes.chunks_exact(format.size()).map(move |b| match format {
            Format::F32 => f32::from_le_bytes([b[0], b[1], b[2], b[3]]),
            Format::F16 => f16::from_le_bytes([b[0], b[1]]).to_f32(),
            Format::Bf16 => bf16::from_le_bytes([b[0], b[1]]).to_f32(),
        })
    }
}
