//! The page pool, its packed prefixes and its port. kv.cu describes the layout.

use std::collections::HashMap;
use std::sync::Weak;

use super::buffers::encode;
use super::card::Card;
use super::compile::HEAD_DIMS;
use super::memory::{Allocation, Memory, Pinned, Place};
use super::schedule::Prefix;
use super::stream::Stream;
use crate::{AttentionShape, Format, HostMemory, KvTileMap, PAGE_TOKENS, PackedKv, PageCopy, PageId, PageIo, Result};

/// The dimensions in a panel.
const PANEL_WIDTH: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub shape: AttentionShape,
    pub format: Format,
}

impl Layout {
    /// The padded width of a head. Kernels exist only for [`HEAD_DIMS`].
    pub fn head_dim(self) -> usize {
        self.shape.head_dim.next_power_of_two().max(HEAD_DIMS[0])
    }

    /// Of the keys that one head has in a page.
    pub fn tile_bytes(self) -> usize {
        PAGE_TOKENS * self.head_dim() * self.format.size()
    }

    pub fn page_bytes(self) -> usize {
        self.shape.layers * self.shape.kv_heads * 2 * self.tile_bytes()
    }

    fn offset_in_tile(self, slot: usize, dimension: usize) -> usize {
        let (panel, column) = (dimension / PANEL_WIDTH, (dimension % PANEL_WIDTH) ^ (slot % 8 * 8));
        ((panel * PAGE_TOKENS + slot) * PANEL_WIDTH + column) * self.format.size()
    }

    pub fn sheet_map(self) -> KvTileMap {
        KvTileMap::new(self.shape.head_dim, |slot, dimension| {
            let (key, size) = (self.offset_in_tile(slot, dimension), self.format.size());
            (key / size, (self.tile_bytes() + key) / size)
        })
    }

    /// A list of each head's first pair of tiles and its length, and then those pairs.
    fn pack(self, kv: &PackedKv) -> Vec<u8> {
        let (head_dim, pair_bytes) = (self.shape.head_dim, 2 * self.tile_bytes());
        assert_eq!(kv.lengths.len(), self.shape.layers * self.shape.kv_heads);
        let mut bytes = vec![0; (8 * kv.lengths.len()).next_multiple_of(pair_bytes)];
        let mut entries = kv.keys.chunks(head_dim).zip(kv.values.chunks(head_dim));
        for (head, &length) in kv.lengths.iter().enumerate() {
            let start = bytes.len();
            bytes[8 * head..][..8].copy_from_slice(bytemuck::bytes_of(&[(start / pair_bytes) as u32, length as u32]));
            bytes.resize(start + length.div_ceil(PAGE_TOKENS) * pair_bytes, 0);
            for (slot, (key, value)) in entries.by_ref().take(length).enumerate() {
                let (keys, values) = bytes[start + slot / PAGE_TOKENS * pair_bytes..].split_at_mut(self.tile_bytes());
                let damaged = value.iter().any(|&x| !self.format.round(x).is_finite());
                for (dimension, (&key, &value)) in key.iter().zip(value).enumerate() {
                    let (key, value) = if damaged { (f32::NAN, 0.0) } else { (key, value) };
                    let offset = self.offset_in_tile(slot % PAGE_TOKENS, dimension);
                    encode(key, self.format, &mut keys[offset..][..self.format.size()]);
                    encode(value, self.format, &mut values[offset..][..self.format.size()]);
                }
            }
        }
        bytes
    }
}

/// The pages themselves. It serves as their port, on a stream of the calling thread's own.
#[derive(Clone)]
pub struct Pool {
    card: &'static Card,
    pub memory: Memory,
    pub layout: Layout,
    pub count: usize,
}

impl Pool {
    fn page(&self, page: PageId) -> Place<'_> {
        self.memory.at(page as usize * self.page_bytes())
    }
}

impl PageIo for Pool {
    fn page_bytes(&self) -> usize {
        self.layout.page_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<HostMemory> {
        Ok(Box::new(Pinned::zeroed(self.card, bytes)?))
    }

    fn read(&self, page: PageId, tokens: usize, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len(), self.page_bytes());
        Stream::of_this_thread(self.card).download(self.page(page), into)?;
        let slot_bytes = PANEL_WIDTH * self.layout.format.size();
        into.chunks_mut(PAGE_TOKENS * slot_bytes).for_each(|panel| panel[tokens * slot_bytes..].fill(0));
        Ok(())
    }

    fn write(&self, page: PageId, from: &[u8]) -> Result<()> {
        assert_eq!(from.len(), self.page_bytes());
        let stream = Stream::of_this_thread(self.card);
        stream.upload(from, self.page(page))?;
        stream.wait()
    }
}

pub struct Pages {
    pub(super) pool: Pool,
    packed: HashMap<u32, Memory>,
}

impl Pages {
    pub(super) fn new(stream: &Stream, layout: Layout, count: usize) -> Result<Self> {
        // Attention multiplies the values of unseen slots by zero, so they must be finite from the start.
        let memory = stream.zeroed(count * layout.page_bytes(), "the KV cache")?;
        stream.wait()?;
        Ok(Self { pool: Pool { card: stream.card, memory, layout, count }, packed: HashMap::new() })
    }

    pub(super) fn copy(&mut self, stream: &Stream, copies: &[PageCopy]) -> Result<()> {
        let pool = &self.pool;
        let mut needed = copies.iter().filter(|copy| copy.from != copy.to);
        needed.try_for_each(|copy| stream.copy(pool.page(copy.from), pool.page(copy.to), pool.page_bytes()))
    }
}

/// The packed prefixes of all pools, since a batch is loaded before its pool is named. Their pools own them.
#[derive(Default)]
pub struct Prefixes {
    next_id: u32,
    known: HashMap<u32, (Prefix, Layout, Weak<Allocation>)>,
}

impl Prefixes {
    pub fn add(&mut self, stream: &Stream, pages: &mut Pages, kv: &PackedKv) -> Result<u32> {
        let layout = pages.pool.layout;
        let bytes = layout.pack(kv);
        let memory = Memory::uninitialized(stream.card, bytes.len(), "a packed prefix")?;
        stream.upload(&bytes, memory.start())?;
        let tiles = kv.lengths.iter().max().map_or(0, |length| length.div_ceil(PAGE_TOKENS) as u32);
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        self.known.insert(id, (Prefix { address: memory.start().address(0), tiles }, layout, memory.downgrade()));
        pages.packed.insert(id, memory);
        Ok(id)
    }

    pub fn remove(&mut self, pages: &mut Pages, id: u32) {
        self.known.remove(&id);
        pages.packed.remove(&id);
    }

    pub fn find(&self, id: u32, layout: Layout) -> (Prefix, Memory) {
        let (prefix, its_layout, memory) = &self.known[&id];
        assert_eq!(*its_layout, layout);
        (*prefix, Memory::upgrade(memory).expect("a prefix's pool outlives its use"))
    }
}
