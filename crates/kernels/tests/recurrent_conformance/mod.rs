//! What every back end must do with recurrent layers. Each check takes a back end of any format, and a case.

pub mod cases;
pub mod exactness;
pub mod multi_step;
pub mod rig;
pub mod truth;

use cases::{Case, NAN_TOKEN, TOKENS};
use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::reference::Reference;
use rekindle_kernels::state::{DenseState, MAX_STATE_CHUNK, StateLayout};
use rekindle_kernels::{Backend, Format};
use rig::{Part, Rig};
use truth::{Truth, random_tokens};

fn reference(format: Format, case: Case, tokens: &[u32]) -> Vec<Vec<f32>> {
    Rig::new(&mut Reference::new(format), case).span(0, tokens, 0..tokens.len())
}

/// Allows for operands rounded to the format of `layout`, relative to each row's largest expected value.
#[track_caller]
fn assert_close(layout: StateLayout, case: Case, actual: &[Vec<f32>], expected: &[Vec<f32>]) {
    let format = layout.format;
    let relative = match format {
        Format::F32 => 1e-4,
        Format::F16 => 4e-3,
        // Chunks round queries and keys too, which shows where their product nearly cancels and the step is huge.
        Format::Bf16 if layout.chunk > 1 => 8e-2,
        Format::Bf16 => 3e-2,
    };
    assert_eq!(actual.len(), expected.len());
    for (row, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let tolerance = relative * expected.iter().fold(1.0f32, |largest, value| largest.max(value.abs()));
        for (column, (actual, expected)) in actual.iter().zip(expected).enumerate() {
            let agree = (actual - expected).abs() <= tolerance || actual.is_nan() && expected.is_nan();
            assert!(agree, "row {row}, column {column} in {format}: {actual}, not {expected}, in {case:?}");
        }
    }
}

pub fn match_the_reference<B: Backend>(backend: &mut B, case: Case) {
    let (format, tokens) = (backend.format(), random_tokens(1, 300));
    let mut rig = Rig::new(backend, case);
    assert_close(rig.layout, case, &rig.span(0, &tokens, 0..tokens.len()), &reference(format, case, &tokens));
    rig.assert_in_bounds();
}

pub fn a_nan_reaches_what_depends_on_it_and_nothing_else<B: Backend>(backend: &mut B, case: Case) {
    const AT: usize = 21;
    let (format, mut rig) = (backend.format(), Rig::new(backend, case));
    let truth = Truth::new(&mut rig, random_tokens(2, 60));
    let mut damaged = truth.tokens.clone();
    damaged[AT] = NAN_TOKEN;
    let mut outputs = rig.step(&[Part::of(1, &damaged, 0..AT + 2), Part::of(2, &truth.tokens, 0..60)]);
    truth.assert_rows(0, &outputs[0][..AT], "the rows before a NaN");
    truth.assert_rows(0, &outputs[1], "the sequence beside a NaN");
    outputs[0].extend(rig.span(1, &damaged, AT + 2..60));
    assert_close(rig.layout, case, &outputs[0], &reference(format, case, &damaged));
}

pub fn dense_states_are_plain_and_serve_as_the_originals<B: Backend>(backend: &mut B, case: Case) {
    let (format, mut rig) = (backend.format(), Rig::new(backend, case));
    let (truth, layout) = (Truth::new(&mut rig, random_tokens(3, 70)), rig.layout);
    let log =
        |rig: &Rig<B>, base, position| rig.values.log(format, &truth.tokens[layout.logged_positions(base, position)]);
    for position in [1, 2, 16, 31, 41] {
        rig.zero(1);
        rig.span(1, &truth.tokens, 0..position);
        let dense = rig.dense(1, position);
        assert_eq!(dense.pending, position % layout.chunk, "at {position} in {case:?}");
        assert!(dense.log == log(&rig, position - dense.pending, position), "the log at {position} in {case:?}");
        rig.set_dense(2, position, &dense);
        truth.assert_resumes(&mut rig, &[(2, position)], "a dense state");
    }
    if layout.matrices().is_empty() {
        return;
    }
    // What a back end with the largest chunks leaves.
    rig.zero(1);
    rig.span(1, &truth.tokens, 0..MAX_STATE_CHUNK);
    let later = rig.dense(1, MAX_STATE_CHUNK).matrices;
    for (base, matrices) in [(0, vec![0; later.len()].into()), (MAX_STATE_CHUNK, later)] {
        for pending in [1, 6, MAX_STATE_CHUNK - 1] {
            let (position, log) = (base + pending, log(&rig, base, base + pending).into());
            rig.set_dense(2, position, &DenseState { pending, matrices: matrices.clone(), log });
            rig.zero(3);
            // Its first span logs as many unconfirmed rows as it may, which the next one needs.
            let first = Part::of(2, &truth.tokens, position..position + MAX_STATE_CHUNK - 1);
            let outputs = rig.step(&[Part { confirmed: position, snapshots: vec![(position, 3)], ..first }]);
            truth.assert_rows(position, &outputs[0], "a dense state with pending rows");
            truth.assert_resumes(&mut rig, &[(2, position + 9), (3, position)], "a state that had pending rows");
        }
    }
}

/// A context file that one back end wrote serves on another.
pub fn states_pass_to_and_from_the_cpu<B: Backend>(backend: &mut B, case: Case) {
    let (format, tokens) = (backend.format(), random_tokens(4, 90));
    let mut cpu = Cpu::with_isa(Isa::BASELINE, format, Some(1)).unwrap();
    let (mut rig, mut other) = (Rig::new(backend, case), Rig::new(&mut cpu, case));
    let mut outputs = rig.span(0, &tokens, 0..29);
    other.set_dense(0, 29, &rig.dense(0, 29));
    outputs.extend(other.span(0, &tokens, 29..53));
    rig.set_dense(1, 53, &other.dense(0, 53));
    outputs.extend(rig.span(1, &tokens, 53..54));
    outputs.extend(rig.span(1, &tokens, 54..90));
    assert_close(rig.layout, case, &outputs, &reference(format, case, &tokens));
}

/// A hash of the outputs and the state, after a long span, a few drafts and a decode step.
pub fn bits<B: Backend>(backend: &mut B, cases: &[Case]) -> blake3::Hash {
    let (mut bits, tokens) = (blake3::Hasher::new(), random_tokens(5, 81));
    for &case in cases {
        let mut rig = Rig::new(backend, case);
        let drafts = Part { tokens: vec![tokens[78], tokens[79], TOKENS - 1], ..Part::of(0, &tokens, 78..79) };
        for part in [Part::of(0, &tokens, 0..78), drafts, Part::of(0, &tokens, 80..81)] {
            bits.update(bytemuck::cast_slice(&rig.step(&[part])[0].concat()));
        }
        bits.update(&rig.bytes(0));
    }
    bits.finalize()
}
