//! Packed prefixes on the card.

use std::collections::HashMap;
use std::sync::Weak;

use super::card::Card;
use super::memory::{Allocation, Memory};
use super::page_layout::PageLayout;
use super::pages::Pages;
use super::schedule::Prefix;
use super::stream::Stream;
use crate::{PAGE_TOKENS, PackedKv, Result};

/// The packed prefixes of all pools, since a batch is loaded before its pool is named. Their pools own them.
#[derive(Default)]
pub struct PackedPrefixes {
    next_id: u32,
    known: HashMap<u32, (Prefix, PageLayout, Weak<Allocation>)>,
}

/// A packed prefix that no pool has yet.
pub struct Uploaded {
    memory: Memory,
    layout: PageLayout,
    /// Of its longest head.
    tiles: u32,
}

impl Uploaded {
    /// Copies on a stream of the calling thread's own, and waits for that.
    pub(super) fn new(card: &'static Card, layout: PageLayout, kv: &PackedKv) -> Result<Self> {
        let stream = Stream::of_this_thread(card);
        let memory = stream.uploaded(&layout.pack(kv), "a packed prefix")?;
        stream.wait()?;
        let tiles = kv.lengths.iter().max().map_or(0, |length| length.div_ceil(PAGE_TOKENS) as u32);
        Ok(Self { memory, layout, tiles })
    }
}

impl PackedPrefixes {
    pub fn add(&mut self, pages: &mut Pages, Uploaded { memory, layout, tiles }: Uploaded) -> u32 {
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        self.known.insert(id, (Prefix { address: memory.start().address(0), tiles }, layout, memory.downgrade()));
        pages.packed.insert(id, memory);
        id
    }

    pub fn remove(&mut self, pages: &mut Pages, id: u32) {
        self.known.remove(&id);
        pages.packed.remove(&id);
    }

    pub fn find(&self, id: u32, layout: PageLayout) -> (Prefix, Memory) {
        let (prefix, its_layout, memory) = &self.known[&id];
        assert_eq!(*its_layout, layout);
        (*prefix, Memory::upgrade(memory).expect("a prefix's pool outlives its use"))
    }
}
