//! Embedding, the norm, the three products and gathering, on odd shapes.

use half::{bf16, f16};
use proptest::prelude::*;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::{Backend, Batch, Encoding, Format, Norm, Tensor};

use super::{assert_close, bits, for_all, identity, matrix, random};
use crate::inputs::{GATINGS, batch_buffer, batch_of};

#[derive(Debug, Clone, Copy)]
struct Case {
    rows: usize,
    inputs: usize,
    outputs: usize,
    bias: bool,
    stored: Format,
    seed: u64,
}

fn cases() -> impl Strategy<Value = Case> {
    let rows = prop_oneof![3 => 1..20usize, 2 => 20..140usize, 1 => 250..300usize];
    let inputs = prop_oneof![3 => 1..200usize, 1 => Just(256), 1 => 500..1200usize];
    let outputs = prop_oneof![3 => 1..200usize, 1 => Just(128)];
    (rows, inputs, outputs, any::<bool>(), prop::sample::select(&Format::ALL[..]), any::<u64>())
        .prop_map(|(rows, inputs, outputs, bias, stored, seed)| Case { rows, inputs, outputs, bias, stored, seed })
}

/// Random weights in `format`, after one byte that misaligns them.
fn stored_bytes(rng: &mut fastrand::Rng, case: Case) -> Vec<u8> {
    let mut bytes = vec![0];
    for value in random(rng, case.outputs * case.inputs, 2.0 / (case.inputs as f32).sqrt()) {
        match case.stored {
            Format::F32 => bytes.extend(value.to_le_bytes()),
            Format::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
            Format::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
        }
    }
    bytes
}

const RESULTS: [&str; 4] = ["project", "project_add", "project_gated", "gather"];

/// The [`RESULTS`] for the `wanted` rows of a batch of `tokens`. Token `t` has the same inputs in any batch.
fn compute<B: Backend>(backend: &mut B, case: Case, tokens: &[u32], wanted: &[usize]) -> [Vec<f32>; 4] {
    let Case { rows, inputs, outputs, .. } = case;
    let rng = &mut fastrand::Rng::with_seed(case.seed);
    let input_table = matrix(backend, &random(rng, rows * inputs, 3.0), inputs);
    let residual_table = matrix(backend, &random(rng, rows * outputs, 1.0), outputs);
    let norm = Norm { gain: backend.vector(&random(rng, inputs, 1.5)).unwrap(), epsilon: 1e-2 };
    let (first, second) = (stored_bytes(rng, case), stored_bytes(rng, case));
    let row_bytes = inputs * case.stored.size();
    let tensor = |bytes| Tensor {
        encoding: Encoding::Float(case.stored),
        rows: <[u8]>::len(bytes) / row_bytes,
        columns: inputs,
        bytes,
    };
    let parts: Vec<Tensor> =
        first[1..].chunks(row_bytes * rng.usize(outputs.div_ceil(3)..=outputs)).map(tensor).collect();
    let bias = case.bias.then(|| random(rng, outputs, 1.0));
    let weights = backend.matrix(&parts, bias.as_deref()).unwrap();
    let gated_weights = backend.gated_matrix(tensor(&first[1..]), tensor(&second[1..])).unwrap();
    let identity = identity(backend, outputs);

    let batch = Batch { outputs: wanted.to_vec(), ..batch_of(tokens) };
    let mut loaded = batch_buffer(backend, rows);
    let mut input = backend.floats(rows, inputs).unwrap();
    let [mut normed, mut output_rows] = [(); 2].map(|()| backend.operand(rows, inputs).unwrap());
    let mut gated = backend.operand(rows, outputs).unwrap();
    let mut residual = backend.floats(rows, outputs).unwrap();
    let mut results = [(); 4].map(|()| backend.floats(rows, outputs).unwrap());
    let [projected, added, gated_out, gathered] = &mut results;

    let operations = |backend: &mut B, batch: &B::Batch| {
        backend.embed(batch, &input_table, 1.0, &mut input)?;
        backend.embed(batch, &residual_table, 1.0, &mut residual)?;
        backend.rms_norm(&input, &norm, &mut normed)?;
        backend.gather_operand(batch, &normed, &mut output_rows)?;
        backend.gather(batch, &residual, gathered)?;
        backend.gather(batch, &residual, added)?;
        backend.project(&output_rows, &weights, projected)?;
        backend.project_add(&output_rows, &weights, added)?;
        backend.project_gated(&output_rows, &gated_weights, GATINGS[case.seed as usize % GATINGS.len()], &mut gated)?;
        backend.project(&gated, &identity, gated_out)
    };
    backend.run(&batch, &mut loaded, operations).unwrap();
    results.map(|result| backend.read(&result, wanted.len()).unwrap())
}

fn compute_all<B: Backend>(backend: &mut B, case: Case) -> [Vec<f32>; 4] {
    compute(backend, case, &Vec::from_iter(0..case.rows as u32), &Vec::from_iter(0..case.rows))
}

pub fn products_match_the_reference<B: Backend>(backend: &mut B) {
    for_all(backend, 32, cases(), |backend, case| {
        let expected = compute_all(&mut Reference::new(backend.format()), case);
        for ((what, actual), expected) in RESULTS.iter().zip(compute_all(backend, case)).zip(expected) {
            assert_close(what, backend.format(), &actual, &expected);
        }
    });
}

pub fn products_are_the_same_for_any_rows<B: Backend>(backend: &mut B) {
    for_all(backend, 24, cases(), |backend, case| {
        let whole = compute_all(backend, case);
        let rng = &mut fastrand::Rng::with_seed(case.seed);
        for count in [0, 1, rng.usize(1..=case.rows.min(16)), rng.usize(1..=case.rows)] {
            let tokens: Vec<u32> =
                (0..rng.usize(count.max(1)..=case.rows)).map(|_| rng.u32(..case.rows as u32)).collect();
            let mut wanted = rng.choose_multiple(0..tokens.len(), count);
            wanted.sort_unstable();
            for ((what, part), whole) in RESULTS.iter().zip(compute(backend, case, &tokens, &wanted)).zip(&whole) {
                let row_of = |&row: &usize| bits(&whole[tokens[row] as usize * case.outputs..][..case.outputs]);
                let expected: Vec<u32> = wanted.iter().flat_map(row_of).collect();
                assert!(bits(&part) == expected, "{what} gives other bits for {count} rows than for {}", case.rows);
            }
        }
    });
}
