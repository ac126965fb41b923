//! Takes the rows of spans that share a prefix through its tiles together.
//!
//! Each of their lines leaves a partial result for every piece, which is a segment or a partition, whether a block
//! computed it for one span or for many. Only the pieces that lead a context can be folded in a block, since folding goes
//! first to last.

use std::mem;

use super::Schedule;
use super::reach::TILE_SLOTS;
use super::work::{DeviceSpan, SharedRow, Work};
use crate::GroupTables;
use crate::shared_prefix::{SharedPrefix, SharedPrefixes};

/// Sharing must save at least this many readings of a tile, to pay for the partial results. A few are found in L2.
const MIN_SAVED_TILES: usize = 32;

impl Schedule {
    /// Plans all the work of the spans that gain by sharing, and marks those.
    pub(super) fn plan_shared_prefixes(&mut self, spans: &[DeviceSpan], tables: &GroupTables) {
        let Self { group, reach, .. } = *self;
        let Some(wide) = self.block_sizes.wide.filter(|_| !reach.has_window()) else { return };
        let shareable = |index: usize| {
            let span = &spans[index];
            // A longer span fills its blocks by itself.
            let is_short = (2 * span.rows * group) as usize <= wide;
            is_short.then_some(((span.first_slot - span.max_lag) / TILE_SLOTS) as usize)
        };
        let mut found = mem::take(&mut self.prefixes);
        found.find(tables, shareable, |pages| reach.segment_start(pages as u32) as usize);
        // Where a prefix is not worth it or does not fit, each of the longer prefixes below it may.
        for root in 0..found.prefixes.len() {
            if !self.is_shared[found.order[found.prefixes[root].spans.start]] {
                self.plan_tree(spans, &found, root);
            }
        }
        self.prefixes = found;
    }

    /// Plans the spans that have the prefix `root`, unless they are better attended apart.
    fn plan_tree(&mut self, spans: &[DeviceSpan], found: &SharedPrefixes, root: usize) {
        let Self { group, reach, joins_segments, .. } = *self;
        let (members, later) = (found.prefixes[root].spans.clone(), found.prefixes[root..].iter());
        let tree = later.take_while(|prefix| members.contains(&prefix.spans.start));
        let whole = |member: usize| Work::of(&spans[found.order[member]], group);
        let lines_of = |prefix: &SharedPrefix| prefix.spans.clone().map(|member| whole(member).lines).sum::<u32>();
        let trunk = whole(members.start).up_to(found.prefixes[root].pages);
        if (members.len() - 1) * (trunk.tiles(group, reach) as usize) < MIN_SAVED_TILES {
            return;
        }

        let lines = lines_of(&found.prefixes[root]);
        let (list, block_lines) = self.blocks_for(lines);
        let blocks = (lines as usize).div_ceil(block_lines);
        // `parallel` is rounded up, and a few blocks too many would take a wave of their own.
        let fair_share = (blocks * trunk.tiles(group, reach) as usize).div_ceil((self.parallel - 1).max(1));
        let split = self.split_for(list, fair_share, found.prefixes[root].pages as u32);
        let pieces = |work: Work| work.pieces(reach, split).count() as u32;
        let all_partials: u32 = members.clone().map(|member| whole(member).lines * pieces(whole(member))).sum();
        // One block folds as many leading pieces as will not hold the launch up, or more if the results do not fit.
        let leads = || {
            let leads = trunk.pieces(reach, split).map(move |last| trunk.through(last)).zip(0..);
            leads.filter(move |&(lead, _)| !joins_segments || trunk.can_lead_with(lead))
        };
        let balanced = leads().skip(1).take_while(|(lead, _)| lead.tiles(group, reach) as usize <= fair_share).count();
        // A deep span that shares nothing would hold up the step if it found no room to be split.
        let left_for_others = if members.len() < spans.len() { self.partials as u32 / 4 } else { 0 };
        let fits = |&(_, folds): &(Work, u32)| self.has_partials_for(all_partials - folds * lines + left_for_others);
        let Some((lead, folds)) = leads().skip(balanced).find(fits) else { return };

        // The work that takes `whole` on from this many pages, and the index of its first partial result in a line.
        let after = |whole: Work, pages: usize| (whole.after(pages), pieces(whole.up_to(pages)) - folds);
        let mut first_shared_rows = Vec::with_capacity(members.len());
        for member in members.clone() {
            let deepest =
                tree.clone().filter(|prefix| prefix.spans.contains(&member)).last().expect("all have the root");
            let span = self.take_partials(whole(member), pieces(whole(member)) - folds);
            self.is_shared[found.order[member]] = true;
            first_shared_rows.push(self.shared_rows.len() as u32);
            self.shared_rows.extend(SharedRow::all_of(span, group));
            let (own, first) = after(span, deepest.pages);
            self.add_pieces(own.pieces(reach, split), first);
        }
        for (prefix, index) in tree.clone().zip(root..) {
            let first_shared_row = first_shared_rows[prefix.spans.start - members.start];
            let together = |work: Work| work.shared(first_shared_row, lines_of(prefix));
            let all = together(whole(prefix.spans.start).up_to(prefix.pages));
            if let Some(parent) = prefix.parent.filter(|_| index > root) {
                let (branch, first) = after(all, found.prefixes[parent].pages);
                self.add_pieces(branch.pieces(reach, split), first);
            } else {
                self.add_work(together(lead));
                self.add_pieces(all.pieces(reach, split).skip(1 + folds as usize), 1);
            }
        }
    }

    /// Adds consecutive pieces, whose partial results are a line's from the index `first` on.
    fn add_pieces(&mut self, pieces: impl Iterator<Item = Work>, first: u32) {
        pieces.zip(first..).map(Work::moved_on).for_each(|work| self.add_work(work));
    }

    /// It may have any number of lines.
    fn add_work(&mut self, work: Work) {
        let (list, block_lines) = self.blocks_for(work.lines);
        self.works[list].extend(work.by_block(block_lines));
    }
}
