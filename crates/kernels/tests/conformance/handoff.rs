//! What a hand-off asks of a back end: KV in a plain order, and the weights of keys.

use rekindle_kernels::reference::Reference;
use rekindle_kernels::{Backend, DenseKvIo, Encoding, Mask, PAGE_TOKENS, PackedKv, Probe, Tensor};

use super::attention::{Rig, Sequence, assert_same_bits, cases, sequences};
use super::{assert_close, for_all};

pub fn dense_kv_is_plain_and_serves_as_the_original<B: Backend>(backend: &mut B) {
    for_all(backend, 4, (cases(), 1..3 * PAGE_TOKENS), |backend, (case, tokens)| {
        let (rng, format, shape) = (&mut fastrand::Rng::with_seed(case.seed), backend.format(), case.shape);
        let [original, moved, rest] = &mut sequences(rng, &[3 * PAGE_TOKENS; 3], false)[..] else { unreachable!() };
        moved.tokens.clone_from(&original.tokens);
        let mut rig = Rig::new(backend, case, Mask::CAUSAL);
        let expected = rig.alone(original);
        let io = DenseKvIo::new(rig.backend, &rig.pages, shape).unwrap();
        let kv = io.read(&original.table, tokens).unwrap();

        rig.soil_pages();
        let pages: Vec<_> = moved.table.iter().copied().enumerate().take(tokens.div_ceil(PAGE_TOKENS)).collect();
        io.write(&kv, &pages).unwrap();
        assert_same_bits("in other pages", &rig.step(&[(moved, tokens..3 * PAGE_TOKENS)]), &expected[tokens..]);

        // A packed prefix takes the same order, and reaches attention by another way.
        let [keys, values] = [&kv.keys, &kv.values].map(|bytes| {
            Tensor { encoding: Encoding::Float(format), rows: 1, columns: bytes.len() / format.size(), bytes }
                .values()
                .collect()
        });
        let packed = PackedKv { lengths: vec![tokens; shape.layers * shape.kv_heads], keys, values };
        rig.use_prefix(&packed, tokens);
        let rest = Sequence { tokens: original.tokens[tokens..].to_vec(), packed: true, ..rest.clone() };
        assert_close("after a packed prefix", format, &rig.alone(&rest).concat(), &expected[tokens..].concat());
    });
}

pub fn key_weights_match_the_reference_in_any_steps<B: Backend>(backend: &mut B) {
    for_all(backend, 4, (cases(), 2..330usize), |backend, (case, length)| {
        let (rng, format) = (&mut fastrand::Rng::with_seed(case.seed), backend.format());
        let [neighbour, sequence] = &sequences(rng, &[20, length], false)[..] else { unreachable!() };
        let (first_query, pages) = (rng.usize(length.saturating_sub(70)..length), length.div_ceil(PAGE_TOKENS));
        let scored = rng.usize(..pages);
        let (scored, tail) = (scored..rng.usize(scored..pages) + 1, rng.usize(..=pages));
        let question =
            Question { neighbour, sequence, first_query, probe: Probe { span: 1, rows: 0..0, scored, tail } };

        let expected = question.weights(Rig::new(&mut Reference::new(format), case, Mask::CAUSAL), length);
        let whole = question.weights(Rig::new(backend, case, Mask::CAUSAL), length);
        let [actual, expected] =
            [&whole, &expected].map(|all| all.iter().map(|&x| x as f32 / Probe::UNITS).collect::<Vec<_>>());
        assert_close("key weights", format, &actual, &expected);
        let mut soiled = Rig::new(backend, case, Mask::CAUSAL);
        soiled.soil_pages();
        assert!(question.weights(soiled, rng.choice([7, 50]).unwrap()) == whole, "the steps change a bit");
    });
}

struct Question<'a> {
    neighbour: &'a Sequence,
    sequence: &'a Sequence,
    first_query: usize,
    probe: Probe,
}

impl Question<'_> {
    /// Runs the sequence behind its neighbour, `chunk` tokens at a time.
    fn weights<B: Backend>(&self, mut rig: Rig<B>, chunk: usize) -> Vec<u64> {
        let (length, offset, mut totals) = (self.sequence.tokens.len(), self.neighbour.tokens.len(), Vec::new());
        for start in (0..length).step_by(chunk) {
            let end = length.min(start + chunk);
            let rows = offset + self.first_query.saturating_sub(start)..offset + end - start;
            rig.probes.extend((!rows.is_empty()).then(|| Probe { rows, ..self.probe.clone() }));
            rig.step(&[(self.neighbour, 0..offset), (self.sequence, start..end)]);
            if let Some(weights) = rig.weights.pop() {
                totals.resize(weights.len(), 0);
                totals.iter_mut().zip(weights).for_each(|(total, weight)| *total += weight);
            }
        }
        totals
    }
}
