use std::collections::HashMap;

use proptest::prelude::*;

use super::*;
use crate::cuda::defines::PARTITION;
use crate::{Batch, PackedPrefix, PageId, Slots};

/// A span, whose page at each depth is named by its `branches` so far. They part after 4, 40 and 130 pages.
#[derive(Debug, Clone, Copy)]
struct Case {
    rows: u32,
    first_slot: u32,
    lag: u32,
    branches: [u32; 3],
    is_packed: bool,
}

const DECODE: Case = Case { rows: 1, first_slot: 0, lag: 0, branches: [0; 3], is_packed: false };

struct Planned {
    schedule: Schedule,
    spans: Vec<DeviceSpan>,
    tables: GroupTables,
}

fn planned(
    cases: &[Case],
    [group, head_dim]: [usize; 2],
    window: Option<usize>,
    packed_tiles: u32,
    partials: usize,
) -> Planned {
    let (mut batch, mut spans) = (Batch::default(), Vec::new());
    for (&Case { rows, first_slot, lag, branches, is_packed }, own) in cases.iter().zip(100..) {
        let page = |depth: u32| {
            let taken = branches.iter().zip([4, 40, 130]).filter(|&(_, from)| depth >= from);
            let owner =
                if depth < first_slot / 64 { taken.fold(0, |path, (branch, _)| 2 * path + branch) } else { own };
            10_000 * owner + depth
        };
        let table: Vec<PageId> = (0..(first_slot + rows).div_ceil(64)).map(page).collect();
        let packed = is_packed.then_some(PackedPrefix { id: 0, positions: 1 });
        let first_row = batch
            .push(&vec![0; rows as usize], [Slots { first_slot: first_slot as usize, table: &table, packed }])
            .start;
        let prefix = Prefix { address: 0, tiles: if is_packed { packed_tiles } else { 0 } };
        spans.push(DeviceSpan {
            first_row: first_row as u32,
            rows,
            first_slot,
            max_lag: lag.min(first_slot),
            table: 0,
            prefix,
        });
    }
    let shape = AttentionShape { layers: 1, query_heads: 8 * group, kv_heads: 8, head_dim };
    let block_sizes = BlockSizes { narrow: if head_dim > 128 { 16 } else { 64 }, wide: Some(128), brief_shares: 1 };
    let (mut schedule, tables) =
        (Schedule::new(shape, Reach::new(window), block_sizes, 132, partials), batch.groups.remove(0));
    schedule.plan(&spans, &tables);
    Planned { schedule, spans, tables }
}

impl Planned {
    fn span_of(&self, row: u32) -> (&DeviceSpan, &[PageId]) {
        let index = self.spans.iter().rposition(|span| span.first_row <= row).unwrap();
        (&self.spans[index], self.tables.table(&self.tables.spans[index]))
    }

    /// The row and head of one of a work's lines, and where it leaves its result, as the kernels work them out.
    fn locate(&self, work: &Work, own: u32) -> ((u32, u32), u32) {
        let line = work.first_line + own;
        let (row, head) = (line / self.schedule.group, line % self.schedule.group);
        if work.first_shared_row == NONE {
            return ((work.first_row + row, head), work.partial + own * work.partial_step);
        }
        let row = self.schedule.shared_rows[(work.first_shared_row + row) as usize];
        ((row.index, head), row.partial + head * row.partial_step + work.partial)
    }

    /// The packed tiles and the pages that reach each row and head, in the order in which they are folded.
    fn tiles_by_line(&self) -> HashMap<(u32, u32), [Vec<u32>; 2]> {
        let (schedule, mut lines, mut partials) = (&self.schedule, HashMap::new(), HashMap::new());
        for work in schedule.works.iter().flatten() {
            let [packed, paged] = [work.packed_tiles, work.paged_tiles].map(|[start, end]| start..end);
            let tiles =
                [packed.collect(), Vec::from_iter(paged.map(|tile| self.span_of(work.first_row).1[tile as usize]))];
            for (line, partial) in (0..work.lines).map(|own| self.locate(work, own)) {
                let earlier = match partial {
                    NONE => lines.insert(line, tiles.clone()).is_some(),
                    _ => partials.insert(partial, (line, tiles.clone(), *work)).is_some(),
                };
                assert!(!earlier && (partial == NONE || (partial as usize) < schedule.partials));
            }
        }
        for merge in &schedule.merges {
            let (mut merged, mut is_partition_open) = ([Vec::new(), Vec::new()], false);
            for partial in merge.partial..merge.partial + merge.partials {
                let (line, tiles, work) = partials.remove(&partial).unwrap();
                assert_eq!(line, (merge.row, merge.head));
                let [segments, partitions] = [Split::BySegment, schedule.split_for(WIDE, usize::MAX, u32::MAX)]
                    .map(|split| work.pieces(schedule.reach, split).count());
                let first_tile = work.packed_tiles[0] + work.paged_tiles[0];
                let starts_pages = merged[1].is_empty() && !tiles[1].is_empty();
                let starts_partition = !schedule.joins_segments || starts_pages || first_tile.is_multiple_of(PARTITION);
                let joins_one = starts_partition || (segments == 1 && is_partition_open);
                assert!(partial == merge.partial || (partitions == 1 && joins_one), "the order of folding differs");
                is_partition_open = partitions == 1;
                merged.iter_mut().zip(tiles).for_each(|(merged, tiles)| merged.extend(tiles));
            }
            assert!(lines.insert((merge.row, merge.head), merged).is_none());
        }
        assert!(partials.is_empty());
        lines
    }

    fn tiles_read(&self) -> u32 {
        self.schedule.works.iter().flatten().map(|work| work.tiles(self.schedule.group, self.schedule.reach)).sum()
    }
}

fn cases() -> impl Strategy<Value = Case> {
    let rows = prop_oneof![3 => Just(1), 2 => 1..9u32, 1 => 1..90u32];
    (rows, 0..12_000u32, 0..200u32, [0..2u32, 0..2u32, 0..2u32], prop::bool::weighted(0.3))
        .prop_map(|(rows, first_slot, lag, branches, is_packed)| Case { rows, first_slot, lag, branches, is_packed })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn every_line_meets_each_tile_that_it_may_see_once_and_in_order(
        cases in prop::collection::vec(cases(), 1..24),
        group in 1..8usize,
        head_dim in prop::sample::select(&[64, 512][..]),
        window in prop::option::weighted(0.3, prop_oneof![1..300usize, 1..10_000usize]),
        packed_tiles in 0..140u32,
        partials in prop_oneof![0..3000usize, Just(30_000)],
    ) {
        let plan = planned(&cases, [group, head_dim], window, packed_tiles, partials);
        let (lines, reach) = (plan.tiles_by_line(), plan.schedule.reach);
        prop_assert_eq!(lines.len(), group * cases.iter().map(|case| case.rows as usize).sum::<usize>());
        for ((row, _), [packed, pages]) in lines {
            let (span, table) = plan.span_of(row);
            let first_seen = |slot: u32| window.map_or(0, |window| (slot + 1).saturating_sub(window as u32) / 64);
            let (earliest, first_tile) = (span.first_slot - span.max_lag, table.len() - pages.len());
            prop_assert!((first_seen(earliest)..=first_seen(earliest + row - span.first_row)).contains(&(first_tile as u32)));
            prop_assert_eq!(&pages, &table[first_tile..]);
            prop_assert_eq!(packed, Vec::from_iter(0..span.prefix.tiles));
        }
        for work in plan.schedule.works.iter().flatten().filter(|work| work.first_shared_row != NONE) {
            prop_assert!(work.paged_tiles.iter().all(|&tile| reach.segment_start(tile) == tile));
        }
    }
}

#[test]
fn a_window_is_divided_alike_at_any_depth() {
    for first_slot in [2_000, 100_000] {
        let long = planned(&[Case { first_slot, ..DECODE }], [2, 256], Some(1024), 0, 1000).schedule;
        assert_eq!(long.works.map(|works| works.len()), [0, 5], "at {first_slot}");
        let short = planned(&[Case { rows: 2, first_slot, lag: 150, ..DECODE }], [8, 64], Some(128), 0, 1000).schedule;
        assert_eq!((short.is_brief, short.works[1].len(), short.merges.len()), (true, 1, 0), "at {first_slot}");
    }
}

#[test]
fn a_document_is_read_once_for_all_its_requests() {
    let request = |document: u32| Case { first_slot: 256 * 64 + 100, branches: [0, document, 0], ..DECODE };
    assert_eq!(planned(&[request(0); 32], [4, 128], None, 0, 1 << 15).tiles_read(), 256 + 32 * 2);
    // Two documents after one system prompt of 40 pages.
    let requests = [request(0), request(1)].repeat(16);
    assert_eq!(planned(&requests, [4, 128], None, 0, 1 << 15).tiles_read(), 40 + 2 * 216 + 32 * 2);
    // Where few partial results fit, blocks fold more segments by themselves.
    assert_eq!(planned(&[request(0); 32], [4, 128], None, 0, 300).tiles_read(), 256 + 32 * 2);
}

#[test]
fn a_prefix_is_split_by_partition_once_that_fills_the_card() {
    for (pages, shared_pieces) in [(64, 64 / 4), (256, 256 / 16)] {
        let requests = [Case { first_slot: pages * 64 + 100, ..DECODE }; 32];
        let schedule = planned(&requests, [4, 128], None, 0, 1 << 15).schedule;
        assert!(schedule.merges.iter().all(|merge| merge.partials == shared_pieces + 1), "on {pages} pages");
    }
}

#[test]
fn a_deep_request_that_shares_nothing_is_split_beside_a_document_with_many_rows() {
    let drafting = Case { rows: 8, first_slot: 256 * 64 + 100, ..DECODE };
    let apart = Case { first_slot: 512 * 64, branches: [1; 3], ..DECODE };
    for partials in [20_000, 26_000, 1 << 15] {
        let schedule = planned(&[&[drafting; 32][..], &[apart]].concat(), [4, 128], None, 0, partials).schedule;
        let own = schedule.works.iter().flatten().filter(|work| work.first_row == 32 * 8);
        assert!(!schedule.shared_rows.is_empty() && own.count() > 32, "with {partials} partial results");
    }
}
