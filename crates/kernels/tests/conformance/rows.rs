//! The operations that treat each row by itself, on odd widths.

use proptest::prelude::*;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::{Backend, Branch, Format, Gating, Norm};

use super::{assert_close, bits, for_all, identity, matrix, random};
use crate::inputs::{GATINGS, batch_buffer, batch_of};

#[derive(Debug, Clone, Copy)]
struct Case {
    rows: usize,
    width: usize,
    seed: u64,
}

fn cases() -> impl Strategy<Value = Case> {
    let rows = prop_oneof![2 => 1..20usize, 1 => 20..140usize];
    (rows, prop_oneof![4 => 1..200usize, 1 => Just(256), 1 => 300..600usize], any::<u64>())
        .prop_map(|(rows, width, seed)| Case { rows, width, seed })
}

/// The first five are rows of f32 throughout, and the others pass through an operand.
const RESULTS: [&str; 12] = [
    "embed with a scale",
    "rms_norm_in_place",
    "add_branch",
    "add_branch with a norm",
    "soft_cap",
    "gate with Silu",
    "gate with Gelu",
    "gate with GeluTanh",
    "gate with ClampedSwiglu",
    "gate with Relu",
    "scale_by_sigmoid",
    "scale_by_sigmoid with one gate",
];

/// The [`RESULTS`]. Token `t` has the same inputs in any batch, and token `rows` has only NaN.
fn compute<B: Backend>(backend: &mut B, case: Case, tokens: &[u32]) -> [Vec<f32>; 12] {
    let (rng, width) = (&mut fastrand::Rng::with_seed(case.seed), case.width);
    let mut values = random(rng, case.rows * width, 4.0);
    values.extend(vec![f32::NAN; width]);
    let [first, second] = [values, random(rng, (case.rows + 1) * width, 3.0)].map(|x| matrix(backend, &x, width));
    let mut norm = || Norm { gain: backend.vector(&random(rng, width, 1.5)).unwrap(), epsilon: 1e-2 };
    let branches =
        [(None, 0.22, 1.0), (Some(norm()), 0.7, 1.3)].map(|(norm, weight, scale)| Branch { norm, weight, scale });
    let (norm, identity) = (norm(), identity(backend, width));
    let to_one_gate = matrix(backend, &random(rng, width, 3.0 / (width as f32).sqrt()), width);

    let mut loaded = batch_buffer(backend, tokens.len());
    let [mut ups, mut results @ ..] = [(); 13].map(|()| backend.floats(tokens.len(), width).unwrap());
    let mut gated = backend.operand(tokens.len(), width).unwrap();
    let mut one_gate = backend.floats(tokens.len(), 1).unwrap();
    let [x, normed, added, added_normed, capped, gates @ .., scaled, scaled_by_one] = &mut results;
    let operations = |backend: &mut B, batch: &B::Batch| {
        backend.embed(batch, &first, 1.7, x)?;
        backend.embed(batch, &second, 1.0, &mut ups)?;
        backend.embed(batch, &first, 1.0, normed)?;
        backend.rms_norm_in_place(normed, &norm)?;
        for (branch, stream) in branches.iter().zip([added, added_normed]) {
            backend.embed(batch, &second, 1.0, stream)?;
            backend.add_branch(x, branch, stream)?;
        }
        backend.embed(batch, &first, 25.0, capped)?;
        backend.soft_cap(capped, 30.0)?;
        for (gating, result) in GATINGS.into_iter().zip(gates) {
            backend.gate(x, &ups, gating, &mut gated)?;
            backend.project(&gated, &identity, result)?;
        }
        // Here the NaN is among the gates.
        backend.rms_norm(x, &norm, &mut gated)?;
        backend.project(&gated, &to_one_gate, &mut one_gate)?;
        for (gates, result) in [(&*x, scaled), (&one_gate, scaled_by_one)] {
            backend.rms_norm(&ups, &norm, &mut gated)?;
            backend.scale_by_sigmoid(gates, &mut gated)?;
            backend.project(&gated, &identity, result)?;
        }
        Ok(())
    };
    backend.run(&batch_of(tokens), &mut loaded, operations).unwrap();
    results.map(|result| backend.read(&result, tokens.len()).unwrap())
}

pub fn row_operations_match_the_reference<B: Backend>(backend: &mut B) {
    for_all(backend, 12, cases(), |backend, case| {
        let tokens = Vec::from_iter(0..case.rows as u32);
        let expected = compute(&mut Reference::new(backend.format()), case, &tokens);
        for (index, actual) in compute(backend, case, &tokens).iter().enumerate() {
            let format = if index < 5 { Format::F32 } else { backend.format() };
            assert_close(RESULTS[index], format, actual, &expected[index]);
        }
    });
}

pub fn row_operations_are_the_same_for_any_rows<B: Backend>(backend: &mut B) {
    for_all(backend, 8, cases(), |backend, case| {
        let whole = compute(backend, case, &Vec::from_iter(0..case.rows as u32));
        let rng = &mut fastrand::Rng::with_seed(case.seed);
        let mut tokens = Vec::from_iter((0..rng.usize(1..=case.rows)).map(|_| rng.u32(..case.rows as u32)));
        tokens.insert(rng.usize(..=tokens.len()), case.rows as u32);
        for ((what, part), whole) in RESULTS.iter().zip(compute(backend, case, &tokens)).zip(whole) {
            for (&token, row) in tokens.iter().zip(part.chunks(case.width)) {
                match whole.chunks(case.width).nth(token as usize) {
                    Some(expected) => assert!(bits(row) == bits(expected), "{what} depends on other rows"),
                    None => assert!(row.iter().all(|x| x.is_nan()), "{what} loses a NaN"),
                }
            }
        }
    });
}

/// Each value by itself, from far below to far above where the functions bend, so that none hides behind a larger one.
pub fn gates_and_the_cap_are_right_at_any_size<B: Backend>(backend: &mut B) {
    fn compute<B: Backend>(backend: &mut B, values: &[f32]) -> [Vec<f32>; 7] {
        let width = values.len();
        let [table, halves] = [values, &vec![0.5; width]].map(|values| matrix(backend, values, width));
        let (identity, mut loaded) = (identity(backend, width), batch_buffer(backend, 1));
        let [mut ups, mut results @ ..] = [(); 8].map(|()| backend.floats(1, width).unwrap());
        let mut gated = backend.operand(1, width).unwrap();
        let [x, gates @ .., scaled] = &mut results;
        let operations = |backend: &mut B, batch: &B::Batch| {
            backend.embed(batch, &table, 1.0, x)?;
            backend.embed(batch, &halves, 1.0, &mut ups)?;
            for (gating, result) in GATINGS.into_iter().zip(gates) {
                backend.gate(x, &ups, gating, &mut gated)?;
                backend.project(&gated, &identity, result)?;
            }
            backend.gate(&ups, &ups, Gating::Relu, &mut gated)?;
            backend.scale_by_sigmoid(x, &mut gated)?;
            backend.project(&gated, &identity, scaled)?;
            backend.soft_cap(x, 30.0)
        };
        backend.run(&batch_of(&[0]), &mut loaded, operations).unwrap();
        results.map(|result| backend.read(&result, 1).unwrap())
    }

    let sizes = (-10..15).flat_map(|power| [1.0, 1.25, 1.5, 1.75].map(|digits| digits * 2f32.powi(power)));
    let (values, format) = (Vec::from_iter(sizes.flat_map(|size| [size, -size]).chain([0.0])), backend.format());
    let expected = compute(&mut Reference::new(format), &values);
    for (index, (actual, expected)) in compute(backend, &values).iter().zip(expected).enumerate() {
        let share = if index == 0 || format == Format::F32 { 1e-5 } else { 1e-2 };
        for ((actual, expected), value) in actual.iter().zip(expected).zip(&values) {
            let close = (actual - expected).abs() <= share * expected.abs() + 1e-5;
            assert!(close, "{} of {value} in {format}: {actual}, not {expected}", RESULTS[4 + index]);
        }
    }
}

/// A hash of the first nine results of one case. The experts' stored bits cover ReLU and the sigmoid.
#[allow(dead_code, reason = "only the CPU's bits are stored")]
pub fn row_bits<B: Backend>(backend: &mut B) -> blake3::Hash {
    let results = compute(backend, Case { rows: 30, width: 75, seed: 1 }, &Vec::from_iter(0..30));
    blake3::hash(bytemuck::cast_slice(&results[..9].concat()))
}
