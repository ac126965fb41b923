//! A page that is to be written to some of the tiers.

use rekindle_kernels::PageId;

use crate::content::Content;
use crate::tier::Stamp;
use crate::{Owner, Tier};

#[derive(Clone)]
pub(crate) struct Save {
    pub page: PageId,
    pub content: Content,
    pub owner: Option<Owner>,
    pub stamp: Stamp,
    pub reason: Reason,
}

#[derive(Clone, Copy)]
pub(crate) enum Reason {
    Computed,
    LoadedFrom(Tier),
    LackingIn(Tier),
}

impl Save {
    pub(super) fn goes_to(&self, tier: Tier) -> bool {
        match self.reason {
            _ if self.owner.as_ref().is_some_and(Owner::is_erased) => false,
            Reason::Computed => true,
            Reason::LoadedFrom(source) => tier < source,
            Reason::LackingIn(lacking) => tier == lacking,
        }
    }
}
