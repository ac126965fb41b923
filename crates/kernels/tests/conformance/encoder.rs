//! The encoder's norms and activations, on odd shapes.

use proptest::prelude::*;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::{Activation, EncoderBackend, Gating, LayerNorm, Tensor};

use super::{assert_close, bits, for_all, identity, matrix, random};
use crate::inputs::{batch_buffer, batch_of};

#[derive(Debug, Clone, Copy)]
struct Case {
    rows: usize,
    inputs: usize,
    outputs: usize,
    seed: u64,
}

fn cases() -> impl Strategy<Value = Case> {
    let rows = prop_oneof![2 => 1..20usize, 1 => 20..140usize, 1 => 250..300usize];
    (rows, prop_oneof![3 => 8..200usize, 1 => Just(768)], 1..150usize, any::<u64>())
        .prop_map(|(rows, inputs, outputs, seed)| Case { rows, inputs, outputs, seed })
}

const RESULTS: [&str; 4] = ["layer_norm_in_place", "gelu", "relu", "project_gelu_gated"];

/// The [`RESULTS`], by row. Token `t` has the same inputs in any batch, and token `rows` has a NaN among them.
fn compute<B: EncoderBackend>(backend: &mut B, case: Case, tokens: &[u32]) -> [Vec<Vec<f32>>; 4] {
    let (Case { inputs, outputs, .. }, rows) = (case, tokens.len());
    let rng = &mut fastrand::Rng::with_seed(case.seed);
    // A mean far from zero tells a layer norm from an RMS norm.
    let mut values: Vec<f32> = random(rng, (case.rows + 1) * inputs, 2.0).iter().map(|x| x + 3.0).collect();
    values[case.rows * inputs] = f32::NAN;
    let table = matrix(backend, &values, inputs);
    let [gain, bias] = [1.5, 0.5].map(|scale| backend.vector(&random(rng, inputs, scale)).unwrap());
    let norm = LayerNorm { gain, bias, epsilon: 1e-2 };
    let [first, second] = [(); 2].map(|()| random(rng, outputs * inputs, 4.0 / (inputs as f32).sqrt()));
    let [first, second] = [&first, &second].map(|values| Tensor::from_f32(values, inputs));
    let weights = backend.matrix(&[first], Some(&random(rng, outputs, 1.0))).unwrap();
    let gated_weights = backend.gated_matrix(first, second).unwrap();
    let identity = identity(backend, outputs);

    let (batch, mut loaded) = (batch_of(tokens), batch_buffer(backend, rows));
    let [mut normed, mut activated] = [inputs, outputs].map(|width| backend.operand(rows, width).unwrap());
    let mut scratch = backend.floats(rows, outputs).unwrap();
    let mut results = [inputs, outputs, outputs, outputs].map(|width| backend.floats(rows, width).unwrap());
    let [x, gelu, relu, gated] = &mut results;

    let operations = |backend: &mut B, batch: &B::Batch| {
        backend.embed(batch, &table, 1.0, x)?;
        backend.layer_norm(x, &norm, &mut normed)?;
        backend.layer_norm_in_place(x, &norm)?;
        for (activation, result) in [(Activation::Gelu, gelu), (Activation::Relu, relu)] {
            backend.project_activated(&normed, &weights, activation, &mut scratch, &mut activated)?;
            backend.project(&activated, &identity, result)?;
        }
        backend.project_gated(&normed, &gated_weights, Gating::Gelu, &mut activated)?;
        backend.project(&activated, &identity, gated)
    };
    backend.timed(|backend| backend.run(&batch, &mut loaded, operations)).unwrap();
    results.map(|result| {
        let values = backend.read(&result, rows).unwrap();
        let width = values.len() / rows;
        let places = [[rows as u32 - 1, 0], [0, width as u32 - 1]];
        let expected = places.map(|[row, column]| values[row as usize * width + column as usize]);
        assert_eq!(bits(&backend.read_at(&result, &places).unwrap()), bits(&expected), "read_at");
        values.chunks(width).map(<[f32]>::to_vec).collect()
    })
}

pub fn encoder_operations_match_the_reference<B: EncoderBackend>(backend: &mut B) {
    for_all(backend, 16, cases(), |backend, case| {
        let tokens = Vec::from_iter(0..case.rows as u32);
        let expected = compute(&mut Reference::new(backend.format()), case, &tokens);
        for ((what, actual), expected) in RESULTS.iter().zip(compute(backend, case, &tokens)).zip(expected) {
            assert_close(what, backend.format(), &actual.concat(), &expected.concat());
        }
    });
}

pub fn encoder_operations_are_the_same_for_any_rows<B: EncoderBackend>(backend: &mut B) {
    for_all(backend, 12, cases(), |backend, case| {
        let whole = compute(backend, case, &Vec::from_iter(0..case.rows as u32));
        let rng = &mut fastrand::Rng::with_seed(case.seed);
        let mut tokens: Vec<u32> = (0..rng.usize(1..=case.rows)).map(|_| rng.u32(..case.rows as u32)).collect();
        tokens.insert(rng.usize(..=tokens.len()), case.rows as u32);
        for ((what, part), whole) in RESULTS.iter().zip(compute(backend, case, &tokens)).zip(whole) {
            for (&token, row) in tokens.iter().zip(part) {
                match whole.get(token as usize) {
                    Some(expected) => assert!(bits(&row) == bits(expected), "{what} depends on other rows"),
                    None => assert!(row.iter().all(|x| x.is_nan()), "{what} loses a NaN"),
                }
            }
        }
    });
}
