//! Files that are cut, inconsistent, unsupported or mangled at random.

use std::env;

use rekindle_models::{Checkpoint, Result};

use super::FILES;
use super::file::{self, Parts, string};
use crate::fixture::{self, assert_says};

/// Does with the file all that a start does, and computes one token.
fn start(bytes: &[u8]) -> Result<()> {
    let checkpoint = file::open(bytes)?;
    checkpoint.tokenizer()?.encode_raw("Hello, wörld 123", true)?;
    checkpoint.chat_template()?;
    fixture::compute_one_token(&checkpoint)
}

#[track_caller]
pub fn refused(parts: Parts, words: &[&str]) {
    assert_says(start(&parts.bytes()).unwrap_err(), words);
}

fn qwen3() -> Parts {
    Parts::of("qwen3-Q4_K_M")
}

fn with_number(key: &str, number: u32) -> Parts {
    qwen3().set(key, 4, number.to_le_bytes())
}

fn with_tensor(name: &str, edit: impl FnOnce(&mut file::Stored)) -> Parts {
    let mut parts = qwen3();
    edit(parts.tensor(name));
    parts
}

fn list_of(strings: &[&[u8]]) -> Vec<u8> {
    let head = [&8u32.to_le_bytes()[..], &(strings.len() as u64).to_le_bytes()].concat();
    head.into_iter().chain(strings.iter().flat_map(string)).collect()
}

#[test]
fn a_file_that_is_cut_anywhere_says_so() {
    let whole = qwen3().bytes();
    start(&whole).unwrap();
    for length in (0..200).chain((200..whole.len()).step_by(997)).chain([whole.len() - 1]) {
        assert_says(start(&whole[..length]).unwrap_err(), &[".gguf is damaged", "it is cut", "download it again"]);
    }
}

#[test]
fn what_is_no_gguf_file_is_named() {
    assert_says(start(b"<!DOCTYPE html>").unwrap_err(), &["does not start as a GGUF file"]);
    assert_says(start(b"version https://git-lfs.github.com/spec/v1").unwrap_err(), &["Git LFS pointer"]);
    assert_says(start(b"GGUF\x01\0\0\0").unwrap_err(), &["GGUF version 1", "not supported"]);
    assert_says(start(b"GGUF\0\0\0\x03").unwrap_err(), &["big-endian"]);
    assert_says(Checkpoint::open("models/lost.gguf", None).unwrap_err(), &["models/lost.gguf", "GGUF file"]);
}

#[test]
fn counts_and_lengths_are_not_believed() {
    let huge = (1u64 << 60).to_le_bytes();
    for (at, what) in [(8, "tensors"), (16, "keys"), (24, "bytes in a name")] {
        let mut bytes = qwen3().bytes();
        bytes[at..at + 8].copy_from_slice(&huge);
        assert_says(start(&bytes).unwrap_err(), &["claims", what]);
    }
    refused(qwen3().set("a.text", 8, huge), &["it is cut"]);
    refused(qwen3().set("a.list", 9, [&[0; 4][..], &huge].concat()), &["claims", "a.list"]);
    refused(qwen3().set("a.list", 9, [&[9, 0, 0, 0][..], &1u64.to_le_bytes()].concat()), &["a.list", "type 9"]);
    refused(qwen3().set("a.text", 8, string(vec![b' '; 64 << 20])), &["longer than 64 MiB"]);
    let long = qwen3().set("tokenizer.ggml.tokens", 9, list_of(&[&[b'a'; 4096][..]; 512]));
    let all_control = [&5u32.to_le_bytes()[..], &512u64.to_le_bytes(), &3u32.to_le_bytes().repeat(512)].concat();
    refused(long.set("tokenizer.ggml.token_type", 9, all_control), &["added tokens", "512 KiB"]);
    refused(
        with_tensor("token_embd.weight", |tensor| tensor.shape = vec![1 << 30; 4]),
        &["token_embd.weight", "shape"],
    );
}

#[test]
fn unsupported_types_tokenizers_and_architectures_are_named() {
    for (kind, name) in [(18, "IQ3_XXS"), (40, "NVFP4"), (999, "type 999")] {
        refused(
            with_tensor("blk.1.attn_q.weight", |tensor| tensor.kind = kind),
            &[name, "blk.1.attn_q.weight", "use a Q4_K_M"],
        );
    }
    for (key, value) in [
        ("general.architecture", "gemma2"),
        ("general.type", "adapter"),
        ("tokenizer.ggml.model", "t5"),
        ("tokenizer.ggml.pre", "deepseek-coder"),
        ("qwen3.rope.scaling.type", "dynamic"),
    ] {
        refused(qwen3().set(key, 8, string(value)), &[key, value, "not supported"]);
    }
    for key in ["expert_count", "pooling_type", "rope.dimension_count", "rope.scale_linear", "attention.sliding_window"]
    {
        refused(with_number(&format!("qwen3.{key}"), 8), &[key, "not supported"]);
    }
    refused(qwen3().without("tokenizer.ggml.pre"), &["tokenizer without a name", "a newer conversion"]);
    refused(qwen3().set("qwen3.attention.causal", 7, [0]), &["attention.causal", "a causal model"]);
}

#[test]
fn a_file_that_contradicts_itself_is_refused_by_name() {
    for name in ["blk.1.ffn_up.weight", "qwen3.block_count", "tokenizer.ggml.tokens", "tokenizer.ggml.merges"] {
        refused(qwen3().without(name), &[name, "is damaged"]);
    }
    refused(with_number("qwen3.block_count", 1), &["blk.1.", "has no place"]);
    refused(with_number("qwen3.feed_forward_length", 32), &["blk.0.ffn_down.weight", "[256, 64], not [256, 32]"]);
    refused(with_number("qwen3.attention.head_count", 0), &["qwen3.attention.head_count is 0"]);
    refused(with_number("general.alignment", 0), &["general.alignment is 0"]);
    refused(with_number("tokenizer.ggml.eos_token_id", 512), &["eos_token_id is 512", "outside the vocabulary"]);
    refused(qwen3().set("qwen3.rope.freq_base", 6, f32::NAN.to_le_bytes()), &["rope.freq_base", "NaN"]);
    refused(qwen3().set("tokenizer.ggml.merges", 9, list_of(&[b"no such"])), &["the merge \"no such\""]);
    refused(qwen3().set("tokenizer.ggml.tokens", 9, list_of(&[&b"a"[..]; 512])), &["holds \"a\" twice"]);
    refused(qwen3().set("tokenizer.ggml.tokens", 9, list_of(&[&b"\xFF"[..]; 512])), &["tokens", "UTF-8"]);
    refused(
        with_tensor("blk.0.attn_q.weight", |tensor| tensor.shape = vec![128, 256]),
        &["blk.0.attn_q.weight", "Q4_K"],
    );
    refused(with_tensor("blk.0.attn_q.weight", |tensor| tensor.bytes.truncate(64)), &["overlaps"]);
    refused(with_tensor("blk.0.attn_q.weight", |tensor| tensor.name = "blk.1.attn_q.weight".into()), &["twice"]);
    let mut llama = Parts::of("llama-BF16");
    llama.tensor("rope_freqs.weight").bytes.fill(0);
    refused(llama, &["rope_freqs.weight", "32 positive numbers"]);
}

/// `REKINDLE_FUZZ_CASES` makes the run longer.
#[test]
fn a_mangled_header_starts_or_is_refused_in_one_line() {
    let cases = env::var("REKINDLE_FUZZ_CASES").map_or(1200, |cases| cases.parse().unwrap());
    let mut names = Vec::from(FILES.map(|(name, _)| name.to_owned()));
    names.extend(fixture::family_ggufs().map(|file| format!("families/{}", file.file_stem().unwrap().display())));
    let mut started = 0;
    for seed in 0..cases {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut parts = Parts::of(&names[seed as usize % names.len()]);
        let mangle = |rng: &mut fastrand::Rng, bytes: &mut [u8]| {
            let edge = [0, 1, 2, 32, 255, 256, 1 << 16, 1 << 31, u32::MAX.into(), 1 << 63, u64::MAX, rng.u64(..)];
            let at = if rng.bool() { 0 } else { rng.usize(..bytes.len()) };
            let value = rng.choice(edge).unwrap().to_le_bytes().into_iter().take(1 << rng.usize(..4));
            bytes[at..].iter_mut().zip(value).for_each(|(byte, new)| *byte = new);
        };
        // Random bytes mostly hit the long lists, so most edits choose a field.
        for _ in 0..rng.usize(..3) {
            let (key, tensor) = (rng.usize(..parts.keys.len()), rng.usize(..parts.tensors.len()));
            match rng.u8(..8) {
                0 => drop(parts.keys.remove(key)),
                1 => parts.keys[key].1 = rng.u32(..14),
                2 => parts.tensors[tensor].kind = rng.u32(..32),
                3 => {
                    parts.tensors[tensor].shape =
                        (0..rng.usize(..6)).map(|_| (1 << rng.u32(..10)) - rng.u64(..8) / 7).collect()
                }
                _ => mangle(rng, &mut parts.keys[key].2),
            }
        }
        let mut bytes = parts.bytes();
        if rng.bool() {
            mangle(rng, &mut bytes[rng.clone().usize(..parts.header().len() - 8)..][..8]);
        }
        match std::panic::catch_unwind(|| start(&bytes)).unwrap_or_else(|_| panic!("seed {seed} panicked")) {
            Ok(()) => started += 1,
            Err(error) => fixture::assert_says(error, &[]),
        }
    }
    assert!(started > cases / 10 && started < cases / 10 * 9, "{started} of {cases} started");
}
