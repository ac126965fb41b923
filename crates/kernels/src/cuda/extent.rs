//! The padded sizes of a batch, and where they put each of its lists.

use super::schedule::{Blocks, Merge, SharedRow, Work};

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
    /// Of the wide blocks, and of the others.
    pub works: [usize; 2],
    /// Whether those others are brief.
    pub is_brief: bool,
    pub shared_rows: usize,
    pub merges: usize,
}

impl GroupExtent {
    /// The launches that attend, each with the index of its first work and the number of its works.
    pub fn launches(self) -> [(Blocks, usize, usize); 2] {
        let [wide, others] = self.works;
        [(Blocks::Wide, 0, wide), (if self.is_brief { Blocks::Brief } else { Blocks::Narrow }, wide, others)]
    }
}

/// The lists of a batch, in the order in which they lie in its one upload. Those with a number exist for each group.
#[derive(Clone, Copy)]
pub enum Section {
    Works(usize),
    SharedRows(usize),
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
            Section::Works(group) => before(group, |extent| extent.works.iter().sum()) * size_of::<Work>(),
            Section::SharedRows(group) => {
                self.start(Section::Works(all)) + before(group, |extent| extent.shared_rows) * size_of::<SharedRow>()
            }
            Section::Merges(group) => {
                self.start(Section::SharedRows(all)) + before(group, |extent| extent.merges) * size_of::<Merge>()
            }
            Section::Places(group) => self.start(Section::Merges(all)) + group * row_list,
            Section::Tokens => self.start(Section::Places(all)),
            Section::Positions => self.start(Section::Tokens) + row_list,
            Section::Outputs => self.start(Section::Positions) + row_list,
            Section::Tables => self.start(Section::Outputs) + 4 * self.outputs,
        }
    }
}
