//! Files from llama.cpp's converter and quantizer (see `scripts/make_gguf_fixtures.py`), and converted weights.

pub mod bad_input;
pub mod file;
mod ollama;
mod variants;
mod vocabularies;

use std::collections::BTreeSet;
use std::fs;

use file::Parts;
use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::cuda::Cuda;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::{Conversion, Encoding, Format, Quant, Tensor};
use rekindle_models::Checkpoint;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::fixture::{self, assert_says};
use crate::parity::Case;
use crate::templates::assert_renders_as_expected;

/// Each file, and the checkpoint whose tokenizer it has.
const FILES: [(&str, &str); 4] =
    [("llama-BF16", "llama"), ("mistral-F32", "mistral"), ("qwen2-Q4_0", "qwen2"), ("qwen3-Q4_K_M", "qwen3")];

fn open(name: &str) -> Checkpoint {
    fixture::open(&format!("gguf/{name}.gguf"))
}

/// `checkpoint`, with what transformers computes from the weights of a quantized file.
fn case(checkpoint: Checkpoint, name: &str) -> Case {
    Case { checkpoint, expected: fixture::read_json(&fixture::path(&format!("gguf/{name}.json"))) }
}

fn quantized_cases() -> [Case; 2] {
    ["qwen2-Q4_0", "qwen3-Q4_K_M"].map(|name| case(open(name), name))
}

fn dequantized_bits(quant: Quant, bytes: &Value) -> Vec<u32> {
    let bytes: Vec<u8> = serde_json::from_value(bytes.clone()).unwrap();
    let columns = bytes.len() / quant.group_bytes() * quant.group();
    Tensor { encoding: Encoding::Quantized(quant), rows: 1, columns, bytes: &bytes }
        .values()
        .map(f32::to_bits)
        .collect()
}

#[test]
fn every_block_type_has_the_bits_that_the_gguf_package_reads() {
    let blocks: Value = fixture::read_json(&fixture::path("gguf/blocks.json"));
    for quant in Quant::ALL {
        let expected = &blocks[quant.to_string()];
        assert_eq!(json!(dequantized_bits(quant, &expected["bytes"])), expected["bits"], "{quant}");
    }
    // Every exponent, and every point of the grid.
    for quant in [Quant::MXFP4, Quant::IQ3_S] {
        let expected = &blocks[quant.to_string()]["sweep"];
        let bytes = Vec::from_iter(dequantized_bits(quant, &expected["bytes"]).into_iter().flat_map(u32::to_le_bytes));
        let hash = String::from_iter(Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")));
        assert_eq!(hash, expected["sha256"], "{quant}");
    }
}

#[test]
fn the_files_hold_every_type() {
    let kinds = FILES.iter().flat_map(|(name, _)| Parts::of(name).tensors).map(|tensor| tensor.kind);
    assert_eq!(BTreeSet::from_iter(kinds), [0, 1, 2, 3, 6, 7, 8, 12, 13, 14, 30].into());
}

#[test]
fn a_float_matrix_among_quantized_ones_leaves_the_kv_in_bf16() {
    let mut parts = Parts::of("qwen3-Q4_K_M");
    let down = parts.tensor("blk.0.ffn_down.weight");
    (down.kind, down.bytes) = (0, vec![0; 4 * down.shape.iter().product::<u64>() as usize]);
    assert_eq!(parts.open().unwrap().stored_format(), Format::Bf16);
}

#[test]
fn a_float_file_computes_what_its_checkpoint_does() {
    for (name, family) in &FILES[..2] {
        let expected = fixture::read_json(&fixture::path(family).join("expected.json"));
        Case { checkpoint: open(name), expected }.check(Cpu::new(Format::F32, Some(2)).unwrap());
    }
}

#[test]
fn a_quantized_file_computes_what_transformers_does_from_its_weights() {
    for case in quantized_cases() {
        case.check(Reference::new(Format::F32));
        for isa in Isa::supported() {
            // The inputs of products are rounded to 8 bits, which these peaked models feel more than trained ones.
            let errors = case.errors(&mut Cpu::with_isa(isa, Format::Bf16, Some(2)).unwrap(), 0);
            println!("{}, {isa}: {errors:?}", case.checkpoint.name());
            assert!(errors.mean < 0.1, "{isa}: {errors:?}");
        }
        let widened = Case { checkpoint: case.checkpoint.converted(Conversion::Float(Format::F32)), ..case };
        widened.check(Cpu::new(Format::F32, Some(2)).unwrap());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_quantized_file_computes_the_same_on_a_gpu() {
    for case in quantized_cases() {
        let errors = case.errors(&mut Cuda::new(0, Format::Bf16).unwrap(), 0);
        assert!(errors.mean < 0.1, "{}: {errors:?}", case.checkpoint.name());
    }
}

#[test]
fn smollm2_stays_close_to_transformers_in_q8_and_q4() {
    for (conversion, bound) in [(Conversion::Q8, 0.12), (Conversion::Q4, 0.7)] {
        let case = Case::smollm2();
        let case = Case { checkpoint: case.checkpoint.converted(conversion), ..case };
        let errors = case.errors(&mut Cpu::new(Format::Bf16, Some(2)).unwrap(), 0);
        println!("{conversion}: {errors:?}");
        assert!(errors.mean < bound, "{conversion}: {errors:?}");
    }
}

#[test]
fn tokens_templates_and_stops_are_those_of_the_checkpoint() {
    let inputs: Value = fixture::read_json(&fixture::path("inputs.json"));
    for (name, family) in FILES {
        let (file, folder) = (open(name), fixture::open(family));
        let expected: Value = fixture::read_json(&fixture::path(family).join("expected.json"));
        let (tokenizer, original) = (file.tokenizer().unwrap(), folder.tokenizer().unwrap());
        assert_eq!(json!(tokenizer.encode_raw(inputs["passage"].as_str().unwrap(), true).unwrap()), expected["tokens"]);
        for (index, text) in inputs["texts"].as_array().unwrap().iter().enumerate() {
            let ids = tokenizer.encode_text(text.as_str().unwrap()).unwrap();
            assert_eq!(json!(ids), expected["texts"][index], "{name}: {text}");
            assert_eq!(tokenizer.decode(&ids, true), original.decode(&ids, true));
        }
        for id in 0..file.spec().vocab_size as u32 {
            let [found, expected] = [&tokenizer, &original].map(|one| (one.token_bytes(id), one.is_special(id)));
            assert_eq!(found, expected, "{name}: token {id}");
        }
        assert_renders_as_expected(&file, &expected);
        assert_eq!(BTreeSet::from_iter(file.stop_tokens()), BTreeSet::from_iter(folder.stop_tokens()), "{name}");
    }
}

#[test]
fn matrices_of_one_input_may_differ_in_type() {
    let mut parts = Parts::of("qwen2-Q4_0");
    for name in ["blk.0.attn_v.weight", "blk.1.ffn_up.weight"] {
        let stored = parts.tensor(name);
        let (columns, rows) = (stored.shape[0] as usize, stored.shape[1] as usize);
        let values =
            Tensor { encoding: Encoding::Quantized(Quant::Q4_0), rows, columns, bytes: &stored.bytes }.values();
        (stored.kind, stored.bytes) = (0, values.flat_map(f32::to_le_bytes).collect());
    }
    let errors = case(parts.open().unwrap(), "qwen2-Q4_0").errors(&mut Cpu::new(Format::Bf16, Some(2)).unwrap(), 0);
    assert!(errors.mean < 0.1, "{errors:?}");
}

#[test]
fn a_split_file_opens_by_any_part_and_a_missing_part_is_named() {
    let folder = TempDir::new().unwrap();
    let path = |part: u16| folder.path().join(format!("m-0000{}-of-00002.gguf", part + 1));
    for (part, bytes) in (0..).zip(Parts::of("qwen2-Q4_0").split()) {
        fs::write(path(part), bytes).unwrap();
    }
    for part in 0..2 {
        case(fixture::open_folder(&path(part)).unwrap(), "qwen2-Q4_0").check(Reference::new(Format::F32));
    }
    fs::remove_file(path(1)).unwrap();
    assert_says(fixture::open_folder(&path(0)).unwrap_err(), &["could not read", "m-00002-of-00002.gguf"]);
    fs::rename(path(0), folder.path().join("renamed")).unwrap();
    assert_says(fixture::open_folder(&folder.path().join("renamed")).unwrap_err(), &["part 1 of 2", "its name"]);
}

#[test]
fn a_conversion_is_part_of_the_fingerprint_if_it_changes_the_weights() {
    let conversions = [Conversion::Float(Format::F32), Conversion::Q8, Conversion::Q4];
    for (name, distinct) in [("llama", 3), ("gguf/qwen2-Q4_0.gguf", 4)] {
        let converted = conversions.map(|conversion| fixture::open(name).converted(conversion));
        let fingerprints = converted.into_iter().chain([fixture::open(name)]).map(|one| one.fingerprint(None).unwrap());
        assert_eq!(BTreeSet::from_iter(fingerprints).len(), distinct, "{name}");
    }
}

#[test]
fn storage_counts_each_tensor_in_the_type_that_it_is_loaded_in() {
    // The layers have 147,456 weights in matrices, the tied embedding has 32,768, and vectors have 1,472.
    let storage = |conversion| fixture::open("llama").converted(conversion).storage(Format::Bf16);
    for (conversion, products) in [(Conversion::Q8, 180_224 / 32 * 34), (Conversion::Q4, 4608 * 18 + 1024 * 34)] {
        let storage = storage(conversion);
        assert_eq!(
            (storage.name, storage.product_bytes, storage.bytes),
            (conversion.to_string(), products, products + 2 * 1472)
        );
    }
    assert_eq!(open("qwen3-Q4_K_M").storage(Format::Bf16).name, "Q4_K_M");
    assert_eq!(open("qwen3-Q4_K_M").converted(Conversion::Float(Format::F16)).storage(Format::F16).name, "f16");
}
