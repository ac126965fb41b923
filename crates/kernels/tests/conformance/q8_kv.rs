//! Pages under [`KvFormat::Q8`]. Attention over them is, bit for bit, ordinary attention over the rounded values.

use proptest::prelude::*;
use rekindle_kernels::{
    AttentionShape, Backend, Conversion, DenseKv, DenseKvIo, Encoding, Format, KvFormat, Mask, PAGE_TOKENS, PackedKv,
    Probe, Tensor,
};

use super::attention::{Case, LAYERS, Rig, Sequence, assert_same_bits, cases, sequences};
use super::{attention, for_all, handoff, layers, random, sharing};

fn under_q8<B: Backend, T>(backend: &mut B, check: impl FnOnce(&mut B) -> T) -> T {
    backend.set_kv_format(KvFormat::Q8).unwrap();
    let result = check(backend);
    backend.set_kv_format(KvFormat::Full).unwrap();
    result
}

fn round_heads(format: Format, head_dim: usize, mut values: Vec<f32>) -> Vec<f32> {
    values.chunks_mut(head_dim).for_each(|head| KvFormat::Q8.round(format, head));
    values
}

fn dense(format: Format, tokens: usize, keys_and_values: [Vec<f32>; 2]) -> DenseKv {
    let [keys, values] = keys_and_values.map(|values| {
        let mut bytes = vec![0; values.len() * format.size()];
        Tensor::from_f32(&values, values.len()).convert(Conversion::Float(format), &mut bytes);
        bytes.into()
    });
    DenseKv { format, tokens, keys, values }
}

fn rounded(kv: &DenseKv, head_dim: usize) -> DenseKv {
    let encoding = Encoding::Float(kv.format);
    let parts = [&kv.keys, &kv.values].map(|bytes| {
        let values = Tensor { encoding, rows: 1, columns: bytes.len() / kv.format.size(), bytes }.values();
        round_heads(kv.format, head_dim, values.collect())
    });
    dense(kv.format, kv.tokens, parts)
}

/// A sequence's last tokens as a chunk, a draft and a decode row. Returns the rows, and the weights of a probe.
fn last_steps<B: Backend>(rig: &mut Rig<B>, sequence: &Sequence) -> (Vec<Vec<f32>>, Vec<Vec<u64>>) {
    let (length, pages) = (sequence.tokens.len(), sequence.table.len());
    let mut rows = rig.step(&[(sequence, length - 60..length - 8)]);
    rows.extend(rig.step(&[(sequence, length - 8..length - 1)]));
    rows.extend(rig.step(&[(sequence, length - 1..length)]));
    rig.probes.extend((!sequence.packed).then_some(Probe { span: 0, rows: 0..5, scored: 0..pages, tail: 0 }));
    rig.step(&[(sequence, length - 5..length)]);
    (rows, std::mem::take(&mut rig.weights))
}

/// Makes a rig whose pages hold `kv`, and whose steps store their own keys and values elsewhere.
fn rig_over<'a, B: Backend>(backend: &'a mut B, case: Case, sequence: &Sequence, kv: &DenseKv) -> Rig<'a, B> {
    let mut rig = Rig::new(backend, case, Mask::CAUSAL);
    let pages = Vec::from_iter(sequence.table.iter().copied().enumerate());
    DenseKvIo::new(rig.backend, &rig.pages, case.shape).unwrap().write(kv, &pages).unwrap();
    rig.stored_apart = Some(rig.backend.pages(case.shape, case.pages as usize).unwrap());
    rig
}

pub fn q8_attention_is_ordinary_attention_over_rounded_values<B: Backend>(backend: &mut B) {
    let wide = cases().prop_map(|case| Case { shape: AttentionShape { head_dim: 256, ..case.shape }, ..case });
    for_all(backend, 8, (prop_oneof![4 => cases(), 1 => wide], 61..1300usize), |backend, (case, length)| {
        let (rng, format, shape) = (&mut fastrand::Rng::with_seed(case.seed), backend.format(), case.shape);
        let sequence = &sequences(rng, &[length], case.packed)[0];
        let lengths = Vec::from_iter((0..LAYERS * shape.kv_heads).map(|_| rng.usize(..400)));
        let [keys, values] = [(); 2].map(|()| random(rng, lengths.iter().sum::<usize>() * shape.head_dim, 2.5));
        let packed = PackedKv { lengths, keys, values };
        let stored = |backend: &mut B| {
            let mut rig = Rig::new(backend, case, Mask::CAUSAL);
            rig.use_prefix(&packed, 777);
            rig.store(sequence, 0..length - 60);
            let results = last_steps(&mut rig, sequence);
            (results, DenseKvIo::new(rig.backend, &rig.pages, shape).unwrap().read(&sequence.table, length).unwrap())
        };
        let ((actual, q8_kv), (unrounded, full_kv)) = (under_q8(backend, stored), stored(backend));
        let expected_kv = rounded(&full_kv, shape.head_dim);
        assert!(
            q8_kv.keys == expected_kv.keys && q8_kv.values == expected_kv.values,
            "the pages are rounded otherwise"
        );

        let mut rig = rig_over(backend, case, sequence, &expected_kv);
        let [keys, values] = [&packed.keys, &packed.values].map(|all| round_heads(format, shape.head_dim, all.clone()));
        rig.use_prefix(&PackedKv { keys, values, ..packed.clone() }, 777);
        let expected = last_steps(&mut rig, sequence);
        assert_same_bits("q8 KV", &actual.0, &expected.0);
        assert!(actual.1 == expected.1, "a probe's weights differ");
        assert!(actual.0 != unrounded.0, "rounding changed nothing");
    });
}

pub fn q8_pages_round_imported_kv_of_any_magnitude<B: Backend>(backend: &mut B) {
    for_all(backend, 3, cases(), |backend, case| {
        let (rng, format, shape) = (&mut fastrand::Rng::with_seed(case.seed), backend.format(), case.shape);
        let (tokens, heads) = (300, LAYERS * shape.kv_heads);
        let sequence = &sequences(rng, &[tokens], false)[0];
        // Keys stay small enough for many of them to count. Some blocks lie below the least scale.
        let largest = if format == Format::F16 { 15 } else { 60 };
        let parts = [2, largest].map(|largest| {
            let block = |_| {
                let power = rng.choice([-126, -101, -20, -3, 0, 0, largest]).unwrap();
                random(rng, shape.head_dim / 2, 1.99 * 2f32.powi(power))
            };
            (0..2 * heads * tokens).flat_map(block).collect()
        });
        let (kv, what) = (dense(format, tokens, parts), "imported KV");
        let expected_kv = rounded(&kv, shape.head_dim);

        let actual = under_q8(backend, |backend| {
            let mut rig = rig_over(backend, case, sequence, &kv);
            let read = DenseKvIo::new(rig.backend, &rig.pages, shape).unwrap().read(&sequence.table, tokens).unwrap();
            assert!(read.keys == expected_kv.keys && read.values == expected_kv.values, "{what} is rounded otherwise");
            last_steps(&mut rig, sequence)
        });
        assert_same_bits(
            what,
            &actual.0,
            &last_steps(&mut rig_over(backend, case, sequence, &expected_kv), sequence).0,
        );
    });
}

pub fn q8_pages_are_smaller_and_named_apart<B: Backend>(backend: &mut B) {
    let shape = AttentionShape { layers: 3, query_heads: 8, kv_heads: 2, head_dim: 128 };
    let (bytes, arithmetic) = under_q8(backend, |backend| (backend.page_bytes(shape), backend.arithmetic()));
    let values = 2 * shape.layers * shape.kv_width() * PAGE_TOKENS;
    assert_eq!(32 * bytes, 33 * values, "a value takes other than 8.25 bits");
    assert_eq!(arithmetic, backend.arithmetic() + ", q8 KV");
}

pub fn q8_attention_is_the_same_however_it_is_batched<B: Backend>(backend: &mut B) {
    under_q8(backend, attention::attention_is_the_same_however_it_is_batched);
    under_q8(backend, attention::nan_stays_with_the_rows_that_see_it);
}

pub fn q8_pages_serve_after_any_copy<B: Backend>(backend: &mut B) {
    under_q8(backend, attention::copied_pages_serve_as_the_originals);
    under_q8(backend, attention::pages_from_the_host_serve_as_the_originals);
    under_q8(backend, handoff::dense_kv_is_plain_and_serves_as_the_original);
}

pub fn q8_pages_serve_every_kind_of_layer<B: Backend>(backend: &mut B) {
    under_q8(backend, layers::groups_share_slabs);
    under_q8(backend, layers::layers_read_the_kv_of_others);
    under_q8(backend, layers::heads_of_512_conform);
}

pub fn shared_q8_pages_change_no_bit<B: Backend>(backend: &mut B) {
    under_q8(backend, sharing::nested_and_partly_shared_prefixes_change_no_bit);
    under_q8(backend, sharing::many_streams_on_one_prefix_change_no_bit);
    under_q8(backend, sharing::shared_packed_prefixes_change_no_bit);
    under_q8(backend, sharing::prefixes_shared_within_a_window_change_no_bit);
}
