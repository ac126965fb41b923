//! Files that llama.cpp's converter writes with other options, and metadata that changes what a model computes.

use std::collections::BTreeSet;

use rekindle_kernels::Format;
use rekindle_kernels::reference::Reference;
use serde_json::json;

use super::file::{Parts, Stored, string};
use crate::fixture::{self, assert_says};
use crate::parity::Case;

/// Stacks each layer's queries, keys and values as `--fuse-qkv` does. Their sizes need no padding.
fn fused(name: &str, kinds: &[&str]) -> Parts {
    let mut parts = Parts::of(name);
    for (layer, kind) in (0..2).flat_map(|layer| kinds.iter().map(move |kind| (layer, kind))) {
        let mut whole = parts.tensor(&format!("blk.{layer}.attn_q.{kind}")).clone();
        parts = parts.without(&whole.name);
        for part in ["k", "v"] {
            let Stored { name, shape, bytes, .. } = parts.tensor(&format!("blk.{layer}.attn_{part}.{kind}")).clone();
            *whole.shape.last_mut().unwrap() += shape.last().unwrap();
            whole.bytes.extend(bytes);
            parts = parts.without(&name);
        }
        parts.tensors.push(Stored { name: format!("blk.{layer}.attn_qkv.{kind}"), ..whole });
    }
    parts
}

#[test]
fn fused_queries_keys_and_values_compute_what_transformers_does() {
    for (name, kinds, expected) in [
        ("llama-BF16", &["weight", "bias"][..], "llama/expected.json"),
        ("mistral-F32", &["weight"], "mistral/expected.json"),
        ("qwen2-Q4_0", &["weight", "bias"], "gguf/qwen2-Q4_0.json"),
        ("qwen2-Q4_0", &["weight"], "gguf/qwen2-Q4_0.json"),
    ] {
        let (checkpoint, expected) = (fused(name, kinds).open().unwrap(), fixture::read_json(&fixture::path(expected)));
        Case { checkpoint, expected }.check(Reference::new(Format::F32));
    }
    let mut short = fused("mistral-F32", &["weight"]);
    short.tensor("blk.1.attn_qkv.weight").shape[1] -= 1;
    assert_says(short.open().unwrap_err(), &["blk.1.attn_qkv.weight", "[319, 32], not [320, 32]"]);
}

#[test]
fn metadata_that_changes_the_computation_is_refused_by_name() {
    let (one, half) = (1u32.to_le_bytes().to_vec(), 0.5f32.to_le_bytes().to_vec());
    let list = [&4u32.to_le_bytes()[..], &2u64.to_le_bytes(), &[1, 0, 0, 0, 0, 0, 0, 0]].concat();
    for (key, kind, value) in [
        ("prism.hadamard.version", 4, one.clone()),
        ("prism.hadamard.sign_values", 9, list.clone()),
        ("qwen3.rope.scaling.attn_factor", 6, half.clone()),
        ("qwen3.attention.scale", 6, half.clone()),
        ("qwen3.logit_scale", 6, half.clone()),
        ("qwen3.final_logit_softcapping", 6, half),
        ("qwen3.nextn_predict_layers", 4, one.clone()),
        ("qwen3.not_invented_yet", 4, one),
        ("qwen3.attention.rope_pattern", 9, list),
        ("qwen3.hidden_activation", 8, string("gelu")),
        ("tokenizer.ggml.normalizer.lowercase", 7, vec![1]),
        ("tokenizer.ggml.metaspace.prepend_scheme", 8, string("first")),
    ] {
        assert_says(Parts::of("qwen3-Q4_K_M").set(key, kind, value).open().expect_err(key), &[key, "not supported"]);
    }
}

#[test]
fn settings_of_window_layers_that_the_family_would_ignore_are_refused() {
    let (gemma4, gpt_oss) = (|| Parts::of("families/gemma4"), || Parts::of("families/gpt_oss"));
    for (key, size) in [("gemma4.rope.dimension_count_swa", 32u32), ("gemma4.rope.dimension_count", 64)] {
        assert_says(gemma4().set(key, 4, size.to_le_bytes()).open().unwrap_err(), &[key, "not supported"]);
    }
    assert_says(gemma4().without("rope_freqs.weight").open().unwrap_err(), &["without the tensor rope_freqs.weight"]);
    let with_theta = |theta: f32| gpt_oss().set("gpt-oss.rope.freq_base_swa", 6, theta.to_le_bytes()).open();
    assert_eq!(with_theta(150_000.0).unwrap().spec(), gpt_oss().open().unwrap().spec());
    assert_says(with_theta(10_000.0).unwrap_err(), &["freq_base_swa", "not supported"]);
}

#[test]
fn metadata_that_changes_nothing_is_accepted() {
    let parts = Parts::of("qwen3-Q4_K_M")
        .set("qwen3.rope.scaling.attn_factor", 6, 1f32.to_le_bytes())
        .set("qwen3.attention.scale", 6, 0.125f32.to_le_bytes())
        .set("qwen3.nextn_predict_layers", 4, 0u32.to_le_bytes())
        .set("qwen3.expert_used_count", 4, 2u32.to_le_bytes())
        .set("qwen3.rope.scaling.original_context_length", 4, 64u32.to_le_bytes())
        .set("qwen3.rope.scaling.type", 8, string("none"))
        .set("qwen3.rope.scaling.factor", 6, 4f32.to_le_bytes())
        .set("qwen3.use_parallel_residual", 7, [1])
        .set(
            "qwen3.rope.dimension_sections",
            9,
            [&5u32.to_le_bytes()[..], &1u64.to_le_bytes(), &[32, 0, 0, 0]].concat(),
        )
        .set("qwen3.rope.scaling.low_freq_factor", 6, 1f32.to_le_bytes())
        .set("qwen3.rope.scaling.high_freq_factor", 6, 4f32.to_le_bytes())
        .set("quantize.imatrix.file", 8, string("imatrix.dat"))
        .set("publisher.quantized_by", 8, string("someone"));
    assert_eq!(parts.open().unwrap().spec(), super::open("qwen3-Q4_K_M").spec());
}

#[test]
fn a_tensor_that_the_decoder_would_ignore_is_unsupported_not_damage() {
    for name in ["blk.0.ffn_down.bias", "blk.0.attn_q.scale", "output.bias", "cls.output.weight"] {
        let mut parts = Parts::of("qwen3-Q4_K_M");
        let extra = Stored { name: name.into(), ..parts.tensor("output_norm.weight").clone() };
        parts.tensors.push(extra);
        assert_says(parts.open().unwrap_err(), &[name, "not supported"]);
    }
}

fn encode(parts: Parts, text: &str) -> Vec<u32> {
    parts.open().unwrap().tokenizer().unwrap().encode_raw(text, true).unwrap()
}

#[test]
fn llama_cpp_s_other_names_for_a_pre_tokenizer_give_the_same_tokens() {
    // These families cut `aB` and `12` differently, and only some take a word that no merge makes.
    let parts = || respelled(&[("!", "aB"), ("#", "12"), ("$", "qz")]);
    let tokens = |name| encode(parts().set("tokenizer.ggml.pre", 8, string(name)), "aB\n12\nqz\nthe keeper's lamp");
    for (alias, name) in [("pixtral", "tekken"), ("falcon3", "llama-bpe"), ("megrez", "qwen2"), ("refact", "smollm")] {
        assert_eq!(tokens(alias), tokens(name), "{alias}");
    }
    assert_eq!(BTreeSet::from(["pixtral", "falcon3", "megrez"].map(tokens)).len(), 3);
}

#[test]
fn a_file_may_ask_for_nfc_and_for_a_closing_eos() {
    let llama = || Parts::of("llama-BF16");
    let (composed, decomposed) = (encode(llama(), "caf\u{e9}"), "cafe\u{301}");
    assert_ne!(encode(llama(), decomposed), composed);
    assert_eq!(encode(llama().set("tokenizer.ggml.normalizer.nfc", 7, [1]), decomposed), composed);
    let closed = encode(llama().set("tokenizer.ggml.add_eos_token", 7, [1]), "caf\u{e9}");
    assert_eq!(closed, [composed, vec![510]].concat());
}

#[test]
fn the_leading_tokens_leave_out_a_closing_eos() {
    for (name, count) in [("llama-BF16", 1), ("qwen3-Q4_K_M", 0)] {
        let opening = encode(Parts::of(name), "");
        assert_eq!(opening.len(), count);
        let closing = Parts::of(name).set("tokenizer.ggml.add_eos_token", 7, [1]).open().unwrap();
        assert_eq!(closing.tokenizer().unwrap().leading_tokens().unwrap(), opening);
    }
}

/// The Qwen3 file, with other spellings for some of its tokens.
fn respelled(changes: &[(&str, &str)]) -> Parts {
    let mut parts = Parts::of("qwen3-Q4_K_M");
    let tokens = &mut parts.keys.iter_mut().find(|(key, ..)| key == "tokenizer.ggml.tokens").unwrap().2;
    for (old, new) in changes.iter().map(|(old, new)| (string(old), string(new))) {
        let start = tokens.windows(old.len()).position(|window| window == old).unwrap();
        tokens.splice(start..start + old.len(), new);
    }
    parts
}

#[test]
fn a_reply_stops_where_llama_cpp_ends_generation() {
    let stops = |parts: Parts| json!(parts.open().unwrap().stop_tokens());
    let infill = [
        ("<tool_call>", "<|fim_pad|>"),
        ("</tool_call>", "<|repo_name|>"),
        ("<tool_response>", "<|file_sep|>"),
        ("</tool_response>", "<|fim_middle|>"),
    ];
    assert_eq!(stops(respelled(&infill)), json!([496, 498, 499, 500, 501]));
    let by_id = respelled(&infill).set("tokenizer.ggml.fim_sep_token_id", 4, 503u32.to_le_bytes());
    assert_eq!(stops(by_id), json!([496, 498, 499, 500, 503]));
    let turns = [("<think>", "<｜end▁of▁sentence｜>"), ("</think>", "<|end|>"), ("!", "</s>")];
    assert_eq!(stops(respelled(&turns)), json!([496, 498, 503, 504]));
    assert_eq!(stops(respelled(&[("<think>", "<|return|>"), ("</think>", "<|end|>")])), json!([496, 498, 503]));
}
