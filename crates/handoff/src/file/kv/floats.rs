//! Numbers in the formats that KV is stored in.

use rekindle_kernels::{Encoding, Format, Tensor};

pub(crate) fn encode(values: &[f32], format: Format) -> Vec<u8> {
    match format {
        Format::F32 => values.iter().flat_map(|x| x.to_le_bytes()).collect(),
        Format::F16 => values.iter().flat_map(|&x| half::f16::from_f32(x).to_le_bytes()).collect(),
        Format::Bf16 => values.iter().flat_map(|&x| half::bf16::from_f32(x).to_le_bytes()).collect(),
    }
}

pub(crate) fn decode(bytes: &[u8], format: Format) -> impl Iterator<Item = f32> {
    Tensor { encoding: Encoding::Float(format), rows: 1, columns: bytes.len() / format.size(), bytes }.values()
}

/// A value that is not finite would outlast its request in a page, and spoil the next one that uses the page.
pub(crate) fn require_finite(format: Format, tensors: [&[u8]; 2]) -> Result<(), String> {
    // The exponent lies in an element's last two bytes, and is all ones in an infinity or a NaN.
    fn is_finite<const SIZE: usize>(bytes: &[u8], exponent: u16) -> bool {
        let high_bits = bytes.as_chunks::<SIZE>().0.iter().map(|x| u16::from_le_bytes([x[SIZE - 2], x[SIZE - 1]]));
        high_bits.fold(true, |finite, bits| finite & (bits & exponent != exponent))
    }
    let finite = tensors.iter().all(|bytes| match format {
        Format::F32 => is_finite::<4>(bytes, 0x7F80),
        Format::Bf16 => is_finite::<2>(bytes, 0x7F80),
        Format::F16 => is_finite::<2>(bytes, 0x7C00),
    });
    finite.then_some(()).ok_or_else(|| format!("its KV has numbers that are not finite in {format}"))
}
