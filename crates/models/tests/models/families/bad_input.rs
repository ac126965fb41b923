//! Wrappers, scales and settings that cannot be run each get one line that names the cause.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rekindle_models::Result;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use super::{copy_of, text_config};
use crate::fixture::{self, Scratch, assert_says};

fn start(copy: &Scratch) -> Result<()> {
    fixture::compute_one_token(&copy.open()?)
}

#[track_caller]
pub fn refused(copy: Scratch, parts: &[&str]) {
    assert_says(start(&copy).expect_err(parts[0]), parts);
}

pub fn with_config(family: &str, edit: impl FnOnce(&mut Value)) -> Scratch {
    Scratch::of(&format!("families/{family}")).edit_json("config.json", edit)
}

/// Leaves out the tensor `name`, or gives it another format and shape, and zeros.
pub fn with_tensor(family: &str, name: &str, replacement: Option<(Dtype, &[usize])>) -> Scratch {
    Scratch::of(&format!("families/{family}")).edit("model.safetensors", |bytes| {
        let file = SafeTensors::deserialize(bytes).unwrap();
        let size = replacement.map_or(0, |(dtype, shape)| shape.iter().product::<usize>() * dtype.bitsize() / 8);
        let zeros = vec![0; size];
        let added = replacement.map(|(dtype, shape)| (name, TensorView::new(dtype, shape.to_vec(), &zeros).unwrap()));
        *bytes = safetensors::serialize(file.iter().filter(|(other, _)| *other != name).chain(added), None).unwrap();
    })
}

#[test]
fn scales_that_are_missing_or_do_not_fit_are_refused() {
    let (query, experts) = ("model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.experts.down_proj");
    let (block_scales, mxfp4_scales) = (format!("{query}_scale_inv"), format!("{experts}_scales"));
    let (matrix_scale, blocks) = (format!("language_model.{block_scales}"), format!("{experts}_blocks"));
    let cases: [(_, _, _, Option<(_, &[usize])>); 9] = [
        ("qwen3_moe-fp8", query, &block_scales, None),
        ("qwen3_moe-fp8", query, &block_scales, Some((Dtype::F32, &[2, 1]))),
        ("qwen3_moe-fp8", query, &block_scales, Some((Dtype::U8, &[2, 2]))),
        ("ministral3-fp8", query, &matrix_scale, None),
        ("ministral3-fp8", query, &matrix_scale, Some((Dtype::BF16, &[256, 1]))),
        ("gpt_oss-mxfp4", experts, &mxfp4_scales, None),
        ("gpt_oss-mxfp4", experts, &mxfp4_scales, Some((Dtype::U8, &[6, 3, 64]))),
        ("gpt_oss-mxfp4", experts, &mxfp4_scales, Some((Dtype::BF16, &[6, 64, 3]))),
        ("gpt_oss-mxfp4", experts, &blocks, Some((Dtype::U8, &[6, 64, 48]))),
    ];
    for (family, matrix, edited, replacement) in cases {
        refused(with_tensor(family, edited, replacement), &[matrix, "has no scales that fit it"]);
    }
}

#[test]
fn quantized_weights_need_the_config_that_describes_them() {
    let fp8_with = |key: &str, value| with_config("qwen3_moe-fp8", |config| config["quantization_config"][key] = value);
    refused(fp8_with("weight_block_size", json!([64, 64])), &["has no scales that fit it"]);
    refused(fp8_with("weight_block_size", json!([0, 128])), &["weight_block_size holds a zero"]);
    refused(fp8_with("fmt", json!("e5m2")), &["fmt", "e5m2", "is not supported"]);
    refused(fp8_with("quant_method", json!("mxfp4")), &["F8_E4M3", "is not supported"]);
    for (family, format) in [("ministral3-fp8", "F8_E4M3"), ("gpt_oss-mxfp4", "U8")] {
        refused(with_config(family, |config| config["quantization_config"] = Value::Null), &[format]);
    }
}

#[test]
fn a_wrapper_must_hold_a_text_model_of_its_family() {
    refused(with_config("gemma3", |config| config["text_config"] = Value::Null), &["text_config is missing"]);
    refused(with_config("gemma4", |config| config["text_config"] = json!([])), &["text_config"]);
    for (family, inner) in [("mistral3", "mistral4"), ("gemma3", "gemma4_text"), ("gemma4", "llama")] {
        let copy = with_config(family, |config| config["text_config"]["model_type"] = json!(inner));
        refused(copy, &[inner, "is not supported"]);
    }
    let classifier = "Gemma3ForSequenceClassification";
    refused(with_config("gemma3", |config| config["architectures"] = json!([classifier])), &[classifier]);
}

#[test]
fn a_wrapper_s_text_settings_and_tensors_are_checked() {
    for (family, key, value) in [
        ("gemma4", "use_bidirectional_attention", json!("all")),
        ("gemma4", "hidden_activation", json!("silu")),
        ("gemma3", "attn_logit_softcapping", json!(50)),
        ("ministral3", "mlp_bias", json!(true)),
    ] {
        refused(with_config(family, |config| config["text_config"][key] = value), &[key, "is not supported"]);
    }
    let name = "layers.1.router.per_expert_scale";
    refused(with_tensor("gemma4-experts", &format!("model.language_model.{name}"), None), &[name, "is missing"]);
    let name = "layers.0.self_attn.sinks";
    let copy = with_tensor("gemma4", &format!("model.language_model.{name}"), Some((Dtype::BF16, &[4])));
    refused(copy, &[name, "has no place"]);
}

/// The JSON pointers of all that `value` holds, at any depth. Of a list, the first item stands for the rest.
fn pointers(value: &Value, parent: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (format!("{parent}/{key}"), child)).collect(),
        Value::Array(items) => items.first().map(|first| (format!("{parent}/0"), first)).into_iter().collect(),
        _ => Vec::new(),
    };
    children.into_iter().flat_map(|(pointer, child)| [pointers(child, &pointer), vec![pointer]].concat()).collect()
}

#[test]
fn any_setting_at_an_extreme_gives_a_model_or_one_line() {
    let extremes = [json!(null), json!(0), json!(1), json!(-1), json!(u64::MAX), json!(1e-30), json!(true), json!([])];
    let (mut started, mut refusals) = (0, 0);
    for folder in fixture::list("families") {
        let mut sound: Value = fixture::read_json(&folder.join("config.json"));
        let mut copy = copy_of(&folder);
        for pointer in pointers(text_config(&mut sound), "") {
            for extreme in &extremes {
                copy = copy.edit_json("config.json", |config| {
                    *config = sound.clone();
                    *text_config(config).pointer_mut(&pointer).unwrap() = extreme.clone();
                });
                let outcome = catch_unwind(AssertUnwindSafe(|| start(&copy)));
                match outcome.unwrap_or_else(|_| panic!("{}: {pointer} = {extreme} panicked", folder.display())) {
                    Ok(()) => started += 1,
                    Err(error) => {
                        assert_says(error, &[]);
                        refusals += 1;
                    }
                }
            }
        }
    }
    assert!(started > 0 && refusals > 0, "{started} started, and {refusals} were refused");
}
