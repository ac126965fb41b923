//! Attention on the heads of real models, at depths that only a GPU reaches in a test. Each depth and row count takes
//! other kernels and another division among blocks.

use std::ops::Range;

use rekindle_kernels::multi_step::{DecodeSequence, MAX_STEPS, SequenceChain};
use rekindle_kernels::reference::{Reference, upload};
use rekindle_kernels::sampling::{NoiseKey, SampleBatch, SampleRow};
use rekindle_kernels::selection::{Blocks, Chain, Draw, Vocabulary};
use rekindle_kernels::{
    AttentionLayer, AttentionShape, Backend, Batch, KvGroup, KvStorage, Limits, Mask, NO_PAGE, PAGE_TOKENS, PackedKv,
    PackedPrefix, PageCopy, PageId, Probe, Rotary, Slots,
};

use crate::conformance::{assert_close, bits};
use crate::inputs::{matrix, random};

const VOCABULARY: usize = 97;
const LIMITS: Limits = Limits { rows: 2048, outputs: 256, context: 10_240 };
/// The pages beyond those of the one sequence, for the sequences that branch off it.
const SPARE_PAGES: usize = 128;
/// Attention's output is read through a random matrix with this many rows.
const READ_WIDTH: usize = 64;

const fn group([query_heads, kv_heads, head_dim]: [usize; 3], window: Option<usize>) -> KvGroup {
    KvGroup { shape: AttentionShape { layers: 1, query_heads, kv_heads, head_dim }, window }
}

const GEMMA_4: [KvGroup; 2] = [group([16, 2, 512], None), group([16, 8, 256], Some(1024))];
const GPT_OSS: [KvGroup; 2] = [group([64, 8, 64], None), group([64, 8, 64], Some(128))];
/// Gemma 3's global layers, and a window on the usual heads.
const OTHERS: [KvGroup; 2] = [group([4, 1, 256], None), group([8, 2, 128], Some(4096))];
/// Llama 3's heads, and seven query heads for each KV head, which no block's lines divide.
const LLAMA: [KvGroup; 2] = [group([32, 8, 128], None), group([14, 2, 64], None)];

/// A layer with sinks, whose queries, keys and values are looked up by token.
struct Layer<B: Backend> {
    attention: AttentionLayer<B>,
    rotary: Rotary<B>,
    /// The lookup table, and the matrix through which the output is read.
    matrices: [B::Matrix; 2],
    /// The angles, the queries with their keys and values, and the result.
    floats: [B::Floats; 3],
    attended: B::Operand,
    pages: B::Pages,
}

impl<B: Backend> Layer<B> {
    fn new(backend: &mut B, rng: &mut fastrand::Rng, group: usize, KvGroup { shape, window }: KvGroup) -> Self {
        let plain = AttentionLayer::plain(0, shape.head_dim, Mask::causal_within(window));
        let sinks = Some(backend.vector(&random(rng, shape.query_heads, 8.0)).unwrap());
        let (qkv_width, query_width) = (shape.qkv_width(), shape.query_width());
        let matrices = [(VOCABULARY, qkv_width, 2.5), (READ_WIDTH, query_width, 2.0 / (query_width as f32).sqrt())];
        Self {
            attention: AttentionLayer { group, sinks, ..plain },
            rotary: Rotary::plain(backend, &random(rng, shape.head_dim / 2, 0.1)).unwrap(),
            matrices: matrices
                .map(|(rows, columns, scale)| matrix(backend, &random(rng, rows * columns, scale), columns)),
            floats: [shape.head_dim, qkv_width, READ_WIDTH].map(|width| backend.floats(LIMITS.rows, width).unwrap()),
            attended: backend.operand(LIMITS.rows, query_width).unwrap(),
            pages: backend.pages(shape, LIMITS.context / PAGE_TOKENS + SPARE_PAGES).unwrap(),
        }
    }
}

/// A layer for each group, and one sequence of random tokens.
struct Rig<'a, B: Backend> {
    backend: &'a mut B,
    groups: &'a [KvGroup],
    layers: Vec<Layer<B>>,
    loaded: B::Batch,
    tokens: Vec<u32>,
    packed: Option<PackedPrefix>,
    key_weights: Vec<Vec<u64>>,
}

impl<'a, B: Backend> Rig<'a, B> {
    fn new(backend: &'a mut B, groups: &'a [KvGroup]) -> Self {
        let rng = &mut fastrand::Rng::with_seed(1);
        Self {
            layers: groups.iter().enumerate().map(|(index, &group)| Layer::new(backend, rng, index, group)).collect(),
            loaded: backend.batch(LIMITS, groups).unwrap(),
            tokens: (0..LIMITS.context).map(|_| rng.u32(..VOCABULARY as u32)).collect(),
            packed: None,
            key_weights: Vec::new(),
            backend,
            groups,
        }
    }

    /// The tokens of `slots`, placed at `planned` instead. No page exists behind the window of their true place.
    fn batch(&self, slots: Range<usize>, planned: usize) -> Batch {
        let table = |group: &KvGroup| -> Vec<PageId> {
            let gone = group.window.map_or(0, |window| (slots.start + 1).saturating_sub(window) / PAGE_TOKENS);
            (0..LIMITS.context / PAGE_TOKENS).map(|page| if page < gone { NO_PAGE } else { page as PageId }).collect()
        };
        let (tables, mut batch) = (Vec::from_iter(self.groups.iter().map(table)), Batch::default());
        let slots_in = tables.iter().map(|table| Slots { first_slot: planned, table, packed: self.packed });
        batch.outputs = batch.push(&self.tokens[slots], slots_in).take(LIMITS.outputs).collect();
        batch
    }

    /// A sequence for each of `spans`, which shares the pages before its rows and has copies of the others.
    fn branches(&mut self, spans: &[Range<usize>]) -> Batch {
        let (mut batch, mut copies) = (Batch::default(), Vec::new());
        for slots in spans {
            let mut table = Vec::from_iter(0..slots.end.div_ceil(PAGE_TOKENS) as PageId);
            for page in &mut table[slots.start / PAGE_TOKENS..] {
                let to = (LIMITS.context / PAGE_TOKENS + copies.len()) as PageId;
                copies.push(PageCopy { from: std::mem::replace(page, to), to, tokens: PAGE_TOKENS });
            }
            let slots_in =
                vec![Slots { first_slot: slots.start, table: &table, packed: self.packed }; self.groups.len()];
            let rows = batch.push(&self.tokens[slots.clone()], slots_in);
            batch.outputs.extend(rows);
        }
        batch.outputs.truncate(LIMITS.outputs);
        self.layers.iter_mut().for_each(|layer| self.backend.copy_pages(&mut layer.pages, &copies).unwrap());
        batch
    }

    /// Returns for each row what attention gave in all layers.
    fn run(&mut self, batch: &Batch) -> Vec<f32> {
        let operations = |backend: &mut B, loaded: &B::Batch| {
            for Layer { attention, rotary, matrices, floats, attended, pages } in &mut self.layers {
                let ([table, reader], [angles, qkv, result]) = (matrices, floats);
                backend.angles(loaded, rotary, angles)?;
                backend.embed(loaded, table, 1.0, qkv)?;
                backend.rotate_and_store(loaded, attention, qkv, angles, pages)?;
                backend.attend(loaded, attention, qkv, pages, attended)?;
                if !batch.probes.is_empty() {
                    backend.weigh_keys(loaded, attention, qkv, pages, &mut self.key_weights)?;
                }
                backend.project(attended, reader, result)?;
            }
            Ok(())
        };
        self.backend.run(batch, &mut self.loaded, operations).unwrap();
        let rows = batch.tokens.len();
        let layers = Vec::from_iter(self.layers.iter().map(|layer| self.backend.read(&layer.floats[2], rows).unwrap()));
        let row = |row: usize| layers.iter().flat_map(move |layer| &layer[row * READ_WIDTH..][..READ_WIDTH]);
        (0..rows).flat_map(row).copied().collect()
    }

    fn step(&mut self, slots: Range<usize>) -> Vec<f32> {
        self.run(&self.batch(slots.clone(), slots.start))
    }

    /// Runs the whole sequence in the largest steps.
    fn prefill(&mut self) -> Vec<f32> {
        let results: Vec<f32> =
            (0..LIMITS.context).step_by(LIMITS.rows).flat_map(|first| self.step(first..first + LIMITS.rows)).collect();
        assert!(results.iter().all(|x| x.is_finite()));
        results
    }

    /// Sequences branch off at `count` of the `depths`, with several mixes of row counts.
    fn assert_branches_repeat(
        &mut self,
        rng: &mut fastrand::Rng,
        count: usize,
        depths: Range<usize>,
        prefilled: &[f32],
    ) {
        let (groups, width) = (self.groups, self.groups.len() * READ_WIDTH);
        for rows in [&[1][..], &[1, 2, 5], &[1, 1, 1, 3, 40]] {
            let span = |_| (rng.usize(depths.clone()), *rng.choice(rows).unwrap());
            let spans = Vec::from_iter((0..count).map(span).map(|(first, rows)| first..first + rows));
            let expected = spans.iter().flat_map(|slots| &prefilled[slots.start * width..slots.end * width]);
            let (expected, batch) = (Vec::from_iter(expected.copied()), self.branches(&spans));
            for route in ["launched", "recorded", "replayed"] {
                assert!(bits(&self.run(&batch)) == bits(&expected), "{groups:?}, {route}: {spans:?}");
            }
        }
    }

    /// Puts random keys and values before the sequence of a single group, with these lengths for its KV heads.
    fn add_packed(&mut self, lengths: Vec<usize>) {
        let (rng, head_dim) = (&mut fastrand::Rng::with_seed(2), self.groups[0].shape.head_dim);
        let [keys, values] = [(); 2].map(|()| random(rng, lengths.iter().sum::<usize>() * head_dim, 2.5));
        let id = self.backend.add_packed(&mut self.layers[0].pages, &PackedKv { lengths, keys, values }).unwrap();
        self.packed = Some(PackedPrefix { id, positions: 900 });
    }

    #[track_caller]
    fn assert_repeats(&mut self, batch: &Batch, first_slot: usize, prefilled: &[f32]) {
        let (actual, rows) = (self.run(batch), batch.tokens.len());
        let expected = &prefilled[first_slot * self.groups.len() * READ_WIDTH..][..actual.len()];
        let differing = bits(&actual).iter().zip(bits(expected)).position(|(&a, b)| a != b);
        let group = differing.map(|at| self.groups[at / READ_WIDTH % self.groups.len()]);
        assert_eq!(group, None, "{rows} rows from slot {first_slot} give other bits than in prefill");
    }
}

pub fn deep_groups_give_the_same_bits_in_any_steps<B: Backend>(backend: &mut B) {
    for groups in [GEMMA_4, GPT_OSS, OTHERS, LLAMA] {
        let mut rig = Rig::new(backend, &groups);
        let prefilled = rig.prefill();
        // Around the ends of windows and segments, and where segments grow long.
        for first in [0, 127, 255, 256, 300, 511, 1023, 1024, 1100, 4200, 8190, 8192, 8300, 9215, 9900] {
            // Steps of one row are launched, then recorded, then replayed.
            for rows in [1, 1, 1, 2, 4, 7, 12, 30, 300] {
                rig.assert_repeats(&rig.batch(first..first + rows, first), first, &prefilled);
            }
        }
    }
}

/// Sequences that branch off at different depths have nested prefixes.
pub fn deep_shared_prefixes_give_the_bits_of_prefill<B: Backend>(backend: &mut B) {
    let rng = &mut fastrand::Rng::with_seed(3);
    for groups in [GEMMA_4, GPT_OSS, OTHERS, LLAMA] {
        let mut rig = Rig::new(backend, &groups);
        let prefilled = rig.prefill();
        for (count, depths) in
            [(2, 9300..9400), (3, 0..10_000), (12, 300..700), (32, 8200..8300), (50, 0..10_000), (60, 7700..7800)]
        {
            rig.assert_branches_repeat(rng, count, depths, &prefilled);
        }
    }
}

/// One head's prefix ends in a late partition, and the other's inside an early one.
pub fn long_packed_prefixes_give_the_bits_of_prefill<B: Backend>(backend: &mut B) {
    let (rng, lengths) = (&mut fastrand::Rng::with_seed(4), [9500, 1400]);
    for groups in [[group([8, 2, 128], None)], [group([14, 2, 64], None)], [group([8, 2, 64], Some(1200))]] {
        let (format, mut reference) = (backend.format(), Reference::like(backend));
        let (mut rig, mut plain) = (Rig::new(backend, &groups), Rig::new(&mut reference, &groups));
        rig.add_packed(lengths.into());
        plain.add_packed(lengths.into());
        let prefilled = rig.prefill();
        assert_close("a long packed prefix", format, &prefilled[..4 * READ_WIDTH], &plain.step(0..4));
        for first in [0, 300, 1024, 1500, 9000] {
            for rows in [1, 7, 30, 300] {
                rig.assert_repeats(&rig.batch(first..first + rows, first), first, &prefilled);
            }
        }
        for (count, depths) in [(12, 0..100), (60, 1300..1400), (60, 5000..10_000)] {
            rig.assert_branches_repeat(rng, count, depths, &prefilled);
        }
    }
}

/// Every draft is wrong, so the sequence falls further behind its plan with each step.
pub fn windows_follow_a_sequence_that_lags<B: Backend>(backend: &mut B) {
    let tokens = Vec::from_iter(0..VOCABULARY as u32);
    let mut selector = backend.selector(Vocabulary { tokens: &tokens, shard_starts: &[], markov: None }).unwrap();
    let [target, drafter] = [1, 2].map(|best| {
        let logits = Vec::from_iter((0..8 * VOCABULARY).map(|at| f32::from(at % VOCABULARY == best)));
        upload(backend, &logits, VOCABULARY).unwrap()
    });
    let chain = Chain { anchor: 0, temperature: 0.0, noise: NoiseKey::default(), draw: Draw::SharedNoise };
    let requests = SampleBatch { rows: vec![SampleRow::default()], ..SampleBatch::default() };
    for groups in [GEMMA_4, GPT_OSS] {
        let mut rig = Rig::new(backend, &groups);
        let prefilled = rig.prefill();
        for (start, rows) in [(110, 2), (1010, 6), (8370, 2), (9200, 6)] {
            rig.backend.start_multi_step(&[DecodeSequence { anchor: 0, rows }], &requests).unwrap();
            for step in 0..MAX_STEPS {
                let blocks = Blocks { rows: rows - 1, positions: 0..rows - 1 };
                rig.backend
                    .queue_drafts(&mut selector, &drafter, &blocks, &[SequenceChain { sequence_id: 0, chain }], 0)
                    .unwrap();
                let batch = Batch {
                    sequence_ids: vec![0],
                    ..rig.batch(start + step..start + step + rows, start + step * rows)
                };
                rig.assert_repeats(&batch, start + step, &prefilled);
                rig.backend.queue_sampling(&target).unwrap();
            }
            assert_eq!(rig.backend.finish_multi_step().unwrap()[0].len(), MAX_STEPS);
        }
    }
}

/// What a wide head gives under a probe, and then behind a packed prefix.
fn probed_and_packed<B: Backend>(backend: &mut B, head_dim: usize) -> [Vec<f32>; 3] {
    let groups = [group([4, 2, head_dim], None)];
    let mut rig = Rig::new(backend, &groups);
    let probes = vec![Probe { span: 0, rows: 100..140, scored: 0..2, tail: 2 }];
    let plain = rig.run(&Batch { probes, ..rig.batch(0..140, 0) });
    let weights = rig.key_weights[0].iter().map(|&weight| weight as f32 / Probe::UNITS).collect();

    rig.add_packed(vec![700, 17]);
    [plain, weights, [0..70, 70..71, 71..78].into_iter().flat_map(|slots| rig.step(slots)).collect()]
}

pub fn wide_heads_take_probes_and_packed_prefixes<B: Backend>(backend: &mut B) {
    let format = backend.format();
    for head_dim in [192, 256, 320, 512] {
        let mut reference = Reference::new(format);
        reference.set_kv_format(backend.kv_format()).unwrap();
        let expected = probed_and_packed(&mut reference, head_dim);
        let results = probed_and_packed(backend, head_dim).into_iter().zip(expected);
        for ((actual, expected), what) in results.zip(["attention", "key weights", "a packed prefix"]) {
            assert_close(&format!("{what} with heads of {head_dim}"), format, &actual, &expected);
        }
    }
}
