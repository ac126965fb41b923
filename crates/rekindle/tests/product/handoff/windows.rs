//! Files of models with sliding windows, and with ropes that differ by layer.

use rekindle_engine::{Device, Engine, Options, PAGE_TOKENS};
use rekindle_kernels::Format;
use serde_json::{Value, json};

use super::damage::{assert_refused, forged};
use super::{answer, distance, from_text, open, pack};
use crate::support::{bits, document, engine, fixture, on};

fn in_f32(family: &str) -> Engine {
    engine(&fixture(&format!("families/{family}")), &Options { format: Some(Format::F32), ..on(Device::Cpu) })
}

#[test]
fn a_file_has_one_window_whatever_its_length_and_recipe() {
    let engine = in_f32("gemma4");
    for (lines, fields) in [(20, json!({})), (60, json!({})), (60, json!({"keep": 0.1, "bits": 2}))] {
        let file = pack(&engine, &document(lines), fields).unwrap().describe();
        let kv = file.kv.unwrap();
        let [window] = &kv.windows[..] else { panic!("{kv:?}") };
        assert!(file.version == 2 && (window.window - 1..window.window + PAGE_TOKENS).contains(&window.positions));
        assert!(file.kv_bytes > 2 * window.layers * window.kv_heads * window.positions * window.head_dim * 4);
    }
    assert_eq!(pack(&in_f32("smollm3"), &document(4), json!({})).unwrap().describe().version, 1);
}

/// A key that is turned back by another layer's rope, or a window at the wrong position, would cost far more.
#[test]
fn losing_almost_nothing_changes_almost_nothing() {
    for family in ["gemma4", "gemma4-e2b", "gemma3", "gpt_oss", "smollm3", "phi4-mini"] {
        let (engine, text) = (in_f32(family), document(20));
        let nearly_all = json!({"keep": 0.995, "select": "attention", "question": document(2)});
        let recomputing = json!({"keep": 0.695, "select": "attention", "question": document(2), "recompute": 0.3});
        for fields in [json!({"bits": 8}), nearly_all, recomputing] {
            let received = open(&engine, &pack(&engine, &text, fields.clone()).unwrap()).unwrap();
            let loss = distance((&engine, &from_text(&engine, &text)), (&engine, &received));
            assert!(loss > 0.0 && loss < 0.02, "{family}, {fields}: {loss}");
        }
    }
}

#[test]
fn a_model_without_full_layers_loses_nothing_by_any_recipe() {
    let (engine, text) = (in_f32("mistral-window"), document(20));
    let expected = bits(&answer(&engine, &from_text(&engine, &text)));
    for fields in [json!({"keep": 0.2, "bits": 2}), json!({"keep": 0.5, "recompute": 0.4})] {
        assert!(bits(&answer(&engine, &open(&engine, &pack(&engine, &text, fields).unwrap()).unwrap())) == expected);
    }
}

#[test]
fn windows_that_are_not_the_models_are_refused() {
    let engine = in_f32("gemma4");
    let file = pack(&engine, &document(20), json!({"keep": 0.5, "select": "recent"})).unwrap();
    let claims: [(&str, Value, &str); 6] = [
        ("/version", json!(1), "its version does not know"),
        ("/kv/windows", json!([]), "another shape"),
        ("/kv/windows/0/window", json!(84), "another shape"),
        ("/kv/windows/0/positions", json!(u64::MAX), "positions in a window"),
        ("/kv/windows/0/positions", json!(3), "lacks the tensor windows.0.keys"),
        ("/kv/windows/0/head_dim", json!(0), "dimensions in a head"),
    ];
    for (place, claim, cause) in claims {
        assert_refused(&engine, &forged(&file, |parts| *parts.header.pointer_mut(place).unwrap() = claim), cause);
    }
    assert_refused(&engine, &forged(&file, |parts| parts.tensor("windows.0.values")[..4].fill(0xFF)), "not finite");

    let last = file.describe().kv.unwrap().positions - 1;
    assert!(last % PAGE_TOKENS < PAGE_TOKENS - 1, "the last page is partly filled");
    let moved = forged(&file, |parts| [100, last].iter().for_each(|at| parts.tensor("kept")[at / 8] ^= 1 << (at % 8)));
    assert_refused(&engine, &moved, "its last page");
}
