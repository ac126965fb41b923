//! Files of models with recurrent layers.

use std::fs;

use rekindle_engine::{Device, Engine, Options};
use rekindle_handoff::ContextFile;
use rekindle_kernels::Format;
use serde_json::{Value, json};

use super::damage::{assert_refused, forged};
use super::{answer, distance, from_text, open, pack, question};
use crate::hybrids::HYBRIDS;
use crate::support::{bits, complete, document, engine, fixture, on};

fn in_f32(model: &str, device: Device) -> Engine {
    engine(&fixture(model), &Options { format: Some(Format::F32), ..on(device) })
}

fn assert_whole_kv_gives_the_bits_of_the_text(device: Device) {
    // The lengths leave each number of tokens pending that a back end may.
    let texts = (0..16).map(|words| document(9) + &" a".repeat(words));
    for (model, text) in HYBRIDS.into_iter().cycle().zip(texts) {
        let (sender, receiver) = (engine(&fixture(model), &on(device)), engine(&fixture(model), &on(device)));
        let file = pack(&sender, &text, json!({"no_text": true})).unwrap();
        let (received, read) = (open(&receiver, &file).unwrap(), from_text(&sender, &text));
        let streams = receiver.submit_all((0..5).map(|seed| question(&received, seed)).collect()).unwrap();
        for (seed, stream) in (0..).zip(streams) {
            assert!(bits(&stream.wait().unwrap()) == bits(&complete(&sender, &question(&read, seed))), "{model}");
        }
        assert_eq!(receiver.stats().imported_tokens, received.positions() as u64, "{model} imports the file once");
    }
}

#[test]
fn the_whole_kv_gives_the_bits_of_the_text() {
    assert_whole_kv_gives_the_bits_of_the_text(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn so_it_does_on_the_gpu_whose_files_serve_the_cpu_and_the_reverse() {
    assert_whole_kv_gives_the_bits_of_the_text(Device::Cuda(0));
    for (model, words) in HYBRIDS.into_iter().flat_map(|model| [(model, 0), (model, 5)]) {
        let ([cpu, gpu], text) =
            ([Device::Cpu, Device::Cuda(0)].map(|device| in_f32(model, device)), document(20) + &" a".repeat(words));
        for (sender, receiver) in [(&cpu, &gpu), (&gpu, &cpu)] {
            let received = open(receiver, &pack(sender, &text, json!({"no_text": true})).unwrap()).unwrap();
            let loss = distance((sender, &from_text(sender, &text)), (receiver, &received));
            assert!(loss < 1e-3, "{model}: {loss}");
        }
    }
}

#[test]
fn the_state_stays_whole_under_any_recipe_and_the_document_is_read_once_for_all() {
    for model in HYBRIDS {
        let (engine, text) = (in_f32(model, Device::Cpu), document(60));
        let whole = pack(&engine, &text, json!({})).unwrap();
        let tokens = whole.describe().kv.unwrap().tokens() as u64;
        let small = pack(&engine, &text, json!({"keep": 0.1, "bits": 2})).unwrap();
        // Selection has the model repeat the text, which is as many tokens again.
        assert!(engine.stats().computed_tokens < 2 * tokens + 200, "{model}: {:?}", engine.stats());

        let ([whole_state, small_state], [whole, small]) = (
            [&whole, &small].map(|file| {
                let mut inputs = Vec::new();
                forged(file, |parts| inputs = parts.tensor("state.inputs").to_vec());
                inputs
            }),
            [whole, small].map(|file| file.describe()),
        );
        let state_bytes = whole.kv.as_ref().unwrap().state_bytes();
        assert!(whole.version == 2 && state_bytes > 0 && whole_state == small_state);
        assert!(8 * (small.kv_bytes - state_bytes) < whole.kv_bytes - state_bytes);
    }
}

/// A state from another position would cost far more.
#[test]
fn losing_almost_nothing_changes_almost_nothing() {
    for model in HYBRIDS {
        let (engine, text) = (in_f32(model, Device::Cpu), document(20));
        let nearly_all = json!({"keep": 0.995, "select": "attention", "question": document(2)});
        let recomputing = json!({"keep": 0.695, "select": "attention", "question": document(2), "recompute": 0.3});
        for fields in [json!({"bits": 8}), nearly_all, recomputing] {
            let received = open(&engine, &pack(&engine, &text, fields.clone()).unwrap()).unwrap();
            let loss = distance((&engine, &from_text(&engine, &text)), (&engine, &received));
            assert!(loss > 0.0 && loss < 0.02, "{model}, {fields}: {loss}");
        }
    }
}

/// A GPU wrote them in bf16, so some of their tokens are pending. Every later release must open them as they are.
#[test]
fn stored_files_serve_from_their_state() {
    for (model, name) in HYBRIDS.into_iter().zip(["delta_net", "mamba2", "short_conv"]) {
        let file = ContextFile::read(&*fs::read(fixture(&format!("hybrid_contexts/{name}.ctx"))).unwrap()).unwrap();
        let (engine, state) = (in_f32(model, Device::Cpu), file.describe().kv.unwrap().state.unwrap());
        assert!(state.kind == name && (state.pending > 0 || state.key_dim == 0), "{state:?}");
        let loss = distance((&engine, &from_text(&engine, &document(3))), (&engine, &open(&engine, &file).unwrap()));
        assert!(loss < 0.05 && engine.stats().imported_tokens > 0, "{name}: {loss}");
    }
}

#[test]
fn a_state_that_is_not_the_models_is_refused() {
    let engine = in_f32(HYBRIDS[0], Device::Cpu);
    let file = pack(&engine, &document(20), json!({"keep": 0.5, "select": "recent"})).unwrap();
    let claims: [(&str, Value, &str); 9] = [
        ("/version", json!(1), "its version does not know"),
        ("/kv/state", Value::Null, "another shape"),
        ("/kv/state/kind", json!("mamba2"), "another shape"),
        ("/kv/state/pending", json!(2), "another shape"),
        ("/kv/state/pending", json!(16), "pending tokens"),
        ("/kv/state/layers", json!(0), "recurrent layers"),
        ("/kv/state/key_dim", json!(u64::MAX), "key dimensions"),
        ("/kv/state/key_dim", json!(16), "lacks the tensor state.matrices"),
        ("/kv/state/inputs", json!(4), "lacks the tensor state.inputs"),
    ];
    for (place, claim, cause) in claims {
        assert_refused(&engine, &forged(&file, |parts| *parts.header.pointer_mut(place).unwrap() = claim), cause);
    }
    for tensor in ["state.matrices", "state.inputs"] {
        assert_refused(&engine, &forged(&file, |parts| parts.tensor(tensor)[..4].fill(0xFF)), "not finite");
    }
    assert!(!answer(&engine, &open(&engine, &file).unwrap()).tokens.is_empty());
}
