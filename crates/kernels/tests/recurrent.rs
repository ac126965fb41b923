//! Recurrent layers, on every CPU kernel and on a GPU. A test's path is its back end, its kind of layer and its check,
//! such as `gpu_bf16::delta_net::match_the_reference`.

mod inputs;
mod recurrent_conformance;
mod stored_bits;

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use inputs::cpus;
use recurrent_conformance::cases::{self, Case, Values, ZERO_TOKEN};
use recurrent_conformance::exactness::*;
use recurrent_conformance::multi_step::*;
use recurrent_conformance::rig::Rig;
use recurrent_conformance::truth::{Truth, random_tokens};
use recurrent_conformance::*;
use rekindle_kernels::cpu::Cpu;
use rekindle_kernels::cuda::Cuda;
use rekindle_kernels::state::RecurrentShape;
use rekindle_kernels::{DeviceOps, Error, Format, RecurrentOps, RecurrentWeights};

/// Defines a module with every check for every kind of layer, on each of these back ends.
macro_rules! checks {
    ($(#[$ignored:meta])? $name:ident: $backends:expr) => {
        mod $name {
            checks!(@kinds [$(#[$ignored])?], $backends, delta_net, mamba2, short_conv, token_shift);
        }
    };
    (@kinds $ignored:tt, $backends:expr, $($kind:ident),+) => {$(
        mod $kind {
            use crate::*;

            checks!(@test $ignored, $backends, $kind, match_the_reference);
            checks!(@test $ignored, $backends, $kind, a_nan_reaches_what_depends_on_it_and_nothing_else);
            checks!(@test $ignored, $backends, $kind, are_the_same_in_any_spans);
            checks!(@test $ignored, $backends, $kind, are_the_same_in_any_batch_with_any_drafts);
            checks!(@test $ignored, $backends, $kind, are_the_same_in_a_multi_step_decode);
            checks!(@test $ignored, $backends, $kind, go_on_from_snapshots_at_any_position);
            checks!(@test $ignored, $backends, $kind, go_on_from_copied_pages);
            checks!(@test $ignored, $backends, $kind, dense_states_are_plain_and_serve_as_the_originals);
            checks!(@test $ignored, $backends, $kind, states_pass_to_and_from_the_cpu);
        }
    )+};
    (@test [$(#[$ignored:meta])?], $backends:expr, $kind:ident, $check:ident) => {
        #[test]
        $(#[$ignored])?
        fn $check() {
            for mut backend in $backends {
                cases::$kind().into_iter().for_each(|case| crate::$check(&mut backend, case));
            }
        }
    };
}

checks!(cpu: cpus(&Format::ALL, 2));
checks!(#[ignore = "needs an NVIDIA GPU"] gpu_bf16: [Cuda::new(0, Format::Bf16).unwrap()]);
checks!(#[ignore = "needs an NVIDIA GPU"] gpu_f16: [Cuda::new(0, Format::F16).unwrap()]);
checks!(#[ignore = "needs an NVIDIA GPU"] gpu_f32: [Cuda::new(0, Format::F32).unwrap()]);
checks!(#[ignore = "needs an NVIDIA GPU"] gpu_ampere: [Cuda::with_ampere_kernels(0, Format::Bf16).unwrap()]);

/// Only these take the GPU's kernels for large grids, for many readers of one key head, and for wide norms.
mod gpu_filled {
    checks!(@kinds [#[ignore = "needs an NVIDIA GPU"]], [Cuda::new(0, Format::Bf16).unwrap()], many_heads);
}

fn all_cases() -> Vec<Case> {
    [cases::delta_net(), cases::mamba2(), cases::short_conv(), cases::token_shift()].concat()
}

#[test]
fn the_thread_count_changes_no_bit() {
    let with_threads =
        |threads| Vec::from_iter(cpus(&[Format::F32], threads).map(|mut cpu| bits(&mut cpu, &all_cases())));
    let expected = with_threads(1);
    assert!([3, 8, 64].into_iter().all(|threads| with_threads(threads) == expected));
}

#[test]
fn the_arithmetic_version_rises_when_bits_change() {
    let hashes = Vec::from_iter(cpus(&Format::ALL, 2).map(|mut cpu| (cpu.arithmetic(), bits(&mut cpu, &all_cases()))));
    let stored = include_str!("recurrent_bits.txt");
    stored_bits::assert_stored("crates/kernels/tests/recurrent_bits.txt", stored, &hashes);
}

#[test]
fn a_state_that_only_decays_never_gets_denormal() {
    for mut cpu in cpus(&[Format::F32], 1) {
        let (mut rig, tokens) =
            (Rig::new(&mut cpu, cases::delta_net()[1]), [random_tokens(0, 8), vec![ZERO_TOKEN; 60]].concat());
        for position in 0..tokens.len() {
            rig.span(0, &tokens, position..position + 1);
            let matrices = rig.dense(0, position + 1).matrices;
            assert!(!matrices.as_chunks().0.iter().any(|&bytes| f32::from_le_bytes(bytes).is_subnormal()));
        }
    }
}

#[test]
fn a_cache_tier_moves_pages_in_the_slab_that_steps_are_using() {
    let mut cpu = Cpu::new(Format::Bf16, Some(2)).unwrap();
    let mut rig = Rig::new(&mut cpu, cases::delta_net()[0]);
    let (truth, done) = (Truth::new(&mut rig, random_tokens(0, 50)), AtomicBool::new(false));
    let (io, neighbour) = rig.neighbour(1);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut back = vec![0; io.page_bytes()];
            for fill in (1..=u8::MAX).cycle().take(100_000).take_while(|_| !done.load(Ordering::Relaxed)) {
                io.write(neighbour, &vec![fill; back.len()]).unwrap();
                io.read(neighbour, 0, &mut back).unwrap();
                assert!(back.iter().all(|&byte| byte == fill));
            }
        });
        (0..50).for_each(|at| truth.assert_rows(at, &rig.span(1, &truth.tokens, at..at + 1), "beside page I/O"));
        done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn shapes_without_kernels_are_refused() {
    let (mut cpu, values) = (Cpu::new(Format::F32, Some(1)).unwrap(), Values::new(cases::delta_net()[1]));
    let (weights, shape) = (values.weights(), values.weights().shape);
    let refused = [
        (RecurrentShape { taps: 9, ..shape }, "9 taps"),
        (RecurrentShape { key_dim: 272, ..shape }, "keys of 272"),
        (RecurrentShape { value_dim: 24, ..shape }, "values of 24"),
    ];
    for (shape, cause) in refused {
        let outcome = cpu.recurrent_layer(RecurrentWeights { shape, ..weights });
        assert!(matches!(outcome, Err(Error::Unsupported(message)) if message.contains(cause)), "{cause}");
    }
}
