//! Published models against `tests/fixtures/trained`. Those that the Hugging Face cache lacks are downloaded.

use rekindle_kernels::Format;
use rekindle_kernels::cpu::Cpu;
use rekindle_models::Checkpoint;
use serde::Deserialize;
use serde_json::Value;

use super::assert_tokenizes_the_passage;
use crate::fixture;
use crate::parity::{Case, Expected};

#[derive(Deserialize)]
struct Trained {
    model: String,
    parameters: usize,
    /// The tokens of each text in `inputs.json`.
    texts: Vec<Vec<u32>>,
    #[serde(flatten)]
    expected: Expected,
}

fn check(name: &str, formats: &[Format]) {
    let Trained { model, parameters, texts, expected } =
        fixture::read_json(&fixture::path(&format!("trained/{name}.json")));
    let case = Case { checkpoint: Checkpoint::open(&model, None).unwrap(), expected };
    assert_eq!(case.checkpoint.spec().parameters(), parameters);

    assert_tokenizes_the_passage(&case);
    let inputs: Value = fixture::read_json(&fixture::path("inputs.json"));
    let tokenizer = case.checkpoint.tokenizer().unwrap();
    for (text, tokens) in inputs["texts"].as_array().unwrap().iter().zip(texts) {
        assert_eq!(tokenizer.encode_text(text.as_str().unwrap()).unwrap(), tokens, "{text}");
    }

    for &format in formats {
        case.check(Cpu::new(format, Some(2)).unwrap());
    }
}

#[test]
fn granite_4_agrees() {
    check("granite-4.0-350m", &[Format::F32, Format::Bf16]);
}

#[test]
fn granite_3_with_experts_agrees() {
    check("granite-3.1-1b-a400m-instruct", &[Format::Bf16]);
}

#[test]
#[ignore = "downloads 6 GB, and needs as much memory"]
fn smollm3_agrees() {
    check("smollm3-3b", &[Format::Bf16]);
}
