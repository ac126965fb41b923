//! Erases a text's pages from the device, and hands the rest of the work to the lower tiers.

use rekindle_kernels::{PAGE_TOKENS, PageId};

use super::{Change, PageGroup};
use crate::index::Content;
use crate::{Erasure, Key, Owner};

/// Tokens that sequences without an owner may have cached under `root`.
pub struct UnownedCopy {
    pub root: Key,
    pub tokens: Vec<u32>,
    /// So many first tokens are common to other texts, as a system prompt is. The pages that they fill stay.
    pub common: usize,
}

impl UnownedCopy {
    fn pages(&self) -> Vec<Content> {
        let pages = self.tokens.chunks(PAGE_TOKENS).scan(self.root, |parent, tokens| {
            let page = Content::new(*parent, tokens);
            *parent = page.key();
            Some(page)
        });
        pages.skip(self.common / PAGE_TOKENS).collect()
    }
}

impl PageGroup {
    /// Erases the pages of `owner` and of the `copies` from the device. A sequence that holds one keeps it until it
    /// closes, but nothing finds it again. Returns what is left to do in the lower tiers, which may take long.
    pub fn erase(&mut self, owner: &Owner, copies: &[UnownedCopy]) -> Option<Erasure> {
        owner.mark_erased();
        self.unpin_saved();
        self.index.owned_by(owner.id()).into_iter().for_each(|page| self.unlist(page));
        let copies: Vec<Vec<Content>> = copies.iter().map(UnownedCopy::pages).collect();
        for content in copies.iter().flatten() {
            self.index.unowned_overlapping(content).into_iter().for_each(|page| self.unlist(page));
        }
        let tiers = self.tiers.as_ref().filter(|_| !owner.is_device_only())?;
        Some(tiers.erasure(owner.id(), copies))
    }

    fn unlist(&mut self, page: PageId) {
        self.pool.hold(page);
        if let Some(content) = self.index.remove(page).filter(|content| content.tokens.is_full()) {
            self.report(|| Change::Removed(content.key()));
        }
        self.release(page);
    }
}
