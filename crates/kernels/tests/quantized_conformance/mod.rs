//! What every back end must do with quantized weights. Each check takes a back end of any format.

use rekindle_kernels::reference::Reference;
use rekindle_kernels::{Backend, Encoding, Gating, Norm, Quant, Tensor};

use crate::inputs::{GATINGS, batch_buffer, batch_of, quantized_weights};

#[derive(Debug, Clone, Copy)]
struct Case {
    /// Of the first outputs, and of the others.
    quants: [Quant; 2],
    rows: usize,
    inputs: usize,
    outputs: usize,
    /// A token whose inputs hold NaN.
    spoiled: Option<usize>,
    /// Whether each matrix ends in weights far above 1.
    outliers: bool,
    gating: Gating,
}

/// The types whose results share a stored hash.
pub const TYPE_SETS: [&[Quant]; 2] = [Quant::ALL.split_at(8).0, Quant::ALL.split_at(8).1];

fn cases() -> impl Iterator<Item = Case> {
    // Rows as long as those of Gemma 4's and gpt-oss's experts, and others that 256 does not divide.
    let uneven = [(Quant::IQ4_NL, 704), (Quant::MXFP4, 2880), (Quant::MXFP4, 352), (Quant::Q5_1, 416)];
    let uneven = uneven.map(|(quant, inputs)| Case {
        quants: [quant, Quant::Q8_0],
        rows: 18,
        inputs,
        outputs: 90,
        spoiled: None,
        outliers: false,
        gating: Gating::Silu,
    });
    TYPE_SETS.into_iter().flat_map(cases_of).chain(uneven)
}

/// Each type at one group, at several slabs, and with the rows of several bands.
fn cases_of(quants: &[Quant]) -> impl Iterator<Item = Case> {
    quants.iter().enumerate().flat_map(|(index, &quant)| {
        let other = quants[(index + 3) % quants.len()];
        let shapes =
            [(quant, 7, quant.group(), 13), (other, 19, 2304, 77 + index), (quant, 301, 3 * quant.group(), 150)];
        shapes.map(|(other, rows, inputs, outputs)| Case {
            quants: [quant, other],
            rows,
            inputs,
            outputs,
            spoiled: None,
            outliers: false,
            gating: Gating::Silu,
        })
    })
}

const RESULTS: [&str; 4] = ["embed", "project", "project_add", "project_gated"];

/// The [`RESULTS`] for a batch of `tokens`. Token `t` has the same inputs in any batch.
fn compute<B: Backend>(backend: &mut B, case: Case, tokens: &[u32]) -> [Vec<f32>; 4] {
    let Case { quants: [quant, other], rows, inputs, outputs, spoiled, outliers, gating } = case;
    let rng = &mut fastrand::Rng::with_seed(outputs as u64);
    let split = outputs / 3;
    let shapes = [(quant, split), (other, outputs - split), (quant, outputs), (quant, outputs), (quant, rows)];
    let bytes = shapes.map(|(quant, rows)| quantized_weights(rng, quant, rows, inputs, outliers));
    let [first, second, gate, up, table] = std::array::from_fn(|index| {
        let (quant, rows) = shapes[index];
        Tensor { encoding: Encoding::Quantized(quant), rows, columns: inputs, bytes: &bytes[index] }
    });
    let bias: Vec<f32> = (0..outputs).map(|_| rng.f32()).collect();
    // Rows of ±1 have the same norm in any order of summation.
    let mut signs: Vec<f32> = (0..rows * inputs).map(|_| if rng.bool() { 1.0 } else { -1.0 }).collect();
    spoiled.into_iter().for_each(|token| signs[token * inputs + 5] = f32::NAN);
    let gain: Vec<f32> = (0..inputs).map(|_| (0..4).map(|_| rng.f32() - 0.5).sum()).collect();
    let identity: Vec<f32> = (0..outputs * outputs).map(|i| f32::from(i / outputs == i % outputs)).collect();

    let norm = Norm { gain: backend.vector(&gain).unwrap(), epsilon: 0.0 };
    let weights = backend.matrix(&[first, second], Some(&bias)).unwrap();
    let gated_weights = backend.gated_matrix(gate, up).unwrap();
    let [signs, identity] = [(&signs, inputs), (&identity, outputs)]
        .map(|(values, width)| backend.matrix(&[Tensor::from_f32(values, width)], None).unwrap());
    let table = backend.matrix(&[table], None).unwrap();

    let (batch, mut loaded) = (batch_of(tokens), batch_buffer(backend, rows));
    let mut input = backend.floats(rows, inputs).unwrap();
    let [mut normed, mut gated] = [inputs, outputs].map(|width| backend.operand(rows, width).unwrap());
    let mut results = [inputs, outputs, outputs, outputs].map(|width| backend.floats(rows, width).unwrap());
    let [embedded, projected, added, gated_out] = &mut results;
    let operations = |backend: &mut B, batch: &B::Batch| {
        backend.embed(batch, &table, 1.0, embedded)?;
        backend.embed(batch, &signs, 1.0, &mut input)?;
        backend.rms_norm(&input, &norm, &mut normed)?;
        backend.project(&normed, &weights, projected)?;
        backend.project(&normed, &weights, added)?;
        backend.project_add(&normed, &weights, added)?;
        backend.project_gated(&normed, &gated_weights, gating, &mut gated)?;
        backend.project(&gated, &identity, gated_out)
    };
    backend.run(&batch, &mut loaded, operations).unwrap();
    results.map(|result| backend.read(&result, tokens.len()).unwrap())
}

fn compute_all<B: Backend>(backend: &mut B, case: Case) -> [Vec<f32>; 4] {
    compute(backend, case, &Vec::from_iter(0..case.rows as u32))
}

fn as_bits(values: &[f32]) -> &[u32] {
    bytemuck::cast_slice(values)
}

pub fn products_match_the_reference<B: Backend>(backend: &mut B) {
    for (case, gating) in cases().zip(GATINGS.into_iter().cycle()) {
        let case = Case { gating, ..case };
        let expected = compute_all(&mut Reference::new(backend.format()), case);
        for ((what, actual), expected) in RESULTS.iter().zip(compute_all(backend, case)).zip(expected) {
            // Inputs of 8 bits are off by about 1% of their size, and a large up multiplies the error of its gate.
            let share = match *what {
                // A GPU rounds the scale to bf16, and then the weight.
                "embed" => 0.008,
                "project_gated" => 0.25,
                _ => 0.08,
            };
            let size = (expected.iter().map(|x| x * x).sum::<f32>() / expected.len() as f32).sqrt();
            for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                assert!(
                    (actual - expected).abs() <= share * (size + expected.abs()),
                    "{what}[{index}]: {actual}, not {expected}, in {case:?}"
                );
            }
            let error = actual.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / actual.len() as f32;
            assert!(error.sqrt() <= 0.03 * size, "{what} is off by {} of {size} in {case:?}", error.sqrt());
        }
    }
}

pub fn products_are_the_same_for_any_rows<B: Backend>(backend: &mut B) {
    let rng = &mut fastrand::Rng::with_seed(0);
    // With this many outputs, a thread that has few rows takes panels that lie apart.
    let tall = [Quant::Q8_0, Quant::Q4_K].map(|quant| Case {
        quants: [quant; 2],
        rows: 20,
        inputs: 256,
        outputs: 650,
        spoiled: None,
        outliers: false,
        gating: Gating::Silu,
    });
    for case in cases().chain(tall) {
        let whole = compute_all(backend, case);
        for count in [1, rng.usize(2..=6), rng.usize(7..=case.rows.min(16)), rng.usize(1..=case.rows)] {
            let tokens: Vec<u32> = (0..count).map(|_| rng.u32(..case.rows as u32)).collect();
            for ((what, part), whole) in RESULTS.iter().zip(compute(backend, case, &tokens)).zip(&whole) {
                let width = whole.len() / case.rows;
                for (row, &token) in part.chunks(width).zip(&tokens) {
                    let expected = &whole[token as usize * width..][..width];
                    assert!(as_bits(row) == as_bits(expected), "{what} gives other bits for {count} rows in {case:?}");
                }
            }
        }
    }
}

pub fn nan_stays_in_its_row<B: Backend>(backend: &mut B) {
    for case in cases().filter(|case| case.rows < 20) {
        let [_, products @ ..] = compute_all(backend, Case { spoiled: Some(2), ..case });
        for (index, value) in products.iter().flat_map(|product| product.iter().enumerate()) {
            assert_eq!(value.is_nan(), index / case.outputs == 2, "element {index} in {case:?}");
        }
    }
}

pub fn outliers_change_only_their_own_outputs<B: Backend>(backend: &mut B) {
    for case in cases().filter(|case| case.rows < 20) {
        let both = [case, Case { outliers: true, ..case }];
        let [plain, actual] = both.map(|case| compute_all(backend, case));
        let [before, expected] = both.map(|case| compute_all(&mut Reference::new(backend.format()), case));
        // A gate would magnify the outliers' rounding errors.
        for (index, what) in RESULTS.iter().enumerate().filter(|(_, what)| **what != "project_gated") {
            let [plain, actual, before, expected] = [&plain, &actual, &before, &expected].map(|all| &all[index]);
            let (same, changed): (Vec<_>, Vec<_>) = (0..actual.len()).partition(|&at| before[at] == expected[at]);
            let norm = |of: &dyn Fn(usize) -> f32| changed.iter().map(|&at| of(at).powi(2)).sum::<f32>().sqrt();
            let error = norm(&|at| actual[at] - expected[at]) / norm(&|at| expected[at]);
            assert!(error < 0.05, "{what} is off by {error} in {case:?}");
            assert!(same.iter().all(|&at| actual[at] == plain[at]), "other outputs of {what} change in {case:?}");
        }
    }
}

/// MXFP4's scales reach far past those of f16, in both directions. The back end's format has the range of f32.
pub fn mxfp4_keeps_its_whole_range<B: Backend>(backend: &mut B) {
    const WIDTH: usize = 32;
    // Each row has one exponent, and the weights 1 and −0.5 times its power of two, which sum to half of that power.
    // A GPU takes another path for a matrix that has only small weights.
    for exponents in [Vec::from_iter(16..=128u8), Vec::from_iter(16..=250)] {
        let mut bytes = vec![0; 17 * exponents.len()];
        for (block, &exponent) in bytes.chunks_mut(17).zip(&exponents) {
            block[..2].copy_from_slice(&[exponent, 0x92]);
        }
        let (encoding, outputs) = (Encoding::Quantized(Quant::MXFP4), exponents.len());
        let weights = Tensor { encoding, rows: outputs, columns: WIDTH, bytes: &bytes };
        let [weights, ones] =
            [weights, Tensor::from_f32(&[1.0; WIDTH], WIDTH)].map(|tensor| backend.matrix(&[tensor], None).unwrap());
        let norm = Norm { gain: backend.vector(&[1.0; WIDTH]).unwrap(), epsilon: 0.0 };
        let (batch, mut loaded) = (batch_of(&[0]), batch_buffer(backend, 1));
        let [mut input, mut out] = [WIDTH, outputs].map(|width| backend.floats(1, width).unwrap());
        let mut normed = backend.operand(1, WIDTH).unwrap();
        let operations = |backend: &mut B, batch: &B::Batch| {
            backend.embed(batch, &ones, 1.0, &mut input)?;
            backend.rms_norm(&input, &norm, &mut normed)?;
            backend.project(&normed, &weights, &mut out)
        };
        backend.run(&batch, &mut loaded, operations).unwrap();
        for (sum, exponent) in backend.read(&out, 1).unwrap().into_iter().zip(exponents) {
            let ratio = f64::from(sum) / 2f64.powi(i32::from(exponent) - 128);
            assert!((ratio - 1.0).abs() < 1e-4, "the exponent {exponent} gives {ratio} times its sum");
        }
    }
}

/// A hash of the results of these types' cases.
pub fn bits<B: Backend>(backend: &mut B, quants: &[Quant]) -> blake3::Hash {
    let results: Vec<f32> = cases_of(quants).flat_map(|case| compute_all(backend, case)).flatten().collect();
    blake3::hash(bytemuck::cast_slice(&results))
}
