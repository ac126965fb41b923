//! What every back end must do, checked against the plain reference. Each check takes a back end of any format.

pub mod attention;
pub mod encoder;
pub mod handoff;
pub mod layers;
pub mod multi_step;
pub mod products;
pub mod q8_kv;
pub mod rows;
pub mod sampling;
pub mod selection;
pub mod sharing;

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use rekindle_kernels::reference::upload;
use rekindle_kernels::{Backend, Format, KvFormat};

use crate::inputs::{matrix, random};

/// Calls the macro `$define` with the path of every check, so that no back end can leave one out.
macro_rules! with_every_check {
    ($define:ident $(, $backend:expr)?) => {
        $define!(
            $($backend =>)?
            products::products_match_the_reference,
            products::products_are_the_same_for_any_rows,
            rows::row_operations_match_the_reference,
            rows::row_operations_are_the_same_for_any_rows,
            rows::gates_and_the_cap_are_right_at_any_size,
            attention::attention_matches_the_reference,
            attention::attention_is_the_same_however_it_is_batched,
            attention::copied_pages_serve_as_the_originals,
            attention::pages_from_the_host_serve_as_the_originals,
            attention::nan_stays_with_the_rows_that_see_it,
            layers::windows_need_no_pages_behind_them,
            layers::groups_share_slabs,
            layers::pages_are_copied_within_and_between_slabs,
            layers::sinks_join_the_softmax,
            layers::heads_are_normalized_and_scaled,
            layers::layers_read_the_kv_of_others,
            layers::heads_of_256_conform,
            layers::heads_of_512_conform,
            handoff::dense_kv_is_plain_and_serves_as_the_original,
            handoff::key_weights_match_the_reference_in_any_steps,
            sharing::nested_and_partly_shared_prefixes_change_no_bit,
            sharing::many_streams_on_one_prefix_change_no_bit,
            sharing::shared_packed_prefixes_change_no_bit,
            sharing::prefixes_shared_within_a_window_change_no_bit,
            q8_kv::q8_attention_is_ordinary_attention_over_rounded_values,
            q8_kv::q8_pages_round_imported_kv_of_any_magnitude,
            q8_kv::q8_pages_are_smaller_and_named_apart,
            q8_kv::q8_attention_is_the_same_however_it_is_batched,
            q8_kv::q8_pages_serve_after_any_copy,
            q8_kv::q8_pages_serve_every_kind_of_layer,
            q8_kv::shared_q8_pages_change_no_bit,
            sampling::sampling_matches_the_reference,
            sampling::sampling_handles_edge_cases,
            encoder::encoder_operations_match_the_reference,
            encoder::encoder_operations_are_the_same_for_any_rows,
            multi_step::a_multi_step_decode_equals_single_steps,
            selection::selection_equals_the_reference_in_any_shards,
            selection::selection_equals_the_reference_on_a_large_vocabulary,
            selection::selection_handles_edge_cases,
        );
    };
}
pub(crate) use with_every_check;

/// Runs `check` on seeded random cases, and shrinks the first that fails. `PROPTEST_CASES` lowers their number.
fn for_all<B, S: Strategy>(backend: &mut B, cases: u32, strategy: S, check: impl Fn(&mut B, S::Value)) {
    let cases = cases.min(Config::default().cases).max(1);
    let config = Config { cases, failure_persistence: None, max_shrink_iters: 64, ..Config::default() };
    let backend = RefCell::new(backend);
    let outcome =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha)).run(&strategy, |case| {
            check(&mut backend.borrow_mut(), case);
            Ok(())
        });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}

/// Rows of `values`, which must be exact in the back end's format.
fn floats<B: Backend>(backend: &mut B, values: &[f32], width: usize) -> B::Floats {
    upload(backend, values, width).unwrap()
}

/// Multiplying by it turns an operand into rows that can be read.
fn identity<B: Backend>(backend: &mut B, width: usize) -> B::Matrix {
    let values: Vec<f32> = (0..width * width).map(|i| f32::from(i / width == i % width)).collect();
    matrix(backend, &values, width)
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// The format whose tolerance suits attention. Under q8, a key that differs in its last bit may round to another
/// integer, which is as coarse a step as bf16's.
fn attention_precision<B: Backend>(backend: &B) -> Format {
    if backend.kv_format() == KvFormat::Q8 { Format::Bf16 } else { backend.format() }
}

/// Allows for operands rounded to `format`, relative to the largest expected value.
#[track_caller]
pub fn assert_close(what: &str, format: Format, actual: &[f32], expected: &[f32]) {
    let relative = match format {
        Format::F32 => 1e-4,
        Format::F16 => 4e-3,
        Format::Bf16 => 3e-2,
    };
    let tolerance = relative * expected.iter().fold(1.0f32, |largest, value| largest.max(value.abs()));
    assert_eq!(actual.len(), expected.len(), "{what}: length");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance,
            "{what} in {format}, element {index}: {actual}, not {expected}"
        );
    }
}
