//! The sampler's shortcuts against the reference's full sort, on the distributions that strain each of them.

use super::PART;
use crate::cpu::{Cpu, Isa};
use crate::reference::{sample_row, upload};
use crate::sampling::{Adjustment, NoiseKey, SampleBatch, SampleRow};
use crate::{Format, SamplingOps};

/// Samples each of `rows` from the same `logits`, at a position of its own.
fn assert_tokens_equal_the_reference(logits: &[f32], rows: impl Iterator<Item = SampleRow>, mut batch: SampleBatch) {
    let noise = |position| NoiseKey { seed: 7, choice: 1, position };
    batch.rows = (0..).zip(rows).map(|(position, row)| SampleRow { noise: noise(position), ..row }).collect();
    let expected = Vec::from_iter(batch.rows.iter().map(|row| sample_row(logits, row, &batch)));
    for (isa, threads) in Isa::supported().into_iter().flat_map(|isa| [(isa, 1), (isa, 9)]) {
        let mut cpu = Cpu::with_isa(isa, Format::F32, Some(threads)).unwrap();
        let (floats, mut samples) =
            (upload(&mut cpu, &logits.repeat(expected.len()), logits.len()).unwrap(), Vec::new());
        cpu.sample(&floats, &batch, &mut samples).unwrap();
        assert_eq!(samples, expected, "{isa}, {threads} threads");
    }
}

#[test]
fn flat_and_long_tailed_rows_of_several_parts_give_the_references_tokens() {
    const VOCABULARY: usize = 2 * PART + 1037;
    let rng = &mut fastrand::Rng::with_seed(0);
    let mut zipf = Vec::from_iter((1..=VOCABULARY).map(|rank| 9.0 - (rank as f32).ln()));
    rng.shuffle(&mut zipf);
    let noisy = Vec::from_iter((0..VOCABULARY).map(|_| rng.f32()));
    let rising = Vec::from_iter((0..VOCABULARY).map(|token| token as f32 / 4096.0));
    for logits in [zipf, noisy, rising, vec![0.0; VOCABULARY]] {
        let adjusted = [0, PART - 1, PART, VOCABULARY - 1].map(|token| Adjustment::neutral(token as u32));
        let batch = SampleBatch {
            adjustments: adjusted.map(|neutral| Adjustment { penalty: 1.5, bias: 7.0, ..neutral }).into(),
            masks: (0..1 + VOCABULARY.div_ceil(32)).map(|_| rng.u32(..)).collect(),
            ..SampleBatch::default()
        };
        let row = |_| SampleRow {
            temperature: rng.choice([0.6, 1.0, 1.0, 2.0]).unwrap(),
            top_k: rng.choice([0, 0, 0, 50, 9000]).unwrap(),
            top_p: rng.choice([1.0, 0.95, 0.5, 0.01]).unwrap(),
            min_p: rng.choice([0.0, 0.0, 0.001]).unwrap(),
            adjustments: 0..rng.choice([0, 4]).unwrap(),
            mask: rng.choice([None, None, Some(1)]).unwrap(),
            ..SampleRow::default()
        };
        assert_tokens_equal_the_reference(&logits, (0..100).map(row), batch);
    }
}

#[test]
fn a_nucleus_that_ends_at_a_tokens_very_edge_is_the_references() {
    // Eight equal tokens: a half ends exactly before the fifth, and the next number takes it in.
    let row = |top_p| SampleRow { temperature: 1.0, top_p, ..SampleRow::default() };
    let rows = [0.5, 0.5f32.next_up(), 0.5f32.next_down()].map(row).into_iter().cycle().take(300);
    assert_tokens_equal_the_reference(&[2.5; 8], rows, SampleBatch::default());
}
