//! Other ways in which configs and GGUF files say the same.

use rekindle_kernels::Format;
use rekindle_kernels::reference::Reference;
use serde_json::{Value, json};

use crate::families::gguf::{check_edited, edited};
use crate::families::text_config;
use crate::fixture::{self, Scratch};
use crate::gguf::file::{Parts, Stored};

#[track_caller]
fn assert_same_model(family: &str, copy: impl FnOnce(Scratch) -> Scratch) {
    let folder = format!("families/{family}");
    assert_eq!(copy(Scratch::of(&folder)).open().unwrap().spec(), fixture::open(&folder).spec());
}

/// Puts `fields` in the place of the setting `old`.
#[track_caller]
fn assert_replaces(family: &str, old: &str, fields: Value) {
    assert_same_model(family, |copy| {
        copy.edit_json("config.json", |config| {
            let settings = text_config(config).as_object_mut().unwrap();
            settings.remove(old).unwrap();
            settings.extend(fields.as_object().unwrap().clone());
        })
    });
}

#[test]
fn the_kinds_of_layers_have_several_spellings() {
    assert_replaces("qwen3_5", "layer_types", json!({}));
    assert_replaces("qwen3_5", "full_attention_interval", json!({}));
    assert_replaces("lfm2", "layer_types", json!({"full_attn_idxs": [1]}));
    let kinds = ["mamba", "moe", "mamba", "attention", "moe"];
    assert_replaces("nemotron_h-experts", "hybrid_override_pattern", json!({"layers_block_type": kinds}));
}

#[test]
fn sizes_have_several_spellings() {
    assert_replaces("lfm2", "block_ff_dim", json!({}));
    assert_replaces("lfm2", "intermediate_size", json!({}));
    assert_replaces("lfm2", "block_ff_dim", json!({"intermediate_size": 64, "block_auto_adjust_ff_dim": false}));
    assert_replaces("granitemoehybrid-mamba", "mamba_d_head", json!({"mamba_d_head": "auto"}));
    assert_replaces("nemotron_h", "head_dim", json!({"attention_head_dim": 64}));
}

/// Python wrote the published configs of Nemotron, with a word that JSON lacks.
#[test]
fn a_config_may_hold_a_bare_infinity() {
    assert_same_model("nemotron_h", |copy| {
        copy.edit("config.json", |bytes| drop(bytes.splice(..1, *br#"{"time_step_limit": [0.0, Infinity],"#)))
    });
}

/// As most published files of the dense Qwen3.5 have them.
#[test]
fn delta_net_s_projections_may_be_stored_apart() {
    check_edited("qwen3_5", |mut parts| {
        let (key_width, value_width, heads) = (64, 192, 6);
        let merges = [
            ("attn_qkv_gate", [("attn_qkv", 2 * key_width + value_width), ("attn_gate", value_width)]),
            ("ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)]),
        ];
        for layer in [0, 1, 3, 4] {
            for (merged, halves) in merges {
                let mut merged = parts.tensor(&format!("blk.{layer}.{merged}.weight")).clone();
                parts = parts.without(&merged.name);
                let (columns, row_bytes) = (merged.shape[0], merged.bytes.len() / merged.shape[1] as usize);
                for (name, rows) in halves {
                    parts.tensors.push(Stored {
                        name: format!("blk.{layer}.{name}.weight"),
                        shape: vec![columns, rows as u64],
                        kind: merged.kind,
                        bytes: merged.bytes.drain(..rows * row_bytes).collect(),
                    });
                }
            }
        }
        parts
    });
}

/// Older converters wrote neither the multi-token head nor the list of recurrent layers.
#[test]
fn older_files_of_qwen_compute_the_same() {
    for (name, architecture, layers) in [("qwen3_5", "qwen35", 6u32), ("qwen3_5_moe", "qwen35moe", 3)] {
        let key = |key: &str| format!("{architecture}.{key}");
        let unlisted = |parts: Parts| parts.without(&key("attention.recurrent_layers"));
        check_edited(name, unlisted);
        check_edited(name, |mut parts| {
            parts.tensors.retain(|tensor| !tensor.name.starts_with(&format!("blk.{layers}.")));
            unlisted(parts).without(&key("nextn_predict_layers")).set(&key("block_count"), 4, layers.to_le_bytes())
        });
    }
}

/// Ollama's files say whether their value heads are reordered, as llama.cpp's always are.
#[test]
fn the_other_order_of_heads_fails_the_check() {
    let said = |reordered: bool| move |parts: Parts| parts.set("qwen35.ssm.v_head_reordered", 7, [reordered.into()]);
    check_edited("qwen3_5", said(true));
    let errors = edited("qwen3_5", said(false)).errors(&mut Reference::new(Format::F32), 0);
    assert!(errors.mean > 0.1, "{errors:?}");
}
