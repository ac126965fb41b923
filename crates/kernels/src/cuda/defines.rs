//! The constants on which host code and kernels agree. Kernels are compiled with most of them as macros.

use crate::Format;
use crate::selection::TILE;
use crate::state::MAX_UNCONFIRMED;

/// In place of an index. See common.cu.
pub const NONE: u32 = u32::MAX;
/// The most stages in a kernel's ring of shared memory.
pub const MAX_STAGES: usize = 16;

/// The widths to which heads are padded.
pub const HEAD_DIMS: [usize; 4] = [64, 128, 256, 512];
/// The most tiles that the attention kernel for few streams takes, each with a warp.
pub const BRIEF_TILES: usize = 4;
/// The tiles in a partition of attention. Deep in a context, it is one segment.
pub const PARTITION: u32 = 16;
/// With wider heads, every segment is a partition by itself.
pub const MAX_PARTITIONED_HEAD_DIM: usize = 128;
/// The tiles in a segment early in a context.
pub const EARLY_SEGMENT: u32 = 4;

/// In a block that rotates heads or weighs keys.
pub const ROTATING_WARPS: usize = 8;

/// What the sampler reports in place of a token.
pub const NOT_FINITE: u32 = u32::MAX;
pub const NOTHING_ALLOWED: u32 = u32::MAX - 1;
/// Of a block of the sampler, which has a bin of its histogram for each.
pub const SAMPLER_THREADS: usize = 1024;
/// The most blocks that survey one row of logits.
pub const MAX_PARTS: usize = 32;
/// The most tokens of a row that the sampler can set aside, to cut among them for top-k and top-p.
pub const MAX_SHORTLIST: usize = 4096;
/// Of a block of the selector, which takes a tile.
pub const SELECTOR_THREADS: usize = TILE / 2;

/// The most tiles of quantized weights in a block of up to 32 rows. Each takes a warp, and warps come in teams of four.
pub fn max_block_tiles(hopper: bool) -> usize {
    if hopper { 16 } else { 4 }
}

/// In a block that expands quantized weights, each for a chunk.
pub const EXPANDING_WARPS: usize = 4;

/// The threads of a product's block that only load.
pub fn loaders(hopper: bool) -> usize {
    if hopper { 64 } else { 128 }
}

/// What only some models' experts have. Kernels are compiled with or without each, because branches around them cost
/// every other model's decode step up to a microsecond in each layer.
#[derive(Debug, Clone, Copy, Default)]
pub struct ExpertFeatures {
    pub ungated: bool,
    pub sigmoid_scores: bool,
    pub last_is_shared: bool,
}

/// The warps of an experts' product that multiply, each one tile of 16 rows of weights.
pub const GROUPED_TILES: usize = 12;
/// The threads that load for them.
pub const GROUPED_LOADERS: usize = 128;
/// Up to this many rows, the experts' products route for themselves.
pub const SELF_ROUTED_ROWS: usize = 16;
/// The most panels of 64 columns in a stage of their ring.
pub const MAX_STAGE_PANELS: usize = 4;
/// Beyond [`SELF_ROUTED_ROWS`], the rows that a block multiplies at once are a multiple of this.
pub const ROW_GRANULE: usize = 32;

/// The most rows of one expert that a block multiplies at once. Their sums fill its registers.
pub fn max_slice_rows(hopper: bool) -> usize {
    if hopper { 192 } else { 128 }
}

/// The tokens by which a state's base moves, and that the kernels of a recurrent layer take together.
pub const STATE_CHUNK: usize = 16;
/// The most tokens that lie between a state's base and a span's first row.
pub const MAX_REPLAYED: usize = STATE_CHUNK - 1 + MAX_UNCONFIRMED;
/// The most value heads whose mixing one block of the prepare kernel makes.
pub const PREPARED_HEADS: usize = 8;
/// The most tiles of a head's matrix in a block of the scan. Each takes a warp.
pub const MAX_SCAN_TILES: usize = 4;

/// Into how many values of bf16 the scan splits an operand, to be no less precise than `format`.
pub fn bf16_parts(format: Format) -> usize {
    match format {
        Format::Bf16 => 1,
        Format::F16 => 2,
        Format::F32 => 3,
    }
}
