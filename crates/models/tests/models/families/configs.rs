//! The families' checkpoints with other configs.

use std::fs;

use rekindle_kernels::Format;
use rekindle_kernels::reference::Reference;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use super::{copy_of, text_config};
use crate::fixture::{self, Scratch, assert_says};
use crate::parity::Case;

/// `copy` with an expectation that lies in it.
fn case(copy: &Scratch, expected: &str) -> Case {
    Case { checkpoint: copy.open().unwrap(), expected: fixture::read_json(&copy.file(expected)) }
}

#[test]
fn a_config_that_transformers_saved_again_means_the_same() {
    for folder in fixture::list("families") {
        let resaved = fs::read(folder.join("config-resaved.json")).unwrap();
        let copy = copy_of(&folder).edit("config.json", |bytes| *bytes = resaved);
        let opened = copy.open().unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
        assert_eq!(opened.spec(), fixture::open_folder(&folder).unwrap().spec(), "{}", folder.display());
    }
}

#[test]
fn a_window_off_by_one_fails_the_check() {
    let mut checked = 0;
    for folder in fixture::list("families") {
        let groups = fixture::open_folder(&folder).unwrap().spec().kv_groups();
        let Some(window) = groups.iter().find_map(|group| group.window) else { continue };
        let copy = copy_of(&folder)
            .edit_json("config.json", |config| text_config(config)["sliding_window"] = json!(window + 1));
        let errors = case(&copy, "expected.json").errors(&mut Reference::new(Format::F32), 0);
        assert!(!errors.pass(Format::F32), "{}: {errors:?}", folder.display());
        checked += 1;
    }
    assert!(checked > 0);
}

/// transformers takes the short table for a short text. `factor` keeps the magnitude that the longer context had.
#[test]
fn long_rope_has_its_short_table_in_the_original_context() {
    let copy = Scratch::of("families/phi4-mini").edit_json("config.json", |config| {
        config["max_position_embeddings"] = json!(256);
        config["rope_scaling"]["factor"] = json!(16.0);
    });
    case(&copy, "expected-short.json").check(Reference::new(Format::F32));
}

/// NVIDIA's Model Optimizer has other names for the scales, adds some for the KV cache, and has a file of its own.
#[test]
fn model_optimizer_s_fp8_is_read_and_its_other_formats_are_refused() {
    let copy = Scratch::of("families/ministral3-fp8").edit("model.safetensors", |bytes| {
        let file = SafeTensors::deserialize(bytes).unwrap();
        let rename = |name: &str| name.replace("_scale_inv", "_scale").replace("activation_scale", "input_scale");
        let kv_scale = TensorView::new(Dtype::F32, Vec::new(), &[0; 4]).unwrap();
        let added = ("language_model.model.layers.0.self_attn.k_proj.k_scale".to_owned(), kv_scale);
        let tensors = file.iter().map(|(name, tensor)| (rename(name), tensor)).chain([added]);
        *bytes = safetensors::serialize(tensors, None).unwrap();
    });
    let in_config = |copy: Scratch, algorithm: &str| {
        copy.set("config.json", json!({"quantization_config": {"quant_method": "modelopt", "quant_algo": algorithm}}))
    };
    let in_own_file = |copy: Scratch, algorithm: &str| {
        let own = json!({"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}).to_string();
        copy.set("config.json", json!({"quantization_config": null}))
            .edit("hf_quant_config.json", |bytes| *bytes = own.into())
    };
    [in_config, in_own_file].into_iter().fold(copy, |copy, describe| {
        let copy = describe(copy, "FP8");
        Case::in_folder(&copy.file("")).check(Reference::new(Format::F32));
        let copy = describe(copy, "NVFP4");
        assert_says(copy.open().unwrap_err(), &["quant_algo", "NVFP4", "is not supported"]);
        copy
    });
}
