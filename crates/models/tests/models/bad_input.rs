//! Checkpoints that cannot be run each get one line that names the cause.

use std::fs;

use proptest::prelude::*;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::{Format, Limits};
use rekindle_models::{Checkpoint, Decoder, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::fixture::{self, Scratch, assert_says};

const WEIGHTS: &str = "model.safetensors";
const SHARD: &str = "model-00002-of-00003.safetensors";
const LIMITS: Limits = Limits { rows: 1, outputs: 1, context: 1 };

/// All that a start does.
fn start(copy: &Scratch) -> Result<()> {
    let checkpoint = copy.open()?;
    checkpoint.tokenizer()?;
    checkpoint.chat_template()?;
    Decoder::load(&mut Reference::new(Format::F32), &checkpoint, LIMITS).map(drop)
}

#[track_caller]
fn refused(copy: Scratch, parts: &[&str]) {
    assert_says(start(&copy).expect_err(parts[0]), parts);
}

/// Adds or replaces a tensor of llama's. `content` is given the embedding's bytes.
fn llama_with(name: &str, dtype: Dtype, shape: &[usize], content: impl Fn(&[u8]) -> Vec<u8>) -> Scratch {
    Scratch::of("llama").edit(WEIGHTS, |bytes| {
        let file = SafeTensors::deserialize(bytes).unwrap();
        let content = content(file.tensor("model.embed_tokens.weight").unwrap().data());
        let added = (name, TensorView::new(dtype, shape.to_vec(), &content).unwrap());
        *bytes = safetensors::serialize(file.iter().filter(|(other, _)| *other != name).chain([added]), None).unwrap();
    })
}

#[test]
fn a_path_that_is_no_model_folder_is_refused() {
    let file = fixture::path("llama/config.json");
    for model in ["", "llama", "./no/such", "/no/such", "a/b/c", "../b", "a b/c", file.to_str().unwrap()] {
        assert_says(Checkpoint::open(model, None).unwrap_err(), &["no folder", model, "owner/name"]);
    }
}

#[test]
fn other_architectures_and_unimplemented_options_are_refused_by_name() {
    let cases = [
        ("llama", json!({"model_type": "gemma2"}), "model_type = \"gemma2\""),
        ("llama", json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForSequenceClassification"),
        ("llama", json!({"hidden_act": "gelu"}), "hidden_act = \"gelu\""),
        ("llama", json!({"mlp_bias": true}), "mlp_bias = true"),
        ("llama", json!({"quantization_config": {"quant_method": "awq"}}), "quantization_config"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor = 0.5"),
        ("llama", json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "type = \"dynamic\""),
        ("qwen3", json!({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}), "rope_type = \"dynamic\""),
        ("qwen3", json!({"rope_parameters": {"mrope_section": [8, 12, 12]}}), "mrope_section"),
        ("qwen3", json!({"rope_parameters": {"sliding_attention": {"rope_theta": 10}}}), "sliding_attention"),
        ("qwen3", json!({"layer_types": ["full_attention", "linear_attention"]}), "layer_types"),
        ("llama", json!({"sliding_window": 64}), "sliding_window = 64"),
        ("llama", json!({"final_logit_softcapping": 30}), "final_logit_softcapping = 30"),
        ("families/gemma3_text", json!({"attn_logit_softcapping": 50}), "attn_logit_softcapping = 50"),
        ("families/gemma3_text", json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        ("families/gemma3_text", json!({"hidden_activation": "relu"}), "hidden_activation = \"relu\""),
        ("families/granitemoehybrid", json!({"layer_types": null}), "without any attention layer"),
        ("families/qwen3_moe-fp8", json!({"quantization_config": {"quant_method": "gptq"}}), "gptq"),
        ("qwen3", json!({"num_experts": 8}), "num_experts = 8"),
        ("llama", json!({"logit_scale": 0.5}), "logit_scale = 0.5"),
        ("mistral", json!({"llama_4_scaling": {"beta": 0.1}}), "llama_4_scaling"),
    ];
    for (family, fields, cause) in cases {
        refused(Scratch::of(family).set("config.json", fields), &[cause, "is not supported; use "]);
    }
}

#[test]
fn weights_that_are_stored_rotated_are_refused() {
    let copy = Scratch::of("qwen3").edit("hadamard_packing.json", |bytes| bytes.extend(b"{}"));
    refused(copy, &["hadamard_packing.json", "is not supported"]);
}

#[test]
fn options_that_change_nothing_are_accepted() {
    let cases = [
        ("qwen2", json!({"use_sliding_window": false, "sliding_window": 64, "max_window_layers": 1})),
        ("mistral", json!({"sliding_window": 2048, "rope_scaling": null, "partial_rotary_factor": 1})),
        ("llama", json!({"rope_interleaved": false, "num_experts": 0, "quantization_config": null, "new_key": 1})),
    ];
    for (family, fields) in cases {
        let edited = Scratch::of(family).set("config.json", fields).open().unwrap();
        assert_eq!(edited.spec(), fixture::open(family).spec());
    }
}

#[test]
fn impossible_values_are_refused_by_name() {
    let cases = [
        (json!({"hidden_size": null}), "hidden_size is missing"),
        (json!({"hidden_size": "64"}), "hidden_size: invalid type"),
        (json!({"num_attention_heads": 0}), "num_attention_heads is 0"),
        (json!({"num_hidden_layers": u64::MAX}), "num_hidden_layers is 18446744073709551615"),
        (json!({"num_key_value_heads": 3}), "not a multiple of num_key_value_heads"),
        (json!({"head_dim": 63}), "must be even"),
        (json!({"rms_norm_eps": -1}), "rms_norm_eps is -1"),
        (json!({"rope_theta": 1e60}), "rope_theta is inf"),
        (json!({"rope_scaling": {"rope_type": "llama3"}}), "factor is missing"),
    ];
    for (fields, cause) in cases {
        refused(Scratch::of("llama").set("config.json", fields), &[cause, "config.json is damaged"]);
    }
}

#[test]
fn files_that_do_not_belong_together_are_refused() {
    let cases = [
        ("config.json", json!({"num_hidden_layers": 3}), "model.layers.2.input_layernorm.weight is missing"),
        ("config.json", json!({"num_hidden_layers": 1}), "model.layers.1.input_layernorm.weight has no place"),
        ("config.json", json!({"vocab_size": 600}), "has the shape [512, 64], not [600, 64]"),
        ("config.json", json!({"attention_bias": false}), "bias has no place"),
        ("config.json", json!({"tie_word_embeddings": false}), "lm_head.weight is missing"),
        ("generation_config.json", json!({"eos_token_id": 512}), "eos_token_id 512 is outside"),
    ];
    for (file, fields, cause) in cases {
        refused(Scratch::of("llama").set(file, fields), &[cause, "does not match its config.json"]);
    }
    let larger = Scratch::of("llama").edit_json("tokenizer.json", |file| {
        let mut token = file["added_tokens"][0].clone();
        (token["id"], token["content"]) = (json!(512), json!("<|more|>"));
        file["added_tokens"].as_array_mut().unwrap().push(token);
    });
    refused(larger, &["tokenizer.json has 513 tokens, but vocab_size is 512"]);
    let first_shard = fs::read(fixture::path("qwen2/model-00001-of-00003.safetensors")).unwrap();
    refused(Scratch::of("qwen2").edit(SHARD, |bytes| *bytes = first_shard), &["is in two files"]);
}

#[test]
fn missing_files_are_named() {
    for (family, file) in [("llama", "config.json"), ("llama", "tokenizer.json"), ("llama", WEIGHTS), ("qwen2", SHARD)]
    {
        refused(Scratch::of(family).without(file), &[&format!("has no {file}")]);
    }
}

#[test]
fn cut_files_are_named() {
    let texts = ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"];
    for file in texts.into_iter().chain(["model.safetensors.index.json", SHARD]) {
        let length = fs::metadata(fixture::path("qwen2").join(file)).unwrap().len() as usize;
        for kept in [0, 5, 20, length / 2, length - 3] {
            refused(Scratch::of("qwen2").edit(file, |bytes| bytes.truncate(kept)), &[file, "damaged", "download it"]);
        }
    }
    let inside_decoder =
        |bytes: &mut Vec<u8>| bytes.truncate(str::from_utf8(bytes).unwrap().find("\"decoder\"").unwrap() + 15);
    refused(Scratch::of("llama").edit("tokenizer.json", inside_decoder), &["tokenizer.json is damaged"]);
    let pointer = b"version https://git-lfs.github.com/spec/v1\n";
    refused(Scratch::of("llama").edit(WEIGHTS, |bytes| *bytes = pointer.into()), &["Git LFS pointer"]);
    refused(Scratch::of("qwen3").edit("chat_template.jinja", Vec::clear), &["chat template", "empty"]);
}

#[test]
fn weights_that_are_cut_after_opening_are_refused() {
    let copy = Scratch::of("llama");
    let checkpoint = copy.open().unwrap();
    let _copy = copy.edit(WEIGHTS, |bytes| bytes.truncate(9000));
    let loaded = Decoder::load(&mut Reference::new(Format::F32), &checkpoint, LIMITS);
    assert_says(loaded.err().unwrap(), &[WEIGHTS, "changed while"]);
    assert_says(checkpoint.fingerprint(None).unwrap_err(), &[WEIGHTS, "changed while"]);
}

#[test]
fn a_shard_outside_the_folder_is_refused() {
    let index = json!({"weight_map": {"a": "../model.safetensors"}});
    refused(Scratch::of("qwen2").set("model.safetensors.index.json", index), &["not a file in the model's own folder"]);
}

#[test]
fn integer_weights_are_refused() {
    let copy = llama_with("model.norm.weight", Dtype::I8, &[64], |_| vec![1; 64]);
    refused(copy, &["the format I8 of the tensor model.norm.weight is not supported"]);
}

#[test]
fn a_stored_head_is_tied_only_if_it_equals_the_embedding() {
    let is_tied = |content: fn(&[u8]) -> Vec<u8>| {
        llama_with("lm_head.weight", Dtype::BF16, &[512, 64], content).open().unwrap().spec().head.tied
    };
    assert!(is_tied(<[u8]>::to_vec));
    assert!(!is_tied(|embedding| vec![0; embedding.len()]));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    #[test]
    fn a_changed_byte_gives_a_model_or_one_line(
        file in prop::sample::select(&["config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS]),
        place in 0..3000usize,
        byte in prop::sample::select(&b"0139-.\"{}[,e \xff"[..]),
    ) {
        let copy = Scratch::of("llama").edit(file, |bytes| {
            let place = place % bytes.len();
            bytes[place] = byte;
        });
        if let Err(error) = start(&copy) {
            assert_says(error, &["; "]);
        }
    }
}
