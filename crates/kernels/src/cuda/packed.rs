//! Packed prefixes on the card.

use std::collections::HashMap;
use std::sync::Weak;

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

impl PackedPrefixes {
    pub fn add(&mut self, stream: &Stream, pages: &mut Pages, kv: &PackedKv) -> Result<u32> {
        let layout = pages.pool.layout;
        let bytes = layout.pack(kv);
        let memory = stream.uploaded(&bytes, "a packed prefix")?;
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

    pub fn find(&self, id: u32, layout: PageLayout) -> (Prefix, Memory) {
        let (prefix, its_layout, memory) = &self.known[&id];
        assert_eq!(*its_layout, layout);
        (*prefix, Memory::upgrade(memory).expect("a prefix's pool outlives its use"))
    }
}
