//! Quantized safetensors checkpoints: MXFP4 and FP8, each with its scales in a second tensor.

use std::collections::BTreeMap;

use rekindle_kernels::{Encoding, Format, Quant};

use super::entry::{Entry, Scales};
use crate::Result;
use crate::json::Settings;

const INSTEAD: &str = "the model's bf16, f16, f32, FP8 or MXFP4 checkpoint, or a GGUF file";
/// The values that share a scale in MXFP4, and the bytes that hold them.
const MXFP4_VALUES: usize = 32;
const MXFP4_BYTES: usize = 16;

/// What a `config.json` says of how its weights are quantized.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Quantization {
    Mxfp4,
    /// E4M3 with a scale for each block of so many rows and columns, or else for each matrix.
    Fp8 {
        block: Option<[usize; 2]>,
    },
}

impl Quantization {
    pub fn read(config: &Settings) -> Result<Option<Self>> {
        // MLX's key.
        if config.value("quantization").is_some_and(|value| *value != false) {
            return Err(config.unsupported("quantization", INSTEAD));
        }
        let Some(section) = config.section("quantization_config")? else { return Ok(None) };
        match (section.get("quant_method")?, section.get("fmt")?) {
            (Some("mxfp4"), _) => Ok(Some(Self::Mxfp4)),
            (Some("fp8"), None | Some("e4m3")) => match section.get::<[usize; 2]>("weight_block_size")? {
                Some(block) if block.contains(&0) => Err(section.damaged("weight_block_size holds a zero".into())),
                block => Ok(Some(Self::Fp8 { block })),
            },
            (Some("modelopt"), _) => Self::of_model_optimizer(&section),
            (Some("fp8"), Some(_)) => Err(section.unsupported("fmt", INSTEAD)),
            (method, _) => {
                let what = format!("quantization_config with the quant_method {:?}", method.unwrap_or_default());
                Err(config.unsupported(&what, INSTEAD))
            }
        }
    }

    /// Reads what NVIDIA's Model Optimizer writes: a `quantization_config`, or the `quantization` section of its own file.
    pub fn of_model_optimizer(section: &Settings) -> Result<Option<Self>> {
        match section.get("quant_algo")? {
            None => Ok(None),
            Some("FP8") => Ok(Some(Self::Fp8 { block: None })),
            Some(_) => Err(section.unsupported("quant_algo", INSTEAD)),
        }
    }

    /// Joins each quantized tensor with its scales, or says which tensor's scales are missing or do not fit.
    pub(super) fn join_scales(self, entries: &mut BTreeMap<String, Entry>) -> Result<(), String> {
        let is_quantized = |name: &str, entry: &Entry| match self {
            Self::Mxfp4 => entry.has_raw_format("U8") && name.ends_with("_blocks"),
            Self::Fp8 { .. } => entry.has_raw_format("F8_E4M3"),
        };
        // The KV cache is never in FP8, so the scales for that are of no use.
        entries.retain(|name, _| !name.ends_with(".k_scale") && !name.ends_with(".v_scale"));
        let names = entries.iter().filter(|(name, entry)| is_quantized(name, entry)).map(|(name, _)| name.clone());
        for name in Vec::from_iter(names) {
            let entry = entries.remove(&name).expect("it was just listed");
            let joined = match self {
                Self::Mxfp4 => {
                    entries.remove(&name.replace("_blocks", "_scales")).and_then(|scales| mxfp4(entry, scales))
                }
                Self::Fp8 { block } => {
                    // Activations stay unquantized, so their scales are of no use.
                    for unused in ["activation_scale", "input_scale"] {
                        name.strip_suffix("weight").map(|module| entries.remove(&format!("{module}{unused}")));
                    }
                    // Despite its name, `weight_scale_inv` multiplies, as `weight_scale` does.
                    let factors =
                        ["_scale_inv", "_scale"].iter().find_map(|end| entries.remove(&format!("{name}{end}")));
                    factors.and_then(|factors| fp8(entry, factors, block))
                }
            };
            entries.insert(name.clone(), joined.ok_or_else(|| format!("the tensor {name} has no scales that fit it"))?);
        }
        Ok(())
    }
}

fn mxfp4(blocks: Entry, scales: Entry) -> Option<Entry> {
    let [outer @ .., block_count, MXFP4_BYTES] = &blocks.shape[..] else { return None };
    let fits = scales.has_raw_format("U8") && scales.shape == [outer, &[*block_count]].concat();
    let (shape, encoding) = ([outer, &[block_count * MXFP4_VALUES]].concat(), Ok(Encoding::Quantized(Quant::MXFP4)));
    fits.then_some(Entry { shape, encoding, scales: Some(Scales::Mxfp4(Box::new(scales))), ..blocks })
}

fn fp8(weights: Entry, factors: Entry, block: Option<[usize; 2]>) -> Option<Entry> {
    let &[ref experts @ .., rows, columns] = &weights.shape[..] else { return None };
    let block = block.unwrap_or([rows.max(1), columns.max(1)]);
    let shape = [experts, &[rows.div_ceil(block[0]), columns.div_ceil(block[1])]].concat();
    let without_ones = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
    let fits =
        matches!(factors.encoding, Ok(Encoding::Float(_))) && without_ones(&factors.shape) == without_ones(&shape);
    let scales = Some(Scales::Fp8 { factors: Box::new(factors), block });
    fits.then_some(Entry { encoding: Ok(Encoding::Float(Format::F32)), scales, ..weights })
}

/// Writes a row as GGUF's blocks. There a block's low nibbles are its first half; here neighbours share a byte.
pub(super) fn repack_mxfp4(nibbles: &[u8], scales: &[u8], out: &mut [u8]) {
    let blocks = nibbles.as_chunks::<MXFP4_BYTES>().0.iter().zip(scales);
    for ((nibbles, &scale), out) in blocks.zip(out.as_chunks_mut::<{ 1 + MXFP4_BYTES }>().0) {
        out[0] = scale;
        let (first_half, second_half) = nibbles.split_at(MXFP4_BYTES / 2);
        for ((out, first), second) in out[1..].as_chunks_mut().0.iter_mut().zip(first_half).zip(second_half) {
            *out = [first & 15 | second << 4, first >> 4 | second & 0xF0];
        }
    }
}

/// The value of each E4M3 code. It has no infinities, and only its largest code is NaN.
pub(super) fn e4m3_values() -> [f32; 256] {
    std::array::from_fn(|code| {
        let (exponent, mantissa) = ((code >> 3 & 15) as i32, (code & 7) as f32);
        let magnitude = match code & 0x7F {
            0x7F => f32::NAN,
            _ if exponent == 0 => mantissa / 512.0,
            _ => (8.0 + mantissa) * (1 << exponent) as f32 / 1024.0,
        };
        if code < 128 { magnitude } else { -magnitude }
    })
}
