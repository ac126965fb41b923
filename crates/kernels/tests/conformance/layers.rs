//! Attention layers that differ from one another: groups in shared slabs, windows whose earlier pages are gone, layers
//! that read another's KV, sinks, norms and scales, and wide heads.

use std::ops::Range;
use std::sync::Arc;

use rekindle_kernels::reference::Reference;
use rekindle_kernels::{
    AttentionLayer, AttentionShape, Backend, Batch, HeadNorms, KvGroup, Limits, Mask, NO_PAGE, Norm, PAGE_TOKENS,
    PageCopy, PageId, PageIo, PositionScales, Rotary, Slabs, Slots,
};

use super::attention::assert_same_bits;
use super::{assert_close, attention_precision, matrix, random};

const VOCABULARY: u32 = 61;
const LIMITS: Limits = Limits { rows: 512, outputs: 4, context: 1536 };
const SLABS: usize = 96;
/// Attention's output is read through a random matrix with this many rows.
const READ_WIDTH: usize = 48;

#[derive(Debug, Clone)]
struct Case {
    groups: Vec<KvGroup>,
    /// Norms, query scales, score divisors and rotary magnitudes.
    scales: bool,
    sinks: bool,
    /// Whether each group ends in a layer that reads the KV of its first.
    shared_kv: bool,
}

impl Case {
    fn of(groups: &[KvGroup]) -> Self {
        Self { groups: groups.to_vec(), scales: false, sinks: false, shared_kv: false }
    }
}

fn group(layers: usize, [query_heads, kv_heads, head_dim]: [usize; 3], window: Option<usize>) -> KvGroup {
    KvGroup { shape: AttentionShape { layers, query_heads, kv_heads, head_dim }, window }
}

/// Deals out pages as a cache manager does, and leaves NaN in all that no sequence may read.
struct PageAllocator {
    free_slabs: Vec<usize>,
    groups: Vec<GroupPages>,
}

struct GroupPages {
    per_slab: usize,
    free: Vec<PageId>,
    /// The reference has none, and no bytes that could be soiled.
    io: Option<Arc<dyn PageIo>>,
}

impl GroupPages {
    fn in_slab(&self, slab: usize) -> Range<PageId> {
        (slab * self.per_slab) as PageId..((slab + 1) * self.per_slab) as PageId
    }

    fn soil(&self, page: PageId) {
        self.io.iter().for_each(|io| io.write(page, &vec![0xFF; io.page_bytes()]).unwrap());
    }
}

impl PageAllocator {
    fn take(&mut self, group: usize) -> PageId {
        if self.groups[group].free.is_empty() {
            let slab = self.free_slabs.pop().expect("the slabs suffice for every check");
            self.groups.iter().for_each(|pages| pages.in_slab(slab).for_each(|page| pages.soil(page)));
            self.groups[group].free = self.groups[group].in_slab(slab).collect();
        }
        let pages = &mut self.groups[group];
        let page = pages.free.pop().unwrap();
        pages.io.iter().for_each(|io| io.zero(page).unwrap());
        page
    }

    fn release(&mut self, group: usize, page: PageId) {
        self.groups[group].soil(page);
        self.groups[group].free.push(page);
    }
}

struct Sequence {
    tokens: Vec<u32>,
    done: usize,
    /// For each group, its table and how many of the first pages were released.
    tables: [(Vec<PageId>, usize); 3],
    /// Whether its tables go on naming the pages that it released, rather than [`NO_PAGE`].
    keeps_ids: bool,
}

/// The same ones for the same lengths.
fn sequences(lengths: &[usize]) -> Vec<Sequence> {
    let rng = &mut fastrand::Rng::with_seed(3);
    let sequence = |(index, &length): (usize, &usize)| Sequence {
        tokens: (0..length).map(|_| rng.u32(..VOCABULARY)).collect(),
        done: 0,
        tables: Default::default(),
        keeps_ids: index == 1,
    };
    lengths.iter().enumerate().map(sequence).collect()
}

/// A layer whose queries, keys and values are looked up by token.
struct Layer<B: Backend> {
    attention: AttentionLayer<B>,
    rotary: Rotary<B>,
    table: B::Matrix,
    reader: B::Matrix,
    angles: B::Floats,
    qkv: B::Floats,
    attended: B::Operand,
    result: B::Floats,
}

impl<B: Backend> Layer<B> {
    fn new(backend: &mut B, rng: &mut fastrand::Rng, case: &Case, [group, index]: [usize; 2]) -> Self {
        let KvGroup { shape, window } = case.groups[group];
        let (stores_kv, half) = (index < shape.layers, shape.head_dim / 2);
        let plain = AttentionLayer::plain(index % shape.layers, shape.head_dim, Mask::causal_within(window));
        let mut attention = AttentionLayer { group, stores_kv, ..plain };
        let mut around = |middle: f32, count: usize, spread: f32| -> Vec<f32> {
            random(rng, count, spread).iter().map(|x| middle + x).collect()
        };
        let (mut frequencies, mut magnitudes) = (around(0.5, half, 0.5), vec![1.0; half]);
        if case.sinks {
            attention.sinks = Some(backend.vector(&around(4.0, shape.query_heads, 4.0)).unwrap());
        }
        if case.scales {
            let [query, key, value] = [true, stores_kv && index != 1, stores_kv].map(|wanted| {
                wanted.then(|| Norm { gain: backend.vector(&around(1.0, 2 * half, 0.8)).unwrap(), epsilon: 1e-3 })
            });
            attention.norms = HeadNorms { query, key, value };
            attention.query_scales =
                Some(PositionScales { step: 50, factors: backend.vector(&[1.0, 1.4, 0.6]).unwrap() });
            attention.score_divisor *= 0.75;
            magnitudes = around(1.1, half, 0.3);
            frequencies[half / 2..].fill(0.0);
        }
        let width = if stores_kv { shape.qkv_width() } else { shape.query_width() };
        let reader = random(rng, READ_WIDTH * shape.query_width(), 2.0 / (shape.query_width() as f32).sqrt());
        let [angles, qkv, result] =
            [2 * half, width, READ_WIDTH].map(|width| backend.floats(LIMITS.rows, width).unwrap());
        Self {
            rotary: Rotary::new(backend, &frequencies, &magnitudes).unwrap(),
            table: matrix(backend, &random(rng, VOCABULARY as usize * width, 2.5), width),
            reader: matrix(backend, &reader, shape.query_width()),
            attended: backend.operand(LIMITS.rows, shape.query_width()).unwrap(),
            attention,
            angles,
            qkv,
            result,
        }
    }
}

struct Rig<'a, B: Backend> {
    backend: &'a mut B,
    groups: Vec<KvGroup>,
    layers: Vec<Layer<B>>,
    pools: Vec<B::Pages>,
    allocator: PageAllocator,
    loaded: B::Batch,
}

impl<'a, B: Backend> Rig<'a, B> {
    fn new(backend: &'a mut B, case: &Case) -> Self {
        let rng = &mut fastrand::Rng::with_seed(2);
        let shapes = Vec::from_iter(case.groups.iter().map(|group| group.shape));
        let page_bytes = Vec::from_iter(shapes.iter().map(|&shape| backend.page_bytes(shape)));
        let slabs = Slabs { count: SLABS, bytes: *page_bytes.iter().max().unwrap() };
        let pools = backend.shared_pages(&shapes, slabs).unwrap();
        let groups = pools.iter().zip(page_bytes).map(|(pool, bytes)| GroupPages {
            per_slab: slabs.pages_per_slab(bytes),
            free: Vec::new(),
            io: backend.page_io(pool).ok(),
        });
        let mut allocator = PageAllocator { free_slabs: (0..SLABS).collect(), groups: groups.collect() };
        rng.shuffle(&mut allocator.free_slabs);

        // The groups take turns, as in a model.
        let places = (0..4).flat_map(|index| (0..shapes.len()).map(move |group| [group, index]));
        let places = places.filter(|&[group, index]| index < shapes[group].layers + usize::from(case.shared_kv));
        let layers = places.map(|place| Layer::new(backend, rng, case, place)).collect();
        let loaded = backend.batch(LIMITS, &case.groups).unwrap();
        Self { backend, groups: case.groups.clone(), layers, pools, allocator, loaded }
    }

    /// Releases the pages behind each window, and takes those for the tokens up to `end`.
    fn prepare(&mut self, sequence: &mut Sequence, end: usize) {
        for (index, (group, (table, released))) in self.groups.iter().zip(&mut sequence.tables).enumerate() {
            let behind = group.window.map_or(0, |window| (sequence.done + 1).saturating_sub(window) / PAGE_TOKENS);
            for page in &mut table[std::mem::replace(released, behind)..behind] {
                self.allocator.release(index, *page);
                *page = if sequence.keeps_ids { *page } else { NO_PAGE };
            }
            table.resize_with(end.div_ceil(PAGE_TOKENS), || self.allocator.take(index));
        }
    }

    /// Runs the sequences in steps, each of which takes `chunk()` more tokens of every one that has any left. Returns
    /// for each token of each sequence what attention gave in all layers.
    fn run(&mut self, mut sequences: Vec<Sequence>, mut chunk: impl FnMut() -> usize) -> Vec<Vec<f32>> {
        let mut results = vec![Vec::new(); sequences.len()];
        while sequences.iter().any(|sequence| sequence.done < sequence.tokens.len()) {
            let (mut batch, mut owners) = (Batch::default(), Vec::new());
            for (index, sequence) in sequences.iter_mut().enumerate() {
                let slots = sequence.done..sequence.tokens.len().min(sequence.done + chunk());
                if !slots.is_empty() {
                    self.prepare(sequence, slots.end);
                    let tables = sequence.tables[..self.groups.len()].iter();
                    let rows = batch
                        .push(&sequence.tokens[slots.clone()], tables.map(|(table, _)| Slots::new(slots.start, table)));
                    batch.outputs.push(rows.end - 1);
                    owners.resize(rows.end, index);
                    sequence.done = slots.end;
                }
            }
            owners.into_iter().zip(self.step(&batch)).for_each(|(owner, row)| results[owner].push(row));
        }
        results.concat()
    }

    fn step(&mut self, batch: &Batch) -> Vec<Vec<f32>> {
        let operations = |backend: &mut B, batch: &B::Batch| {
            for Layer { attention, rotary, table, reader, angles, qkv, attended, result } in &mut self.layers {
                let pages = &mut self.pools[attention.group];
                backend.angles(batch, rotary, angles)?;
                backend.embed(batch, table, 1.0, qkv)?;
                backend.rotate_and_store(batch, attention, qkv, angles, pages)?;
                backend.attend(batch, attention, qkv, pages, attended)?;
                backend.project(attended, reader, result)?;
            }
            Ok(())
        };
        self.backend.run(batch, &mut self.loaded, operations).unwrap();
        let rows = batch.tokens.len();
        let layers = Vec::from_iter(self.layers.iter().map(|layer| self.backend.read(&layer.result, rows).unwrap()));
        let row =
            |row: usize| layers.iter().flat_map(|layer| &layer[row * READ_WIDTH..][..READ_WIDTH]).copied().collect();
        (0..rows).map(row).collect()
    }
}

/// Compares short sequences with the reference, and long ones with themselves in other steps.
fn check<B: Backend>(backend: &mut B, case: &Case, [short, long]: [usize; 2]) {
    let (format, lengths) = (attention_precision(backend), [short, 70, 3]);
    let chunks = || {
        let mut sizes = [90, 1, 2, 37, 1, 1, 7].into_iter().cycle();
        move || sizes.next().unwrap()
    };
    let expected = Rig::new(&mut Reference::like(backend), case).run(sequences(&lengths), chunks());
    let actual = Rig::new(backend, case).run(sequences(&lengths), chunks());
    assert_close(&format!("{case:?}"), format, &actual.concat(), &expected.concat());

    let (rng, lengths) = (&mut fastrand::Rng::with_seed(4), [long, 280, 20]);
    let expected = Rig::new(backend, case).run(sequences(&lengths), || 170);
    let actual = Rig::new(backend, case).run(sequences(&lengths), || rng.choice([1, 1, 1, 1, 5, 8, 64, 101]).unwrap());
    assert_same_bits(&format!("{case:?}"), &actual, &expected);
}

pub fn windows_need_no_pages_behind_them<B: Backend>(backend: &mut B) {
    for (heads, window) in [([2, 1, 24], 1), ([4, 2, 64], 33), ([8, 1, 64], 128), ([3, 1, 128], 65), ([2, 2, 64], 600)]
    {
        check(backend, &Case::of(&[group(1, heads, Some(window))]), [270, 1200]);
    }
}

pub fn groups_share_slabs<B: Backend>(backend: &mut B) {
    // The smaller pages fill a slab whole, and then leave a rest.
    check(backend, &Case::of(&[group(1, [2, 1, 64], None), group(2, [4, 2, 64], Some(70))]), [200, 600]);
    let three = [group(3, [2, 1, 128], Some(40)), group(2, [4, 1, 64], None), group(1, [3, 1, 80], Some(200))];
    check(backend, &Case::of(&three), [200, 600]);
}

pub fn pages_are_copied_within_and_between_slabs<B: Backend>(backend: &mut B) {
    let shapes = [2, 5].map(|layers| group(layers, [2, 1, 64], None).shape);
    let slabs = Slabs { count: 3, bytes: backend.page_bytes(shapes[1]) };
    let mut pools = backend.shared_pages(&shapes, slabs).unwrap();
    let ios = Vec::from_iter(pools.iter().map(|pool| backend.page_io(pool).unwrap()));
    // Two small pages fit a slab. The middle slab serves the other pool.
    let pages = [(0, 0), (0, 1), (1, 1), (0, 4), (0, 5)];
    for (byte, (pool, page)) in (1..).zip(pages) {
        ios[pool].write(page, &vec![byte; ios[pool].page_bytes()]).unwrap();
    }
    let copies = [(1, 0), (4, 1)].map(|(from, to)| PageCopy { from, to, tokens: PAGE_TOKENS });
    backend.copy_pages(&mut pools[0], &copies).unwrap();
    backend.wait().unwrap();
    ios[0].zero(4).unwrap();
    for (expected, (pool, page)) in [2, 4, 3, 0, 5].into_iter().zip(pages) {
        let mut bytes = vec![0xA5; ios[pool].page_bytes()];
        ios[pool].read(page, PAGE_TOKENS, &mut bytes).unwrap();
        assert!(bytes.iter().all(|&byte| byte == expected), "page {page} of pool {pool} holds other bytes");
    }
}

pub fn sinks_join_the_softmax<B: Backend>(backend: &mut B) {
    for groups in [
        [group(1, [8, 1, 64], Some(128)), group(1, [8, 1, 64], None)],
        [group(1, [6, 2, 24], Some(3)), group(1, [2, 2, 128], None)],
    ] {
        check(backend, &Case { sinks: true, ..Case::of(&groups) }, [150, 1200]);
    }
}

pub fn heads_are_normalized_and_scaled<B: Backend>(backend: &mut B) {
    let groups = [group(2, [4, 2, 64], None), group(1, [3, 1, 24], Some(50)), group(1, [2, 1, 128], None)];
    check(backend, &Case { scales: true, ..Case::of(&groups) }, [210, 300]);
}

pub fn layers_read_the_kv_of_others<B: Backend>(backend: &mut B) {
    let groups = [group(2, [4, 2, 64], Some(50)), group(1, [4, 1, 128], None)];
    for scales in [false, true] {
        check(backend, &Case { scales, shared_kv: true, ..Case::of(&groups) }, [150, 300]);
    }
}

pub fn heads_of_256_conform<B: Backend>(backend: &mut B) {
    check(backend, &Case::of(&[group(1, [4, 2, 256], Some(100)), group(1, [2, 1, 256], None)]), [150, 600]);
}

pub fn heads_of_512_conform<B: Backend>(backend: &mut B) {
    check(backend, &Case::of(&[group(1, [2, 2, 512], Some(100))]), [130, 300]);
    check(backend, &Case { scales: true, ..Case::of(&[group(1, [8, 1, 512], None)]) }, [90, 600]);
}

/// A hash of the results of layers that have everything.
#[allow(dead_code, reason = "only the CPU's bits are stored")]
pub fn layer_bits<B: Backend>(backend: &mut B) -> blake3::Hash {
    let groups = vec![group(2, [4, 2, 24], Some(70)), group(1, [2, 1, 512], None)];
    let mut chunks = [300, 290, 1, 8].into_iter().cycle();
    let case = Case { groups, scales: true, sinks: true, shared_kv: true };
    let results = Rig::new(backend, &case).run(sequences(&[599]), || chunks.next().unwrap());
    blake3::hash(bytemuck::cast_slice(&results.concat()))
}
