use std::collections::HashMap;

use proptest::prelude::*;

use super::*;

/// The packed and the paged tiles that reach each row and head, in the order in which they are folded.
fn tiles_by_line(schedule: &Schedule) -> HashMap<(u32, u32), [Vec<u32>; 2]> {
    let (mut lines, mut partials) = (HashMap::new(), HashMap::new());
    for (work, own) in schedule.works.iter().flat_map(|work| (0..work.lines).map(move |own| (work, own))) {
        let line = work.first_line + own;
        let line = (work.first_row + line / schedule.group, line % schedule.group);
        let tiles = [work.packed_tiles, work.paged_tiles].map(|[start, end]| Vec::from_iter(start..end));
        if work.partial == NONE {
            assert!(lines.insert(line, tiles).is_none());
        } else {
            let partial = work.partial + own * work.partial_step;
            assert!((partial as usize) < schedule.partials && partials.insert(partial, (line, tiles)).is_none());
        }
    }
    for merge in &schedule.merges {
        let mut merged = [Vec::new(), Vec::new()];
        for partial in merge.partial..merge.partial + merge.segments {
            let (line, tiles) = partials.remove(&partial).unwrap();
            assert_eq!(line, (merge.row, merge.head));
            merged.iter_mut().zip(tiles).for_each(|(merged, tiles)| merged.extend(tiles));
        }
        assert!(lines.insert((merge.row, merge.head), merged).is_none());
    }
    lines
}

/// Spans of these rows, first slots and lags, one after another.
fn spans(sizes: &[(u32, u32, u32)], packed_tiles: u32) -> Vec<DeviceSpan> {
    let span = |next_row: &mut u32, &(rows, first_slot, lag): &(u32, u32, u32)| {
        let (first_row, prefix) = (*next_row, Prefix { address: 0, tiles: packed_tiles });
        *next_row += rows;
        Some(DeviceSpan { first_row, rows, first_slot, max_lag: lag.min(first_slot), table: 0, prefix })
    };
    sizes.iter().scan(0, span).collect()
}

fn planned(spans: &[DeviceSpan], group: usize, head_dim: usize, window: Option<usize>, partials: usize) -> Schedule {
    let shape = AttentionShape { layers: 1, query_heads: 8 * group, kv_heads: 8, head_dim };
    let block_sizes = BlockSizes { narrow: if head_dim > 128 { 16 } else { 64 }, wide: Some(128), brief_shares: 1 };
    let mut schedule = Schedule::new(shape, Reach::new(window), block_sizes, 132, partials);
    schedule.plan(spans);
    schedule
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn every_line_meets_each_tile_that_it_may_see_once_and_in_order(
        sizes in prop::collection::vec((prop_oneof![Just(1), 1..90u32], 0..12_000u32, 0..200u32), 1..5),
        group in 1..8usize,
        head_dim in prop::sample::select(&[64, 512][..]),
        window in prop::option::of(prop_oneof![1..300usize, 1..10_000usize]),
        packed_tiles in prop_oneof![Just(0), 0..140u32],
        partials in prop_oneof![0..300usize, Just(30_000)],
    ) {
        let spans = spans(&sizes, packed_tiles);
        let lines = tiles_by_line(&planned(&spans, group, head_dim, window, partials));
        prop_assert_eq!(lines.len(), group * spans.iter().map(|span| span.rows as usize).sum::<usize>());
        for ((row, _), [packed, paged]) in lines {
            let span = spans.iter().rfind(|span| span.first_row <= row).unwrap();
            let first_seen = |slot: u32| window.map_or(0, |window| (slot + 1).saturating_sub(window as u32) / 64);
            let earliest = span.first_slot - span.max_lag;
            prop_assert!((first_seen(earliest)..=first_seen(earliest + row - span.first_row)).contains(&paged[0]));
            prop_assert_eq!(&paged, &Vec::from_iter(paged[0]..(span.first_slot + span.rows).div_ceil(64)));
            prop_assert_eq!(packed, Vec::from_iter(0..packed_tiles));
        }
    }
}

#[test]
fn a_window_is_divided_alike_at_any_depth() {
    for depth in [2_000, 100_000] {
        let long = planned(&spans(&[(1, depth, 0)], 0), 2, 256, Some(1024), 1000);
        assert_eq!(long.works.len(), 5, "at {depth}");
        let short = planned(&spans(&[(2, depth, 150)], 0), 8, 64, Some(128), 1000);
        assert_eq!((short.blocks, short.works.len(), short.merges.len()), (Blocks::Brief, 1, 0), "at {depth}");
    }
}
