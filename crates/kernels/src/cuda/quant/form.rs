//! The forms that block types take on the card, and their sizes.
//!
//! A *tile* is two groups of 8 rows, and is a run of *panels* of 64 columns. A warp widens a *chunk* of two panels at a
//! time, and a stage of shared memory holds a *span* of two chunks. A row is padded only to whole panels, so a tile's
//! last span may be short. A span of zeros follows a matrix's last tile.

use crate::Format;
use crate::quant::{Quant, Scaling};

pub const PANEL_COLUMNS: usize = 64;
pub const CHUNK_COLUMNS: usize = 2 * PANEL_COLUMNS;
pub const SPAN_COLUMNS: usize = 2 * CHUNK_COLUMNS;
pub const TILE_ROWS: usize = 16;

/// What the kernels tell apart. A type's factors are multiplied into its scales.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Form {
    pub bits: usize,
    pub scales: Scales,
    /// The levels that codes are looked up in. MXFP4 needs none, since its codes are floating-point numbers.
    pub table: Option<&'static [i8; 16]>,
    /// Whether the scales also hold bf16's largest power of two. They can if the weights are below about 4.
    pub small_scales: bool,
}

/// What a block keeps beside its codes. Mirrors `Scales` in quantized.cu.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scales {
    /// A scale.
    Centered,
    /// A scale and an offset.
    Offset,
    /// A scale for each half.
    Halves,
    /// A scale and an offset for each half.
    OffsetHalves,
    /// The exponent of a power of two, in one byte.
    Exponent,
}

impl Form {
    pub const fn of(quant: Quant, small_scales: bool) -> Self {
        let (scales, table) = match quant.scaling() {
            Scaling::Centered | Scaling::Factor => (Scales::Centered, quant.table()),
            Scaling::Offset | Scaling::Nested => (Scales::Offset, None),
            Scaling::Halves => (Scales::Halves, None),
            Scaling::NestedHalves => (Scales::OffsetHalves, None),
            Scaling::Power => (Scales::Exponent, None),
        };
        Self { bits: quant.bits(), scales, table, small_scales }
    }

    /// The words of scales that a panel has for one row of both groups, which is four blocks.
    pub const fn scale_words(self) -> usize {
        match self.scales {
            Scales::Exponent => 1,
            Scales::Centered => 2,
            Scales::Offset | Scales::Halves => 4,
            Scales::OffsetHalves => 8,
        }
    }

    pub const fn panel_bytes(self) -> usize {
        4 * (32 * self.bits + 8 * self.scale_words())
    }

    pub const fn span_bytes(self) -> usize {
        self.tile_bytes(SPAN_COLUMNS)
    }

    pub const fn tile_bytes(self, columns: usize) -> usize {
        columns.div_ceil(PANEL_COLUMNS) * self.panel_bytes()
    }

    /// The compiler's options that quantized.cu needs for this form.
    pub fn defines(self, format: Format) -> String {
        let Self { bits, scales, table, small_scales } = self;
        let magnitudes = table.map_or(String::new(), |levels| {
            let [low, high] = bytemuck::cast::<_, [u64; 2]>(levels.map(i8::unsigned_abs));
            format!(" -DNEGATIVE_LEVELS={low:#x}ull -DPOSITIVE_LEVELS={high:#x}ull")
        });
        format!(
            "-DBITS={bits} -DSCALES=Scales::{scales:?} -DSCALE_WORDS={} -DSMALL_SCALES={small_scales} \
             -DBYTE_FACTOR={}{magnitudes}",
            self.scale_words(),
            byte_factor(format)
        )
    }
}

impl Quant {
    /// The memory that a row of `columns` weights takes on the GPU back end.
    pub const fn row_bytes_on_gpu(self, columns: usize) -> usize {
        Form::of(self, false).tile_bytes(columns) / TILE_ROWS
    }
}

/// A byte in the low bits of an element, times the format's largest power of two, is its value divided by this.
pub fn byte_factor(format: Format) -> f32 {
    if format == Format::Bf16 { 64.0 } else { 512.0 }
}
