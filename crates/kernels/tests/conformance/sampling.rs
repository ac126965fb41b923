//! Sampling, on logits that are rich in ties.

use proptest::prelude::*;
use rekindle_kernels::Backend;
use rekindle_kernels::reference::sample_row;
use rekindle_kernels::sampling::{
    Adjustment, Fault, MAX_TOP_LOGPROBS, NoiseKey, Penalty, SampleBatch, SampleResult, SampleRow,
};
use rekindle_kernels::selection::{CANDIDATES, Drawn, tickets};

use super::{floats, for_all, random};

/// Samples one row of `logits` for each request.
fn sample<B: Backend>(backend: &mut B, logits: &[f32], requests: &SampleBatch) -> Vec<SampleResult> {
    let floats = floats(backend, logits, logits.len() / requests.rows.len());
    let mut samples = Vec::new();
    backend.sample(&floats, requests, &mut samples).unwrap();
    samples
}

pub(super) fn push_random_row(rng: &mut fastrand::Rng, vocabulary: u32, batch: &mut SampleBatch) {
    let first = batch.adjustments.len();
    let count = rng.choice([0, 0, 3, 400]).unwrap();
    for token in rng.choose_multiple(0..vocabulary, count) {
        batch.adjustments.push(Adjustment {
            token,
            penalty: rng.choice([1.0, 0.5, 2.0]).unwrap(),
            bias: rng.i8(-4..4).into(),
            generated: rng.u32(..2),
        });
    }
    let mask = (rng.u8(..4) == 0).then_some(batch.masks.len());
    if mask.is_some() {
        batch.masks.extend((0..vocabulary.div_ceil(32)).map(|_| rng.u32(..) & rng.u32(..)));
    }
    let draft = (vocabulary as usize >= CANDIDATES && rng.u8(..3) == 0).then_some(batch.drafts.len());
    if draft.is_some() {
        let mut candidates = rng.choose_multiple(0..vocabulary, CANDIDATES);
        candidates.sort_unstable();
        let tickets = tickets(std::array::from_fn(|rank| rank as f32 / -4.0));
        batch.drafts.push(Drawn {
            token: candidates[rng.usize(..8)],
            candidates: candidates.try_into().unwrap(),
            tickets,
        });
    }
    let [repetition, frequency, presence] = [[1.0, 1.3], [0.0, 0.3], [0.0, -0.7]].map(|both| rng.choice(both).unwrap());
    batch.rows.push(SampleRow {
        draft,
        penalty: Penalty { repetition, frequency, presence },
        temperature: rng.choice([0.0, 1e-4, 0.7, 1.0, 2.0]).unwrap(),
        top_k: rng.choice([0, 0, 1, 5, 40, 3000, u32::MAX]).unwrap(),
        top_p: rng.choice([1.0, 1.0, 1e-6, 0.51, 0.93]).unwrap(),
        min_p: rng.choice([0.0, 0.0, 0.05, 1.0]).unwrap(),
        noise: NoiseKey { seed: rng.u64(..), choice: rng.u32(..4), position: rng.u32(..100_000) },
        adjustments: first..batch.adjustments.len(),
        mask,
        forced: (rng.u8(..8) == 0).then(|| rng.u32(..vocabulary)),
        logprobs: rng.choice([None, Some(0), Some(3), Some(MAX_TOP_LOGPROBS)]).unwrap(),
    });
}

#[track_caller]
pub(super) fn assert_agree(actual: &SampleResult, expected: &SampleResult, row: &SampleRow) {
    let reported = |result: &SampleResult| {
        let sampled = result.clone()?;
        let logprobs = sampled.logprobs.map_or(Vec::new(), |l| [vec![(sampled.token, l.chosen)], l.top].concat());
        let (tokens, values): (Vec<u32>, Vec<f32>) = logprobs.into_iter().unzip();
        Ok::<_, Fault>(((sampled.token, tokens), values))
    };
    let (actual, expected) = (reported(actual), reported(expected));
    assert_eq!(actual.as_ref().map(|a| &a.0), expected.as_ref().map(|e| &e.0), "{row:?}");
    for (actual, expected) in actual.iter().flat_map(|a| &a.1).zip(expected.iter().flat_map(|e| &e.1)) {
        assert!(actual == expected || (actual - expected).abs() < 1e-4, "log-probability {actual}, not {expected}");
    }
}

pub fn sampling_matches_the_reference<B: Backend>(backend: &mut B) {
    let vocabularies = prop_oneof![2 => 1..70u32, 3 => 70..5000u32, 1 => Just(50_257)];
    for_all(backend, 24, (vocabularies, 1..24usize, any::<u64>()), |backend, (vocabulary, rows, seed)| {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut requests = SampleBatch::default();
        let mut logits = Vec::new();
        for _ in 0..rows {
            push_random_row(rng, vocabulary, &mut requests);
            // Sixteenths up to 16 are exact in every format.
            let scale = rng.choice([0.2, 4.0, 15.0]).unwrap();
            logits.extend(
                random(rng, vocabulary as usize, scale)
                    .iter()
                    .map(|x| (x.powi(5) / scale.powi(4) * 16.0).round() / 16.0),
            );
        }
        let samples = sample(backend, &logits, &requests);
        assert_eq!(samples.len(), rows);
        for ((result, row), logits) in samples.iter().zip(&requests.rows).zip(logits.chunks(vocabulary as usize)) {
            assert_agree(result, &sample_row(logits, row, &requests), row);
            let alone = SampleBatch { rows: vec![row.clone()], ..requests.clone() };
            assert_eq!(&sample(backend, logits, &alone)[0], result, "a row alone gives other bits");
        }
    });
}

pub fn sampling_handles_edge_cases<B: Backend>(backend: &mut B) {
    const VOCABULARY: usize = 1029;
    let logits = |rest: f32, set: &[(usize, f32)]| {
        let mut logits = vec![rest; VOCABULARY];
        set.iter().for_each(|&(token, logit)| logits[token] = logit);
        logits
    };
    let cases = [
        (logits(0.0, &[(1028, f32::NAN)]), Err(Fault::NotFinite)),
        (logits(0.0, &[(3, f32::INFINITY)]), Err(Fault::NotFinite)),
        (logits(f32::NAN, &[]), Err(Fault::NotFinite)),
        (logits(f32::NEG_INFINITY, &[]), Err(Fault::NothingAllowed)),
        (logits(f32::NEG_INFINITY, &[(500, -9000.0)]), Ok(500)),
        (logits(-100.0, &[(1028, -1.0)]), Ok(1028)),
        (logits(-100.0, &[(7, -0.0), (900, 0.0)]), Ok(7)),
    ];
    let all: Vec<f32> = cases.iter().flat_map(|case| case.0.clone()).collect();
    for row in
        [SampleRow::default(), SampleRow { temperature: 1.0, top_k: 1, logprobs: Some(1), ..SampleRow::default() }]
    {
        let samples = sample(backend, &all, &SampleBatch { rows: vec![row; cases.len()], ..SampleBatch::default() });
        let tokens: Vec<_> = samples.into_iter().map(|sample| sample.map(|sampled| sampled.token)).collect();
        assert_eq!(tokens, cases.iter().map(|case| case.1).collect::<Vec<_>>());
    }
}
