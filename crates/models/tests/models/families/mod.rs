//! Every checkpoint in `tests/fixtures/families` and every file in `tests/fixtures/gguf/families`, against transformers.
//! `scripts/family_table.py` and `hybrid_table.py` list them, and a new one needs no change here.
//! `--nocapture` shows the measured errors.

pub mod bad_input;
mod configs;
mod fingerprints;
pub mod gguf;
mod trained;

use std::path::Path;

use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::cuda::Cuda;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::{Backend, Conversion, Format};
use serde_json::Value;

use crate::fixture::{self, Scratch};
use crate::parity::Case;

/// Products with quantized weights round their inputs, which these peaked models feel more than trained ones.
const QUANTIZED_MEAN_ERROR: f64 = 0.1;

fn checkpoints() -> impl Iterator<Item = Case> {
    fixture::list("families").into_iter().map(|folder| Case::in_folder(&folder))
}

pub fn checkpoints_and_gguf_files() -> impl Iterator<Item = Case> {
    checkpoints().chain(gguf::files())
}

fn copy_of(folder: &Path) -> Scratch {
    Scratch::of(&format!("families/{}", folder.file_name().unwrap().display()))
}

/// The text model's part of a `config.json`.
pub fn text_config(config: &mut Value) -> &mut Value {
    if config.get("text_config").is_some() { &mut config["text_config"] } else { config }
}

pub fn is_quantized(case: &Case) -> bool {
    case.checkpoint.storage(Format::F32).name != Format::F32.to_string()
}

/// With all its weights in f32.
pub fn widened(case: Case) -> Case {
    Case { checkpoint: case.checkpoint.converted(Conversion::Float(Format::F32)), ..case }
}

/// Checks `case` in f32 and in bf16. Quantized weights run as they are in bf16, and are widened for f32.
fn check<B: Backend>(case: Case, backend: impl Fn(Format) -> B) {
    if !is_quantized(&case) {
        case.check(backend(Format::F32));
        case.check(backend(Format::Bf16));
        return;
    }
    let mut half = backend(Format::Bf16);
    let errors = case.errors(&mut half, 0);
    let outcome = format!("{}, quantized, {}: {errors:?}", case.checkpoint.name(), half.describe());
    println!("{outcome}");
    assert!(errors.mean <= QUANTIZED_MEAN_ERROR, "{outcome}");

    widened(case).check(backend(Format::F32));
}

fn assert_tokenizes_the_passage(case: &Case) {
    let inputs: Value = fixture::read_json(&fixture::path("inputs.json"));
    let tokens = case.checkpoint.tokenizer().unwrap().encode_raw(inputs["passage"].as_str().unwrap(), true).unwrap();
    assert_eq!(tokens, case.expected.tokens, "{}", case.checkpoint.name());
}

#[test]
fn each_family_agrees_on_the_reference() {
    for case in checkpoints_and_gguf_files() {
        check(case, Reference::new);
    }
}

#[test]
fn each_family_agrees_on_every_cpu_path() {
    for isa in Isa::supported() {
        for case in checkpoints_and_gguf_files() {
            check(case, |format| Cpu::with_isa(isa, format, Some(2)).unwrap());
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn each_family_agrees_on_cuda() {
    for case in checkpoints_and_gguf_files() {
        check(case, |format| Cuda::new(0, format).unwrap());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn each_family_agrees_with_the_ampere_kernels() {
    for case in checkpoints_and_gguf_files() {
        check(case, |format| Cuda::with_ampere_kernels(0, format).unwrap());
    }
}

#[test]
fn each_family_has_the_tokens_of_transformers() {
    checkpoints_and_gguf_files().for_each(|case| assert_tokenizes_the_passage(&case));
}
