//! The vocabulary of the KV cache: pages, and the packed prefix that may stand before them.

use crate::{Format, KvFormat};

/// Tokens in a page. It is also the attention tile, so tiles are fixed by position and never straddle two pages.
pub const PAGE_TOKENS: usize = 64;

/// A page's index in its pool.
pub type PageId = u32;

/// Stands in a window group's page table for a page that lies wholly behind the window of the span's first row.
pub const NO_PAGE: PageId = PageId::MAX;

/// Memory that several pools share. A slab serves one pool at a time, so that memory can move to where it is needed.
///
/// A pool's pages fill each slab in turn, as many as fit whole. Bytes of another pool's layout may read as NaN, so a
/// page must be [zeroed](crate::PageIo::zero) or overwritten whole when its slab comes from another pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slabs {
    pub count: usize,
    /// A multiple of the page size of one of the pools, and no less than that of any.
    pub bytes: usize,
}

impl Slabs {
    pub fn pages_per_slab(self, page_bytes: usize) -> usize {
        self.bytes / page_bytes
    }

    /// Where a page starts, in bytes.
    pub fn offset(self, page: PageId, page_bytes: usize) -> usize {
        let (page, per_slab) = (page as usize, self.pages_per_slab(page_bytes));
        page / per_slab * self.bytes + page % per_slab * page_bytes
    }
}

/// Layers whose keys and values are paged together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KvGroup {
    pub shape: AttentionShape,
    /// How many slots a row sees at most, its own included. Pages behind them need not exist.
    pub window: Option<usize>,
}

impl KvGroup {
    /// One whose layers may see every slot.
    pub fn full(shape: AttentionShape) -> Self {
        Self { shape, window: None }
    }
}

/// The attention layers of one page group. A page holds [`PAGE_TOKENS`] tokens for all of them, contiguously.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AttentionShape {
    pub layers: usize,
    /// A multiple of `kv_heads`. Query head `h` reads KV head `h / (query_heads / kv_heads)`.
    pub query_heads: usize,
    pub kv_heads: usize,
    /// Even, since rotation pairs the two halves of a head.
    pub head_dim: usize,
}

impl AttentionShape {
    /// The width of a row of queries, and of attention's output.
    pub fn query_width(&self) -> usize {
        self.query_heads * self.head_dim
    }

    /// The width of a row of keys, or of values.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// The width of a row that holds all queries, then all keys, then all values.
    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }

    /// The bytes of keys and values that one token leaves in all layers.
    pub fn token_bytes(&self, format: Format) -> usize {
        self.paged_token_bytes(format, KvFormat::Full)
    }

    /// The same in pages of this KV format, without a back end's padding.
    pub fn paged_token_bytes(&self, format: Format, kv: KvFormat) -> usize {
        2 * self.layers * self.kv_heads * kv.head_bytes(format, self.head_dim)
    }
}

/// Copies at least the first `tokens` slots of a page. The other slots of `to` are unspecified afterwards.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PageCopy {
    pub from: PageId,
    pub to: PageId,
    pub tokens: usize,
}

/// An immutable run of keys and values whose length differs by layer and head, as a compressed context leaves it.
#[derive(Debug, Clone, Default)]
pub struct PackedKv {
    /// How many entries each KV head kept, layer by layer. Zero is allowed.
    pub lengths: Vec<usize>,
    /// The rotated keys of every head in the order of `lengths`, `head_dim` finite values each.
    pub keys: Vec<f32>,
    /// The values, laid out as the keys are.
    pub values: Vec<f32>,
}

/// A [`PackedKv`] that a page pool holds, as a sequence refers to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PackedPrefix {
    /// As returned by [`add_packed`](crate::KvStorage::add_packed).
    pub id: u32,
    /// How many positions it stands for. The sequence's first paged token takes this position.
    pub positions: usize,
}
