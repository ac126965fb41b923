//! Rope settings that a `config.json` leaves out or gives twice, which are to be read as transformers reads them.

use serde_json::{Value, json};

use crate::fixture::{Scratch, assert_says};

fn with(family: &str, fields: Value) -> Scratch {
    Scratch::of(&format!("families/{family}")).set("config.json", fields)
}

#[track_caller]
fn assert_same(family: &str, fields: [Value; 2]) {
    let [given, meant] = fields.map(|fields| with(family, fields).open().unwrap());
    assert_eq!(given.spec(), meant.spec());
}

#[test]
fn gpt_oss_has_yarn_unless_its_config_says_otherwise() {
    let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    assert_same("gpt_oss", [Value::Null, yarn].map(|scaling| json!({"rope_scaling": scaling})));
    let plain = with("gpt_oss", json!({"rope_scaling": {"rope_type": "default"}})).open().unwrap();
    assert_eq!(plain.spec().group_layers(0)[0].rope.scaling, None);
}

#[test]
fn an_original_context_at_the_top_overrides_the_section_s() {
    let yarn = |original: u32| json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": original});
    let twice = json!({"rope_scaling": yarn(1024), "original_max_position_embeddings": 512});
    assert_same("qwen3_moe", [twice, json!({"rope_scaling": yarn(512)})]);
}

/// transformers takes this for LongRoPE in Phi-3, and for YaRN elsewhere.
#[test]
fn longrope_s_factors_under_the_name_of_yarn_are_refused() {
    let copy = Scratch::of("families/phi4-mini").edit_json("config.json", |config| {
        (config["rope_scaling"]["type"], config["rope_scaling"]["factor"]) = (json!("yarn"), json!(16));
    });
    assert_says(copy.open().unwrap_err(), &["long_factor", "longrope"]);
}
