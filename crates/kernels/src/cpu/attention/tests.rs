//! Counts what a plan reads and how it is cut. The conformance tests check the results.

use std::sync::Arc;

use super::super::batch::LoadedBatch;
use super::super::kv_tile::KvTileLayout;
use super::super::pages::Pages;
use super::super::slabs::SlabMemory;
use super::super::{Cpu, Isa};
use super::products::{SEGMENT_PAGES, SEGMENT_TOKENS};
use super::{Context, Plan};
use crate::{
    AttentionLayer, AttentionShape, Batch, Format, KvFormat, KvGroup, KvStorage, Mask, PAGE_TOKENS, PackedKv,
    PackedPrefix, PageId, Slabs, Slots,
};

/// A sequence that decodes the first token after these segments. Equal numbers stand for the same pages.
struct Stream {
    segments: Vec<PageId>,
    packed: bool,
}

fn stream(segments: impl IntoIterator<Item = PageId>) -> Stream {
    Stream { segments: segments.into_iter().collect(), packed: false }
}

#[derive(Debug)]
struct Counts {
    /// How often a segment is read in each KV head, leaving out those of the new tokens.
    reads: usize,
    tasks: usize,
    merges: usize,
}

/// The packed prefix has three segments.
fn plan(streams: &[Stream], [query_heads, kv_heads]: [usize; 2], window: Option<usize>, threads: usize) -> Counts {
    let shape = AttentionShape { layers: 1, query_heads, kv_heads, head_dim: 2 };
    let mut cpu = Cpu::with_isa(Isa::BASELINE, Format::F32, Some(1)).unwrap();
    let kv_tile = KvTileLayout::new(cpu.kernel.layout(), KvFormat::Full, shape.head_dim);
    let memory = SlabMemory::new(Slabs { count: 8192, bytes: kv_heads * kv_tile.bytes() }).unwrap();
    let mut pages = Pages::new(kv_tile, shape, Arc::new(memory));
    let zeros = vec![0.0; 3 * SEGMENT_TOKENS * shape.kv_width()];
    let packed = PackedKv { lengths: vec![3 * SEGMENT_TOKENS; kv_heads], keys: zeros.clone(), values: zeros };
    let prefix = PackedPrefix { id: cpu.add_packed(&mut pages, &packed).unwrap(), positions: 1000 };

    let mut batch = Batch::default();
    for (stream, own_page) in streams.iter().zip(8000..) {
        let pages_of = |segment: &PageId| segment * SEGMENT_PAGES as PageId..(segment + 1) * SEGMENT_PAGES as PageId;
        let table = Vec::from_iter(stream.segments.iter().flat_map(pages_of).chain([own_page]));
        let first_slot = (table.len() - 1) * PAGE_TOKENS;
        batch.push(&[0], [Slots { first_slot, table: &table, packed: stream.packed.then_some(prefix) }]);
    }
    let mut loaded = LoadedBatch::new(&[KvGroup { shape, window }]);
    loaded.load(&batch);
    let layer = AttentionLayer::<Cpu>::plain(0, shape.head_dim, Mask::CAUSAL);
    let (context, mut plan) = (Context::new(&loaded, &pages, &layer, layer.mask), Plan::default());
    plan.make(&context, threads);
    let runs: usize = plan.tasks.iter().map(|task| task.runs(&context).count()).sum();
    Counts { reads: runs / kv_heads - streams.len(), tasks: plan.tasks.len(), merges: plan.merges.len() }
}

#[test]
fn nested_prefixes_are_read_once_in_any_order_of_the_batch() {
    let streams = [[0, 1, 2, 3], [0, 4, 5, 6], [7, 8, 9, 10], [0, 1, 2, 11], [0, 4, 5, 6], [0, 1, 12, 13]].map(stream);
    assert_eq!(plan(&streams, [8, 4], None, 1).reads, 14);
    let on_one_document = Vec::from_iter((0..16).map(|own| stream((0..8).chain([100 + own]))));
    for threads in [1, 2, 64] {
        assert_eq!(plan(&on_one_document, [32, 8], None, threads).reads, 8 + 16, "{threads} threads");
    }
}

#[test]
fn a_packed_prefix_is_read_once() {
    let streams = [(0, true), (1, false), (2, true), (3, true)].map(|(own, packed)| Stream { packed, ..stream([own]) });
    assert_eq!(plan(&streams, [8, 4], None, 1).reads, 3 + 4);
}

#[test]
fn the_whole_segments_of_a_window_are_read_once() {
    let streams = [(); 5].map(|()| stream(0..8));
    assert_eq!(plan(&streams, [8, 4], Some(3 * SEGMENT_TOKENS + 100), 1).reads, 3 + 5);
}

#[test]
fn a_decode_step_has_a_task_for_each_of_64_threads() {
    for (streams, segments, heads) in
        [(1, 8, [32, 8]), (1, 13, [15, 5]), (1, 32, [8, 1]), (1, 128, [32, 8]), (8, 0, [32, 8])]
    {
        let streams = Vec::from_iter((0..streams).map(|_| stream(0..segments)));
        let counts = plan(&streams, heads, None, 64);
        assert!(counts.tasks >= 64, "{segments} segments, {heads:?}: {counts:?}");
        assert!(
            counts.merges == if segments == 0 { 0 } else { heads[0] },
            "{segments} segments, {heads:?}: {counts:?}"
        );
    }
    let shared = plan(&Vec::from_iter((0..32).map(|_| stream(0..2))), [32, 8], None, 64);
    assert!(shared.tasks >= 64, "{shared:?}");
}
