//! Mixtures of experts, on every CPU kernel and on a GPU. A test's path is its back end, its weights and its check,
//! such as `gpu_bf16::quantized::match_the_reference`.

mod expert_conformance;
mod inputs;
mod stored_bits;

use expert_conformance as conformance;
use inputs::cpus;
use rekindle_kernels::cuda::Cuda;
use rekindle_kernels::{DeviceOps, Format};

/// Defines a module with every check, on each of these back ends and for each of these lists of cases.
macro_rules! checks {
    ($(#[$ignored:meta])? $name:ident: $($cases:ident on $backends:expr),+) => {
        checks!(@module $name, [$(#[$ignored])?], $($cases on $backends),+);
    };
    (@module $name:ident, $ignored:tt, $($cases:ident on $backends:expr),+) => {
        mod $name {$(
            mod $cases {
                use crate::*;

                checks!(@test $ignored, match_the_reference, $cases, $backends);
                checks!(@test $ignored, are_the_same_for_any_rows, $cases, $backends);
                checks!(@test $ignored, are_counted_when_they_have_rows, $cases, $backends);
            }
        )+}
    };
    (@test [$(#[$ignored:meta])?], $check:ident, $cases:ident, $backends:expr) => {
        #[test]
        $(#[$ignored])?
        fn $check() {
            for mut backend in $backends {
                conformance::$cases().into_iter().for_each(|case| conformance::$check(&mut backend, case));
            }
        }
    };
}

macro_rules! on_a_gpu {
    ($name:ident: $backend:expr, $($cases:ident),+) => {
        checks!(#[ignore = "needs an NVIDIA GPU"] $name: $($cases on [$backend.unwrap()]),+);
    };
}

checks!(cpu:
    floats on cpus(&Format::ALL, 2),
    quantized on cpus(&[Format::Bf16], 2),
    mixed on cpus(&Format::ALL, 2),
    routers on cpus(&Format::ALL, 2),
    ungated_floats on cpus(&Format::ALL, 2),
    ungated_quantized on cpus(&[Format::Bf16], 2)
);
on_a_gpu!(gpu_bf16: Cuda::new(0, Format::Bf16), floats, quantized, mixed, routers, ungated_floats, ungated_quantized);
on_a_gpu!(gpu_f16: Cuda::new(0, Format::F16), floats, quantized, mixed, ungated_floats);
on_a_gpu!(gpu_f32: Cuda::new(0, Format::F32), floats, routers, ungated_floats);
on_a_gpu!(gpu_ampere: Cuda::with_ampere_kernels(0, Format::Bf16), floats, quantized, routers, ungated_floats);

#[test]
fn the_thread_count_changes_no_bit() {
    let cases = [&conformance::floats()[..5], &conformance::quantized()[..4]].concat();
    let with_threads =
        |threads| Vec::from_iter(cpus(&[Format::Bf16], threads).map(|mut cpu| conformance::bits(&mut cpu, &cases)));
    let expected = with_threads(1);
    assert!([3, 16].into_iter().all(|threads| with_threads(threads) == expected));
}

#[test]
fn the_arithmetic_version_rises_when_bits_change() {
    // Each block type's products have their own stored bits.
    let cases = [&conformance::floats()[..5], &conformance::quantized()[..1], &conformance::mixed()].concat();
    let hashes =
        Vec::from_iter(cpus(&Format::ALL, 2).map(|mut cpu| (cpu.arithmetic(), conformance::bits(&mut cpu, &cases))));
    stored_bits::assert_stored("crates/kernels/tests/expert_bits.txt", include_str!("expert_bits.txt"), &hashes);
}

#[test]
fn the_arithmetic_version_rises_when_the_bits_of_sigmoids_or_ungated_experts_change() {
    let cases = [&conformance::routers()[..4], &conformance::ungated_floats()[..1]].concat();
    let hash = |mut cpu: rekindle_kernels::cpu::Cpu| {
        (format!("{}, sigmoid and ungated", cpu.arithmetic()), conformance::bits(&mut cpu, &cases))
    };
    let hashes = Vec::from_iter(cpus(&Format::ALL, 2).map(hash));
    stored_bits::assert_stored("crates/kernels/tests/expert_bits.txt", include_str!("expert_bits.txt"), &hashes);
}
