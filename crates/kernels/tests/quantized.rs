//! Quantized weights: rounding to them, and their products on every CPU path and on a GPU.

mod inputs;
mod quantized_conformance;
mod stored_bits;

use quantized_conformance as conformance;
use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::cuda::Cuda;
use rekindle_kernels::{Conversion, DeviceOps, Encoding, Format, Quant, Tensor};

fn on_every_path(check: fn(&mut Cpu)) {
    for isa in Isa::supported() {
        println!("{isa}");
        check(&mut Cpu::with_isa(isa, Format::Bf16, Some(2)).unwrap());
    }
}

#[test]
fn products_match_the_reference() {
    on_every_path(conformance::products_match_the_reference);
}

#[test]
fn products_are_the_same_for_any_rows() {
    on_every_path(conformance::products_are_the_same_for_any_rows);
}

#[test]
fn nan_stays_in_its_row() {
    on_every_path(conformance::nan_stays_in_its_row);
}

#[test]
fn mxfp4_keeps_its_whole_range() {
    on_every_path(conformance::mxfp4_keeps_its_whole_range);
}

/// `scripts/test-arm` also compares the printed name with what each emulated processor has.
#[test]
#[cfg(target_arch = "aarch64")]
fn arm_takes_the_best_integer_instructions_that_it_has() {
    use std::arch::is_aarch64_feature_detected;
    let expected = match (is_aarch64_feature_detected!("dotprod"), is_aarch64_feature_detected!("i8mm")) {
        (true, true) => "NEON with i8mm",
        (true, false) => "NEON with dotprod",
        (false, _) => "NEON",
    };
    let description = Cpu::new(Format::Bf16, Some(1)).unwrap().describe();
    println!("{description}");
    assert!(description.ends_with(expected));
}

#[test]
fn four_bit_tables_keep_their_size_in_memory() {
    let sizes = |quant: Quant, columns| {
        [Encoding::Quantized(quant).bytes(columns), quant.row_bytes_on_cpu(columns), quant.row_bytes_on_gpu(columns)]
    };
    assert_eq!(sizes(Quant::MXFP4, 2880), [1530; 3]);
    assert_eq!(sizes(Quant::IQ4_NL, 704), [396; 3]);
    // Its six-bit factors become bytes on the CPU, and scales of 16 bits on the GPU.
    assert_eq!(sizes(Quant::IQ4_XS, 256), [136, 138, 144]);
}

/// Defines a module with a test for each check, so that each can be run by its name.
macro_rules! on_a_gpu {
    ($name:ident: $backend:expr) => {
        on_a_gpu!($name: $backend, products_match_the_reference, products_are_the_same_for_any_rows,
            nan_stays_in_its_row, outliers_change_only_their_own_outputs);
    };
    ($name:ident: $backend:expr, $($check:ident),+) => {
        mod $name {
            use super::*;
            $(
                #[test]
                #[ignore = "needs an NVIDIA GPU"]
                fn $check() {
                    conformance::$check(&mut $backend.unwrap());
                }
            )+
        }
    };
}

on_a_gpu!(gpu_bf16: Cuda::new(0, Format::Bf16));
on_a_gpu!(gpu_f16: Cuda::new(0, Format::F16));
on_a_gpu!(gpu_ampere: Cuda::with_ampere_kernels(0, Format::Bf16));
on_a_gpu!(gpu_range: Cuda::new(0, Format::Bf16), mxfp4_keeps_its_whole_range);

#[test]
fn the_thread_count_changes_no_bit() {
    for isa in Isa::supported() {
        let with_threads =
            |threads| conformance::bits(&mut Cpu::with_isa(isa, Format::Bf16, Some(threads)).unwrap(), &Quant::ALL);
        assert_eq!([2, 3, 16].map(with_threads), [with_threads(1); 3], "{isa}");
    }
}

#[test]
fn the_arithmetic_version_rises_when_bits_change() {
    let hash = |isa| {
        let mut cpu = Cpu::with_isa(isa, Format::F32, Some(2)).unwrap();
        conformance::TYPE_SETS.map(|quants| {
            let label = format!("{}, {} to {}", cpu.arithmetic(), quants[0], quants[quants.len() - 1]);
            (label, conformance::bits(&mut cpu, quants))
        })
    };
    // The bf16 dot product has no part in f32.
    let hashes: Vec<_> = Isa::supported().into_iter().filter(|&isa| isa != Isa::Avx512Bf16).flat_map(hash).collect();
    stored_bits::assert_stored("crates/kernels/tests/quantized_bits.txt", include_str!("quantized_bits.txt"), &hashes);
}

fn rounded(weights: &[f32], conversion: Conversion) -> Vec<f32> {
    let (tensor, encoding) = (Tensor::from_f32(weights, 32), conversion.encoding());
    let mut bytes = vec![0; encoding.bytes(weights.len())];
    tensor.convert(conversion, &mut bytes);
    Tensor { encoding, bytes: &bytes, ..tensor }.values().collect()
}

#[test]
fn q8_keeps_each_weight_within_half_a_step_and_q4_beats_plain_rounding() {
    let rng = &mut fastrand::Rng::with_seed(0);
    let weights: Vec<f32> = (0..32 * 500).map(|_| (0..6).map(|_| rng.f32() - 0.5).sum::<f32>() / 10.0).collect();
    let (q8, q4) = (rounded(&weights, Conversion::Q8), rounded(&weights, Conversion::Q4));
    let (mut searched, mut plain) = (0.0, 0.0);
    for (index, &weight) in weights.iter().enumerate() {
        let block = &weights[index / 32 * 32..][..32];
        let peak = block.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap();
        assert!((q8[index] - weight).abs() <= 0.57 * peak.abs() / 127.0, "{weight} became {}", q8[index]);
        let step = peak / -8.0;
        plain += ((weight / step).round().min(7.0) * step - weight).powi(2);
        searched += (q4[index] - weight).powi(2);
    }
    assert!(searched < 0.95 * plain, "{searched} against {plain}");
}

#[test]
fn bf16_rounds_to_the_q8_that_its_widened_values_do() {
    let rng = &mut fastrand::Rng::with_seed(0);
    // Any bits, which include NaN and subnormal numbers, and then those of ordinary weights.
    let halves = [0, 0x3800]
        .map(|base| {
            Vec::from_iter((0..32 * 200).map(|_| if base == 0 { rng.u16(..) } else { base + (rng.u16(..) & 0x83FF) }))
        })
        .concat();
    let widened = Vec::from_iter(halves.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16)));
    let wide = Tensor::from_f32(&widened, 64);
    let narrow = Tensor { encoding: Encoding::Float(Format::Bf16), bytes: bytemuck::cast_slice(&halves), ..wide };
    let [actual, expected] = [narrow, wide].map(|tensor| {
        let mut bytes = vec![0; Conversion::Q8.encoding().bytes(halves.len())];
        tensor.convert(Conversion::Q8, &mut bytes);
        bytes
    });
    assert!(actual == expected);
}

#[test]
fn zeros_stay_zeros_and_nan_is_not_rounded_away() {
    for conversion in [Conversion::Q8, Conversion::Q4] {
        let mut weights = [0.0; 32];
        assert_eq!(rounded(&weights, conversion), weights);
        for bad in [f32::NAN, f32::INFINITY] {
            weights[7] = bad;
            assert!(!rounded(&weights, conversion)[7].is_finite(), "{conversion}");
        }
    }
}
