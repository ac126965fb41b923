//! Rotation, the page pool and attention: odd shapes, every mask, packed prefixes, and any way of cutting the work.

use std::ops::Range;

use proptest::prelude::*;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::{
    AttentionLayer, AttentionShape, Backend, Batch, HeadNorms, KvGroup, Limits, Mask, Norm, PAGE_TOKENS, PackedKv,
    PackedPrefix, PageCopy, PageId, PageIo, Probe, Rotary, Slots,
};

use super::{assert_close, attention_precision, bits, for_all, identity, matrix, random};

pub(super) const VOCABULARY: u32 = 97;
/// Tokens whose row is NaN throughout, or in its last value only.
const ALL_NAN: u32 = VOCABULARY;
const NAN_VALUE: u32 = VOCABULARY + 1;
pub(super) const LAYERS: usize = 2;
const LIMITS: Limits = Limits { rows: 1024, outputs: 48, context: 2560 };
const PAGES: PageId = 64;

#[derive(Debug, Clone, Copy)]
pub(super) struct Case {
    pub shape: AttentionShape,
    pub norms: bool,
    pub packed: bool,
    pub window: Option<usize>,
    /// In the pool.
    pub pages: PageId,
    pub seed: u64,
}

pub(super) fn cases() -> impl Strategy<Value = Case> {
    let head_dim = prop::sample::select(&[2, 24, 64, 64, 80, 128, 128][..]);
    let group = prop::sample::select(&[1, 2, 3, 4, 7][..]);
    (1..4usize, group, head_dim, any::<[bool; 2]>(), any::<u64>()).prop_map(
        |(kv_heads, group, head_dim, [norms, packed], seed)| {
            let shape = AttentionShape { layers: LAYERS, query_heads: kv_heads * group, kv_heads, head_dim };
            Case { shape, norms, packed, window: None, pages: PAGES, seed }
        },
    )
}

#[derive(Clone)]
pub(super) struct Sequence {
    pub tokens: Vec<u32>,
    pub table: Vec<PageId>,
    pub packed: bool,
}

/// Sequences of random tokens, on pages in random order.
pub(super) fn sequences(rng: &mut fastrand::Rng, lengths: &[usize], packed: bool) -> Vec<Sequence> {
    let mut free: Vec<PageId> = (0..PAGES).collect();
    rng.shuffle(&mut free);
    let sequence = |(index, &length): (usize, &usize)| Sequence {
        tokens: (0..length).map(|_| rng.u32(..VOCABULARY)).collect(),
        table: free.drain(..length.div_ceil(PAGE_TOKENS)).collect(),
        packed: packed && index % 2 == 0,
    };
    lengths.iter().enumerate().map(sequence).collect()
}

/// Attention layers whose queries, keys and values are looked up by token.
pub(super) struct Rig<'a, B: Backend> {
    pub backend: &'a mut B,
    shape: AttentionShape,
    tables: Vec<B::Matrix>,
    identity: B::Matrix,
    rotary: Rotary<B>,
    layers: Vec<AttentionLayer<B>>,
    pub pages: B::Pages,
    /// If set before the first step, steps store their keys and values here, and attend to `pages` as they are.
    pub stored_apart: Option<B::Pages>,
    prefix: PackedPrefix,
    loaded: B::Batch,
    /// For steps that only store, which are other operations.
    loaded_to_store: B::Batch,
    qkv: B::Floats,
    angles: B::Floats,
    attended: B::Operand,
    results: Vec<B::Floats>,
    /// For the next step, which leaves their weights.
    pub probes: Vec<Probe>,
    pub weights: Vec<Vec<u64>>,
}

impl<'a, B: Backend> Rig<'a, B> {
    pub fn new(backend: &'a mut B, case: Case, mask: Mask) -> Self {
        let shape = case.shape;
        let rng = &mut fastrand::Rng::with_seed(case.seed);
        let mut table = || {
            // At this scale attention is peaked, so a key that is misplaced or wrongly rotated shows.
            let mut values = random(rng, (VOCABULARY as usize + 2) * shape.qkv_width(), 2.5);
            values[ALL_NAN as usize * shape.qkv_width()..][..shape.qkv_width()].fill(f32::NAN);
            *values.last_mut().unwrap() = f32::NAN;
            matrix(backend, &values, shape.qkv_width())
        };
        let tables = (0..LAYERS).map(|_| table()).collect();
        let gains = [(); 2].map(|()| random(rng, shape.head_dim, 2.0));
        let layer = |index| {
            let [query, key] = gains
                .each_ref()
                .map(|gain| case.norms.then(|| Norm { gain: backend.vector(gain).unwrap(), epsilon: 1e-3 }));
            AttentionLayer {
                norms: HeadNorms { query, key, value: None },
                ..AttentionLayer::plain(index, shape.head_dim, mask)
            }
        };
        let layers = (0..LAYERS).map(layer).collect();
        let half = shape.head_dim / 2;
        let frequencies: Vec<f32> = (0..half).map(|i| 1e4f32.powf(-(i as f32) / half as f32)).collect();

        let mut pages = backend.pages(shape, case.pages as usize).unwrap();
        let mut packed_kv = || {
            let lengths: Vec<usize> =
                (0..LAYERS * shape.kv_heads).map(|_| rng.choice([0, 1, 17, 64, 150, 700]).unwrap()).collect();
            let count = lengths.iter().sum::<usize>() * shape.head_dim;
            PackedKv { lengths, keys: random(rng, count, 2.5), values: random(rng, count, 2.5) }
        };
        let removed = backend.add_packed(&mut pages, &packed_kv()).unwrap();
        let prefix = PackedPrefix { id: backend.add_packed(&mut pages, &packed_kv()).unwrap(), positions: 777 };
        backend.remove_packed(&mut pages, removed).unwrap();

        Self {
            identity: identity(backend, shape.query_width()),
            rotary: Rotary::plain(backend, &frequencies).unwrap(),
            loaded: backend.batch(LIMITS, &[KvGroup { shape, window: case.window }]).unwrap(),
            loaded_to_store: backend.batch(LIMITS, &[KvGroup { shape, window: case.window }]).unwrap(),
            stored_apart: None,
            qkv: backend.floats(LIMITS.rows, shape.qkv_width()).unwrap(),
            angles: backend.floats(LIMITS.rows, shape.head_dim).unwrap(),
            attended: backend.operand(LIMITS.rows, shape.query_width()).unwrap(),
            results: (0..LAYERS).map(|_| backend.floats(LIMITS.rows, shape.query_width()).unwrap()).collect(),
            probes: Vec::new(),
            weights: Vec::new(),
            backend,
            shape,
            tables,
            layers,
            pages,
            prefix,
        }
    }

    pub fn use_prefix(&mut self, kv: &PackedKv, positions: usize) {
        self.prefix = PackedPrefix { id: self.backend.add_packed(&mut self.pages, kv).unwrap(), positions };
    }

    fn batch(&self, spans: &[(&Sequence, Range<usize>)]) -> Batch {
        let mut batch = Batch::default();
        for (sequence, slots) in spans {
            let packed = sequence.packed.then_some(self.prefix);
            let rows = batch.push(
                &sequence.tokens[slots.clone()],
                [Slots { first_slot: slots.start, table: &sequence.table, packed }],
            );
            batch.outputs.push(rows.end - 1);
        }
        batch
    }

    /// Stores the keys and values of these `slots`, and spares the time of attending to them.
    pub fn store(&mut self, sequence: &Sequence, slots: Range<usize>) {
        for start in slots.clone().step_by(LIMITS.rows) {
            let batch = self.batch(&[(sequence, start..slots.end.min(start + LIMITS.rows))]);
            let operations = |backend: &mut B, batch: &B::Batch| {
                backend.angles(batch, &self.rotary, &mut self.angles)?;
                self.tables.iter().zip(&self.layers).try_for_each(|(table, layer)| {
                    backend.embed(batch, table, 1.0, &mut self.qkv)?;
                    backend.rotate_and_store(batch, layer, &mut self.qkv, &self.angles, &mut self.pages)
                })
            };
            self.backend.run(&batch, &mut self.loaded_to_store, operations).unwrap();
        }
    }

    /// Runs one step, and returns for each row what attention gave in all layers.
    pub fn step(&mut self, spans: &[(&Sequence, Range<usize>)]) -> Vec<Vec<f32>> {
        let batch = Batch { probes: std::mem::take(&mut self.probes), ..self.batch(spans) };
        self.weights.clear();
        let operations = |backend: &mut B, batch: &B::Batch| {
            backend.angles(batch, &self.rotary, &mut self.angles)?;
            for (layer, result) in self.results.iter_mut().enumerate() {
                backend.embed(batch, &self.tables[layer], 1.0, &mut self.qkv)?;
                let layer = &self.layers[layer];
                let stored = self.stored_apart.as_mut().unwrap_or(&mut self.pages);
                backend.rotate_and_store(batch, layer, &mut self.qkv, &self.angles, stored)?;
                backend.attend(batch, layer, &self.qkv, &self.pages, &mut self.attended)?;
                backend.weigh_keys(batch, layer, &self.qkv, &self.pages, &mut self.weights)?;
                backend.project(&self.attended, &self.identity, result)?;
            }
            Ok(())
        };
        self.backend.run(&batch, &mut self.loaded, operations).unwrap();

        let mut rows = vec![Vec::new(); batch.tokens.len()];
        for result in &self.results {
            let values = self.backend.read(result, rows.len()).unwrap();
            rows.iter_mut().zip(values.chunks(self.shape.query_width())).for_each(|(row, values)| row.extend(values));
        }
        rows
    }

    /// Runs one sequence alone, in the largest steps there are.
    pub fn alone(&mut self, sequence: &Sequence) -> Vec<Vec<f32>> {
        let length = sequence.tokens.len();
        let starts = (0..length).step_by(LIMITS.rows);
        starts.flat_map(|start| self.step(&[(sequence, start..length.min(start + LIMITS.rows))])).collect()
    }

    /// Leaves every slot of the pool as a failed request would.
    pub fn soil_pages(&mut self) {
        for first in (0..PAGES).step_by(8) {
            let table = (first..first + 8).collect();
            self.alone(&Sequence { tokens: vec![ALL_NAN; 8 * PAGE_TOKENS], table, packed: false });
        }
    }
}

#[track_caller]
pub(super) fn assert_same_bits(what: &str, actual: &[Vec<f32>], expected: &[Vec<f32>]) {
    assert_eq!(actual.len(), expected.len());
    let differing = actual.iter().zip(expected).position(|(a, b)| bits(a) != bits(b) || a.iter().any(|x| x.is_nan()));
    assert_eq!(differing, None, "{what}: this row differs or is NaN");
}

pub fn attention_matches_the_reference<B: Backend>(backend: &mut B) {
    let window = (0..100u32, prop_oneof![Just(0), 0..100u32]).prop_map(|(behind, ahead)| Mask { behind, ahead });
    let masks = prop_oneof![Just(Mask::CAUSAL), Just(Mask::BIDIRECTIONAL), window];
    for_all(
        backend,
        16,
        (cases(), masks, prop::collection::vec(2..170usize, 1..4)),
        |backend, (case, mask, lengths)| {
            let rng = &mut fastrand::Rng::with_seed(case.seed);
            let sequences = sequences(rng, &lengths, case.packed);
            // The second step holds decode rows, draft blocks over a prefix, and long chunks.
            let cuts: Vec<usize> = lengths.iter().map(|&n| n - rng.choice([1, 7, n / 2]).unwrap().min(n - 1)).collect();
            let first: Vec<_> = sequences.iter().zip(&cuts).map(|(s, &cut)| (s, 0..cut)).collect();
            let second: Vec<_> = sequences.iter().zip(&cuts).map(|(s, &cut)| (s, cut..s.tokens.len())).collect();

            let (format, mut reference) = (attention_precision(backend), Reference::like(backend));
            let (mut rig, mut oracle) = (Rig::new(backend, case, mask), Rig::new(&mut reference, case, mask));
            for spans in [first, second] {
                assert_close("attention", format, &rig.step(&spans).concat(), &oracle.step(&spans).concat());
            }
        },
    );
}

pub fn attention_is_the_same_however_it_is_batched<B: Backend>(backend: &mut B) {
    let masks = prop_oneof![3 => Just(Mask::CAUSAL), 1 => (0..200u32).prop_map(|behind| Mask { behind, ahead: 0 })];
    let longest = prop_oneof![3 => 1..400usize, 1 => 1000..2300usize];
    for_all(backend, 8, (cases(), masks, longest, 1..200usize, 1..70usize), |backend, (case, mask, a, b, c)| {
        let rng = &mut fastrand::Rng::with_seed(case.seed);
        let mut rig = Rig::new(backend, case, mask);
        let originals = sequences(rng, &[a, b, c], case.packed);
        let expected: Vec<_> = originals.iter().map(|sequence| rig.alone(sequence)).collect();

        rig.soil_pages();
        let mut moved = sequences(rng, &[a, b, c], case.packed);
        moved.iter_mut().zip(&originals).for_each(|(moved, original)| moved.tokens.clone_from(&original.tokens));
        let mut done = [0; 3];
        while done != [a, b, c] {
            let largest = rng.choice([1, 1, 8, 70, 300]).unwrap();
            let ends = [0, 1, 2].map(|i| moved[i].tokens.len().min(done[i] + rng.usize(0..=largest)));
            let mut active: Vec<usize> = (0..3).filter(|&i| ends[i] > done[i]).collect();
            if active.is_empty() {
                continue;
            }
            rng.shuffle(&mut active);
            let spans: Vec<_> = active.iter().map(|&i| (&moved[i], done[i]..ends[i])).collect();
            let wanted: Vec<_> = active.iter().flat_map(|&i| expected[i][done[i]..ends[i]].to_vec()).collect();
            assert_same_bits(&format!("slots {done:?} to {ends:?}"), &rig.step(&spans), &wanted);
            done = ends;
        }
    });
}

pub fn copied_pages_serve_as_the_originals<B: Backend>(backend: &mut B) {
    for_all(backend, 6, (cases(), 1..PAGE_TOKENS), |backend, (case, tokens)| {
        let rng = &mut fastrand::Rng::with_seed(case.seed);
        let mut rig = Rig::new(backend, case, Mask::CAUSAL);
        let [original, other, spare] = &sequences(rng, &[2 * PAGE_TOKENS; 3], false)[..] else { unreachable!() };
        let shared = PAGE_TOKENS + tokens;
        let mut branch = other.clone();
        branch.tokens[..shared].copy_from_slice(&original.tokens[..shared]);
        let expected = rig.alone(&branch);

        rig.alone(original);
        branch.table = vec![original.table[0], spare.table[0]];
        let copies = [
            PageCopy { from: original.table[1], to: spare.table[0], tokens },
            PageCopy { from: other.table[0], to: original.table[1], tokens: PAGE_TOKENS },
        ];
        rig.backend.copy_pages(&mut rig.pages, &copies).unwrap();
        assert_same_bits("after a copy", &rig.step(&[(&branch, shared..2 * PAGE_TOKENS)]), &expected[shared..]);
    });
}

pub fn pages_from_the_host_serve_as_the_originals<B: Backend>(backend: &mut B) {
    let tokens = prop_oneof![3 => 1..PAGE_TOKENS, 1 => Just(PAGE_TOKENS)];
    for_all(backend, 6, (cases(), tokens), |backend, (case, tokens)| {
        let rng = &mut fastrand::Rng::with_seed(case.seed);
        let [original, moved] = &mut sequences(rng, &[3 * PAGE_TOKENS; 2], false)[..] else { unreachable!() };
        moved.tokens.clone_from(&original.tokens);
        let kept = PAGE_TOKENS + tokens;
        let read = |io: &dyn PageIo, page: PageId, tokens: usize| {
            let mut bytes = io.allocate(io.page_bytes()).unwrap();
            bytes.fill(0xA5);
            io.read(page, tokens, &mut bytes).unwrap();
            bytes
        };

        let mut rig = Rig::new(backend, case, Mask::CAUSAL);
        let io = rig.backend.page_io(&rig.pages).unwrap();
        assert_eq!(io.page_bytes(), rig.backend.page_bytes(case.shape));
        let expected = rig.alone(original);
        drop(rig);
        let saved = [read(&*io, original.table[0], PAGE_TOKENS), read(&*io, original.table[1], tokens)];
        assert!(read(&*io, original.table[2], 0).iter().all(|&byte| byte == 0), "unused slots are not zeros");

        let mut rig = Rig::new(backend, case, Mask::CAUSAL);
        let io = rig.backend.page_io(&rig.pages).unwrap();
        rig.soil_pages();
        rig.step(&[(original, 0..kept)]);
        // The step fills the page's later slots, which held NaN, while another thread reads the earlier ones.
        let again = std::thread::scope(|scope| {
            let reader = scope.spawn(|| read(&*io, original.table[1], tokens));
            rig.step(&[(original, kept..3 * PAGE_TOKENS)]);
            reader.join().unwrap()
        });
        assert!(**again == **saved[1], "what unused slots hold shows in a page's bytes");

        saved.iter().zip(&moved.table).for_each(|(bytes, &page)| io.write(page, bytes).unwrap());
        assert_same_bits("in another pool", &rig.step(&[(moved, kept..3 * PAGE_TOKENS)]), &expected[kept..]);
    });
}

pub fn nan_stays_with_the_rows_that_see_it<B: Backend>(backend: &mut B) {
    let poison = prop::sample::select(&[ALL_NAN, NAN_VALUE][..]);
    for_all(backend, 6, (cases(), 1..140usize, poison), |backend, (case, slot, poison)| {
        let rng = &mut fastrand::Rng::with_seed(case.seed);
        let mut rig = Rig::new(backend, case, Mask::CAUSAL);
        let [mut failing, neighbour] = sequences(rng, &[150, 40], case.packed).try_into().ok().unwrap();
        let expected = [rig.alone(&failing), rig.alone(&neighbour)];

        failing.tokens[slot] = poison;
        let rows = rig.step(&[(&failing, 0..149), (&neighbour, 0..40)]);
        assert_same_bits("before the NaN", &rows[..slot], &expected[0][..slot]);
        assert_same_bits("the neighbour", &rows[149..], &expected[1]);
        let decoded = rig.step(&[(&failing, 149..150)]);
        for row in rows[slot..149].iter().chain(&decoded) {
            assert!(row.last().unwrap().is_nan(), "a row that sees a NaN gave a number");
        }
    });
}
