//! The padded sizes of a batch, and where they put each of its lists.

use super::schedule::{Blocks, Merge, Work};

/// Steps of the same extent make the same launches, so one graph serves them all.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Extent {
    pub rows: usize,
    pub outputs: usize,
    pub groups: Vec<GroupExtent>,
    pub states: StateExtent,
}

/// The lengths of the lists in a batch's [`StateTables`](super::state_tables::StateTables).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct StateExtent {
    pub spans: usize,
    pub chunks: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct GroupExtent {
    pub works: usize,
    pub merges: usize,
    pub blocks: Blocks,
}

/// The lists of a batch, in the order in which they lie in its one upload. Those with a number exist for each group.
#[derive(Clone, Copy)]
pub enum Section {
    Works(usize),
    Merges(usize),
    /// For each row, its page times [`PAGE_TOKENS`](crate::PAGE_TOKENS) plus its slot in that page.
    Places(usize),
    Tokens,
    Positions,
    Outputs,
    /// The page tables of all groups.
    Tables,
}

impl Extent {
    /// In bytes. A group's list ends where that of the next group would start, also if there is none.
    pub fn start(&self, section: Section) -> usize {
        let (all, row_list) = (self.groups.len(), 4 * self.rows);
        let before =
            |group: usize, count: fn(&GroupExtent) -> usize| self.groups[..group].iter().map(count).sum::<usize>();
        match section {
            Section::Works(group) => before(group, |extent| extent.works) * size_of::<Work>(),
            Section::Merges(group) => {
                self.start(Section::Works(all)) + before(group, |extent| extent.merges) * size_of::<Merge>()
            }
            Section::Places(group) => self.start(Section::Merges(all)) + group * row_list,
            Section::Tokens => self.start(Section::Places(all)),
            Section::Positions => self.start(Section::Tokens) + row_list,
            Section::Outputs => self.start(Section::Positions) + row_list,
            Section::Tables => self.start(Section::Outputs) + 4 * self.outputs,
        }
    }
}
