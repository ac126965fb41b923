//! What every back end must do with experts. Each check takes a back end of any format, and some cases.

mod cases;

use std::collections::HashSet;

use cases::{Case, Routing, Scores};
pub use cases::{floats, mixed, quantized, routers, ungated_floats, ungated_quantized};
use rekindle_kernels::reference::Reference;
use rekindle_kernels::{
    Backend, Conversion, Encoding, Expert, ExpertBiases, ExpertLayer, ExpertShape, Format, Norm, Scoring, Tensor,
};

use crate::inputs::{batch_buffer, batch_of, matrix, quantized_weights, random};

/// Tokens with ordinary inputs. A batch repeats them.
const TOKENS: u32 = 37;
/// Tokens whose results are NaN: for a NaN among the logits, for +∞ among those of a softmax, and for a NaN
/// among the inputs.
const FAILING: [u32; 3] = [TOKENS, TOKENS + 1, TOKENS + 2];
/// Large enough to show in the results.
const EPSILON: f32 = 0.25;

fn weights(rng: &mut fastrand::Rng, encoding: Encoding, rows: usize, columns: usize) -> Vec<u8> {
    match encoding {
        Encoding::Quantized(quant) => quantized_weights(rng, quant, rows, columns, false),
        Encoding::Float(format) => {
            let mut bytes = vec![0; encoding.bytes(rows * columns)];
            let values = random(rng, rows * columns, 3.0 / (columns as f32).sqrt());
            Tensor::from_f32(&values, columns).convert(Conversion::Float(format), &mut bytes);
            bytes
        }
    }
}

/// Eighths, so that sums with the sigmoids of the logits either tie or differ by far more than any rounding.
fn choice_bias(case: Case) -> Option<Vec<f32>> {
    let rng = &mut fastrand::Rng::with_seed(0);
    let bias = (0..case.shape.count).map(|_| f32::from(rng.i8(-2..=2)) / 8.0);
    (case.scores == Scores::SigmoidWithChoiceBias).then(|| bias.collect())
}

fn load_experts<B: Backend>(backend: &mut B, rng: &mut fastrand::Rng, case: Case) -> B::Experts {
    let ExpertShape { count, hidden_size: hidden, intermediate_size: intermediate, .. } = case.shape;
    let [first, second] = case.encodings;
    let shapes = [(first, intermediate, hidden), (first, intermediate, hidden), (second, hidden, intermediate)];
    let bytes = shapes.map(|(encoding, rows, columns)| weights(rng, encoding, count * rows, columns));
    let biases = shapes.map(|(_, rows, _)| random(rng, count * rows, 0.7));
    let expert = |index: usize| {
        let [(gate, gate_bias), (up, up_bias), (down, down_bias)] = [0, 1, 2].map(|part| {
            let (encoding, rows, columns) = shapes[part];
            let (all, own) = (
                Tensor { encoding, rows: count * rows, columns, bytes: &bytes[part] },
                index * rows..(index + 1) * rows,
            );
            (all.slice(own.clone()), &biases[part][own])
        });
        Expert {
            gate: case.has_gates.then_some(gate),
            up,
            down,
            biases: case.biases.then_some(ExpertBiases { gate: gate_bias, up: up_bias, down: down_bias }),
        }
    };
    let (experts, scales) =
        (Vec::from_iter((0..count).map(expert)), Vec::from_iter((0..count).map(|_| 0.5 + rng.f32())));
    let (Case { shape, gating, renormalize, last_is_shared, .. }, choice_bias) = (case, choice_bias(case));
    let scoring = match case.scores {
        Scores::Softmax => Scoring::Softmax,
        _ => Scoring::Sigmoid { choice_bias: choice_bias.as_deref(), epsilon: EPSILON },
    };
    let scales = case.scales.then_some(&scales[..]);
    let layer = ExpertLayer { shape, experts: &experts, gating, scoring, renormalize, scales, last_is_shared };
    backend.experts(layer).unwrap()
}

/// Each token's logits, which are exact in every format.
fn router_logits(rng: &mut fastrand::Rng, case: Case) -> Vec<Vec<f32>> {
    let ExpertShape { count, top_k, .. } = case.shape;
    let row = |token: u32| {
        let mut logits =
            Vec::from_iter((0..count).map(|_| f32::from(rng.i8(0..6)) * if rng.bool() { 0.25 } else { -0.25 }));
        match case.routing {
            Routing::Random if token % 9 == 4 && top_k < count => logits[rng.usize(..count)] = f32::NEG_INFINITY,
            Routing::Random => {}
            Routing::Skewed => (logits[0], logits[count - 1]) = (-2.0, 2.0),
            Routing::Tied => logits.fill(-0.5),
        }
        if token == FAILING[0] {
            logits[rng.usize(..count)] = f32::NAN;
        } else if token == FAILING[1] {
            let bad = if case.scores == Scores::Softmax { f32::INFINITY } else { f32::NAN };
            logits[rng.usize(..count - usize::from(case.last_is_shared))] = bad;
        }
        logits
    };
    (0..TOKENS + FAILING.len() as u32).map(row).collect()
}

/// A layer whose inputs and logits are looked up by token. All its steps use the same buffers, so they may be replayed.
struct Rig<'a, B: Backend> {
    backend: &'a mut B,
    logits: Vec<Vec<f32>>,
    /// Of the inputs, and of the logits.
    tables: [B::Matrix; 2],
    norm: Norm<B>,
    experts: B::Experts,
    scratch: B::ExpertScratch,
    loaded: B::Batch,
    /// The logits, the inputs that the results are then added to, and the results alone.
    floats: [B::Floats; 3],
    operand: B::Operand,
}

impl<'a, B: Backend> Rig<'a, B> {
    fn new(backend: &'a mut B, case: Case) -> Self {
        let (ExpertShape { count, hidden_size, .. }, rng) =
            (case.shape, &mut fastrand::Rng::with_seed(case.rows as u64));
        let logits = router_logits(rng, case);
        // Rows of ±1 have the same norm in any order of summation.
        let mut signs = Vec::from_iter((0..logits.len() * hidden_size).map(|_| if rng.bool() { 1.0 } else { -1.0 }));
        *signs.last_mut().unwrap() = f32::NAN;
        Self {
            tables: [matrix(backend, &signs, hidden_size), matrix(backend, &logits.concat(), count)],
            norm: Norm { gain: backend.vector(&random(rng, hidden_size, 1.5)).unwrap(), epsilon: 0.0 },
            experts: load_experts(backend, rng, case),
            scratch: backend.expert_scratch(case.rows, case.shape).unwrap(),
            loaded: batch_buffer(backend, case.rows),
            floats: [count, hidden_size, hidden_size].map(|width| backend.floats(case.rows, width).unwrap()),
            operand: backend.operand(case.rows, hidden_size).unwrap(),
            logits,
            backend,
        }
    }

    /// For each token, its results and then their sums with its inputs.
    fn step(&mut self, tokens: &[u32]) -> Vec<Vec<f32>> {
        let [logits, stream, alone] = &mut self.floats;
        let operations = |backend: &mut B, batch: &B::Batch| {
            backend.embed(batch, &self.tables[0], 1.0, stream)?;
            backend.embed(batch, &self.tables[1], 1.0, logits)?;
            backend.rms_norm(stream, &self.norm, &mut self.operand)?;
            backend.apply_experts(&self.operand, logits, &self.experts, &mut self.scratch, false, alone)?;
            backend.apply_experts(&self.operand, logits, &self.experts, &mut self.scratch, true, stream)
        };
        self.backend.run(&batch_of(tokens), &mut self.loaded, operations).unwrap();
        let [alone, added] = [alone, stream].map(|result| self.backend.read(result, tokens.len()).unwrap());
        let width = alone.len() / tokens.len();
        alone.chunks(width).zip(added.chunks(width)).map(|(alone, added)| [alone, added].concat()).collect()
    }
}

fn ordinary_tokens(count: usize) -> Vec<u32> {
    (0..TOKENS).cycle().take(count).collect()
}

fn root_mean_square(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = values.len() as f32;
    (values.map(|x| x * x).sum::<f32>() / count).sqrt()
}

pub fn match_the_reference<B: Backend>(backend: &mut B, case: Case) {
    let (format, width) = (backend.format(), case.shape.hidden_size);
    let share = match format {
        _ if case.encodings.iter().any(|encoding| encoding.quant().is_some()) => 0.06,
        Format::Bf16 => 0.03,
        Format::F16 => 4e-3,
        Format::F32 => 1e-4,
    };
    let expected = Rig::new(&mut Reference::new(format), case).step(&ordinary_tokens(case.rows.min(TOKENS as usize)));
    let typical = root_mean_square(expected.iter().map(|row| root_mean_square(row[..width].iter().copied())));
    let actual = Rig::new(backend, case).step(&ordinary_tokens(case.rows));
    for (row, (actual, expected)) in actual.iter().zip(expected.iter().cycle()).enumerate() {
        let size = root_mean_square(expected[..width].iter().copied()).max(typical);
        let error = root_mean_square(actual.iter().zip(expected).map(|(a, b)| a - b));
        assert!(error <= share * size, "row {row} is off by {error} of {size} in {format}, {case:?}");
        let wrong = actual.iter().zip(expected).position(|(a, b)| (a - b).abs() > 4.0 * share * size);
        assert_eq!(wrong, None, "this column of row {row} is wrong in {format}, {case:?}");
    }
}

/// Rows that fail are among the others, and must leave them as they are.
pub fn are_the_same_for_any_rows<B: Backend>(backend: &mut B, case: Case) {
    let (rng, mut rig) = (&mut fastrand::Rng::with_seed(0), Rig::new(backend, case));
    let whole = rig.step(&ordinary_tokens(case.rows));
    let known = TOKENS.min(case.rows as u32);
    for count in [1, 1, 1, 2, 3, 8, 8, 8, rng.usize(1..=case.rows.min(40)), rng.usize(1..=case.rows), case.rows] {
        // With few distinct tokens, few experts share all the rows.
        let distinct = rng.choice([1, 3, known, known]).unwrap();
        let first = rng.u32(..=known - distinct);
        let mut tokens = Vec::from_iter((0..count).map(|_| first + rng.u32(..distinct)));
        if count > 3 {
            rng.choose_multiple(&mut tokens, 3).into_iter().zip(FAILING).for_each(|(token, failing)| *token = failing);
        }
        for (row, &token) in rig.step(&tokens).iter().zip(&tokens) {
            if FAILING.contains(&token) {
                assert!(row.iter().all(|x| x.is_nan()), "token {token} gives a number among {count} rows in {case:?}");
            } else {
                let same =
                    row.iter().zip(&whole[token as usize]).all(|(a, b)| a.is_finite() && a.to_bits() == b.to_bits());
                assert!(same, "token {token} has other bits among {count} rows in {case:?}");
            }
        }
    }
    assert!(rig.step(&FAILING[..1])[0].iter().all(|x| x.is_nan()), "a lone NaN gives a number in {case:?}");
}

pub fn are_counted_when_they_have_rows<B: Backend>(backend: &mut B, case: Case) {
    let (mut rig, mut expected) = (Rig::new(backend, case), 0);
    let (shared, bias) = (usize::from(case.last_is_shared), choice_bias(case));
    for tokens in [vec![5], vec![6], vec![7], vec![1, 2, 3], ordinary_tokens(case.rows)] {
        rig.step(&tokens);
        let chosen = tokens.iter().flat_map(|&token| {
            let (logits, mut experts) = (&rig.logits[token as usize], Vec::from_iter(0..case.shape.count - shared));
            let key = |expert: usize| match &bias {
                Some(bias) => 1.0 / (1.0 + (-logits[expert]).exp()) + bias[expert],
                None => logits[expert],
            };
            experts.sort_by(|&a, &b| key(b).partial_cmp(&key(a)).unwrap());
            experts.into_iter().take(case.shape.top_k - shared)
        });
        expected += 2 * chosen.collect::<HashSet<_>>().len() as u64;
        assert_eq!(
            rig.backend.experts_read(&rig.scratch).unwrap(),
            expected,
            "after {} rows in {case:?}",
            tokens.len()
        );
    }
}

/// A hash of the cases' results.
pub fn bits<B: Backend>(backend: &mut B, cases: &[Case]) -> blake3::Hash {
    let results = cases.iter().flat_map(|&case| Rig::new(backend, case).step(&ordinary_tokens(case.rows.min(45))));
    blake3::hash(bytemuck::cast_slice(&Vec::from_iter(results.flatten())))
}
