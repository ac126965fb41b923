//! Weights and batches that the checks of several test programs start from.

#![allow(dead_code, reason = "each program uses some of them")]

pub mod formats;

use half::f16;
use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::{
    AttentionShape, Backend, Batch, Encoding, Format, Gating, KvGroup, Limits, PageId, Quant, Slots, Tensor,
};

/// The limit is low enough to clamp some of the values that the checks use.
pub const GATINGS: [Gating; 5] =
    [Gating::Silu, Gating::Gelu, Gating::GeluTanh, Gating::ClampedSwiglu { alpha: 1.702, limit: 1.5 }, Gating::Relu];

/// Every kernel of this processor for these formats, each once.
pub fn cpus(formats: &[Format], threads: usize) -> impl Iterator<Item = Cpu> {
    let all = Isa::supported()
        .into_iter()
        .flat_map(move |isa| formats::tested(formats).into_iter().map(move |format| (isa, format)));
    all.filter(|&(isa, format)| isa != Isa::Avx512Bf16 || format == Format::Bf16)
        .inspect(|(isa, format)| println!("{isa}, {format}"))
        .map(move |(isa, format)| Cpu::with_isa(isa, format, Some(threads)).unwrap())
}

/// Values spread evenly over `-scale..scale`.
pub fn random(rng: &mut fastrand::Rng, count: usize, scale: f32) -> Vec<f32> {
    (0..count).map(|_| (2.0 * rng.f32() - 1.0) * scale).collect()
}

pub fn matrix<B: Backend>(backend: &mut B, values: &[f32], columns: usize) -> B::Matrix {
    backend.matrix(&[Tensor::from_f32(values, columns)], None).unwrap()
}

/// One sequence, for operations that use no pages.
pub fn batch_of(tokens: &[u32]) -> Batch {
    let mut batch = Batch::default();
    batch.push(tokens, [Slots::new(0, &Vec::from_iter(0..tokens.len() as PageId))]);
    batch
}

/// For a [`batch_of`] up to `rows` tokens.
pub fn batch_buffer<B: Backend>(backend: &mut B, rows: usize) -> B::Batch {
    let shape = AttentionShape { layers: 1, query_heads: 1, kv_heads: 1, head_dim: 64 };
    backend.batch(Limits { rows, outputs: rows, context: rows }, &[KvGroup::full(shape)]).unwrap()
}

/// Random bytes, but for scales that keep a row's length near 1.
pub fn quantized_weights(
    rng: &mut fastrand::Rng,
    quant: Quant,
    rows: usize,
    columns: usize,
    outliers: bool,
) -> Vec<u8> {
    let (places, typical): (&[usize], f32) = match quant {
        Quant::Q8_0 => (&[0], 70.0),
        Quant::Q4_0 | Quant::Q5_0 => (&[0], 7.0),
        Quant::Q4_1 | Quant::Q5_1 => (&[0, 2], 14.0),
        Quant::Q4_K | Quant::Q5_K => (&[0, 2], 500.0),
        Quant::Q6_K => (&[208], 1400.0),
        Quant::IQ4_NL => (&[0], 70.0),
        Quant::IQ4_XS => (&[0], 1300.0),
        Quant::MXFP4 => (&[0], 6.0),
        Quant::Q3_K => (&[108], 43.0),
        Quant::Q2_K => (&[80, 82], 19.0),
        Quant::IQ3_S => (&[0], 140.0),
    };
    let put_scale = |to: &mut [u8], scale: f32| match quant {
        Quant::MXFP4 => to[0] = (scale.to_bits() >> 23) as u8 + 1,
        _ => to[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes()),
    };
    let mut bytes: Vec<u8> = (0..Encoding::Quantized(quant).bytes(rows * columns)).map(|_| rng.u8(..)).collect();
    for group in bytes.chunks_mut(quant.group_bytes()) {
        for &at in places {
            let scale = (4.0 * rng.f32() - 2.0) / typical / (columns as f32).sqrt();
            put_scale(&mut group[at..], scale);
        }
    }
    if outliers {
        let at = bytes.len() - quant.group_bytes() + places[0];
        put_scale(&mut bytes[at..], 20.0 / typical);
    }
    bytes
}
