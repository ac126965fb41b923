//! The families as llama.cpp's converter and quantizer write them.

use std::path::Path;

use rekindle_kernels::Format;
use rekindle_kernels::reference::Reference;

use crate::fixture;
use crate::gguf::file::{Parts, Stored};
use crate::parity::{Case, Expected};

/// A quantized file has an expectation of its own. The others have the weights of the checkpoint of their name.
fn expected(file: &Path) -> Expected {
    let own = file.with_extension("json");
    let checkpoint = fixture::path("families").join(file.file_stem().unwrap());
    fixture::read_json(&if own.exists() { own } else { checkpoint.join("expected.json") })
}

pub fn files() -> impl Iterator<Item = Case> {
    fixture::family_ggufs()
        .map(|file| Case { checkpoint: fixture::open_folder(&file).unwrap(), expected: expected(&file) })
}

/// The file `name` after an `edit`, with the expectation from before it.
pub fn edited(name: &str, edit: impl FnOnce(Parts) -> Parts) -> Case {
    let checkpoint = edit(Parts::of(&format!("families/{name}"))).open().unwrap();
    let expected = expected(&fixture::path(&format!("gguf/families/{name}.gguf")));
    Case { checkpoint, expected }
}

/// Checks the file `name` after an `edit` that does not change what it computes.
pub fn check_edited(name: &str, edit: impl FnOnce(Parts) -> Parts) {
    edited(name, edit).check(Reference::new(Format::F32));
}

/// Most published files are older than these keys.
#[test]
fn files_from_older_converters_compute_the_same() {
    let yarn = ["yarn_truncate", "yarn_beta_fast", "yarn_beta_slow"].map(|key| format!("gpt-oss.rope.scaling.{key}"));
    for (name, newer_keys) in [
        ("smollm3", vec!["smollm3.attention.rope_pattern"]),
        ("gemma3", vec!["gemma3.rope.freq_base_swa"]),
        ("gpt_oss", yarn.iter().map(String::as_str).collect()),
    ] {
        check_edited(name, |parts| {
            let count = parts.keys.len();
            let older = newer_keys.iter().fold(parts, |parts, key| parts.without(key));
            assert_eq!(older.keys.len(), count - newer_keys.len());
            older
        });
    }
}

/// The files of Qwen3-Coder have this key.
#[test]
fn a_shared_expert_of_no_width_is_none() {
    check_edited("qwen3_moe", |parts| parts.set("qwen3moe.expert_shared_feed_forward_length", 4, 0u32.to_le_bytes()));
}

/// llama.cpp reads Gemma 4's experts in either form.
#[test]
fn the_gates_of_experts_may_be_stored_apart() {
    check_edited("gemma4-experts", |mut parts| {
        for layer in 0..2 {
            let fused = parts.tensor(&format!("blk.{layer}.ffn_gate_up_exps.weight")).clone();
            parts = parts.without(&fused.name);
            let (columns, rows, experts) = (fused.shape[0], fused.shape[1] / 2, fused.shape[2]);
            for (half, name) in ["gate", "up"].into_iter().enumerate() {
                let matrices = fused.bytes.chunks(fused.bytes.len() / (2 * experts as usize));
                parts.tensors.push(Stored {
                    name: format!("blk.{layer}.ffn_{name}_exps.weight"),
                    shape: vec![columns, rows, experts],
                    kind: fused.kind,
                    bytes: matrices.skip(half).step_by(2).flatten().copied().collect(),
                });
            }
        }
        parts
    });
}
