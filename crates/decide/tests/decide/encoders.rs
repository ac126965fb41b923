//! The encoders against what their references compute (see `scripts/make_decision_fixtures.py`).

use std::path::Path;

use rekindle_engine::{Device, Options};
use rekindle_kernels::Format;
use rekindle_kernels::cpu::Isa;
use serde_json::{Value, json};

use crate::support::{decide, edited, finish, fixture, job, largest_difference, load, on, on_cpu, read_json};

/// The largest errors of the logits and of the probabilities. Every row must have the reference's tokens.
fn errors(folder: &Path, options: &Options) -> [f64; 2] {
    let (decider, expected) = (load(folder, options), read_json(&folder.join("expected.json")));
    let mut worst = [0.0f64; 2];
    for case in expected["cases"].as_array().unwrap() {
        let job = job(&decider, &case["state"], &expected["questions"], false).unwrap();
        let (prompts, rows) = (job.prompts(), case["rows"].as_array().unwrap());
        assert_eq!(prompts.len(), rows.len());
        for ((prompt, answer), row) in prompts.iter().zip(finish(&decider, job)).zip(rows) {
            assert_eq!(json!(prompt.tokens), row["tokens"]);
            let numbers = |key: &str| serde_json::from_value::<Vec<f64>>(row[key].clone()).unwrap();
            worst[0] = worst[0].max(largest_difference(&answer.logits, &numbers("logits")));
            worst[1] = worst[1].max(largest_difference(&answer.probabilities, &numbers("probabilities")));
        }
    }
    worst
}

fn assert_parity(options: Options) {
    for name in ["decision", "laya"] {
        for (format, tolerance) in [(Format::F32, 1e-4), (Format::F16, 2e-2), (Format::Bf16, 1.5e-1)] {
            let [logits, probabilities] = errors(&fixture(name), &Options { format: Some(format), ..options.clone() });
            println!("{name}, {format}, {:?}: logits {logits:.1e}, probabilities {probabilities:.1e}", options.isa);
            assert!(logits < tolerance && probabilities < tolerance);
        }
    }
}

#[test]
fn both_layouts_give_their_references_logits() {
    Isa::supported().into_iter().for_each(|isa| assert_parity(Options { isa: Some(isa), ..on(Device::Cpu) }));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn both_layouts_give_their_references_logits_on_the_gpu() {
    assert_parity(on(Device::Cuda(0)));
}

#[test]
fn the_fixtures_notice_a_wrong_window_or_rotation() {
    let (decision, laya) = (("decision", "native/encoder/config.json"), ("laya", "encoder/config.json"));
    for ((name, file), pointer, value) in [
        (decision, "/local_attention", json!(26)),
        (decision, "/global_attn_every_n_layers", json!(2)),
        (decision, "/rope_scaling/attention_factor", json!(1.0)),
        (decision, "/rope_scaling/truncate", json!(false)),
        (laya, "/local_attention", json!(126)),
        (laya, "/rope_parameters/sliding_attention/rope_theta", json!(160_000)),
    ] {
        let options = Options { format: Some(Format::F32), ..on(Device::Cpu) };
        let [error, _] = errors(edited(name, file, pointer, value).path(), &options);
        assert!(error > 1e-3, "{name} does not notice {pointer}: {error}");
    }
}

#[test]
fn a_decision_checkpoint_without_its_file_map_loads_from_the_usual_places() {
    let folder = edited("decision", "config.json", "/model_name", Value::Null);
    std::fs::remove_file(folder.path().join("config.json")).unwrap();
    assert!(errors(folder.path(), &on(Device::Cpu))[0] < 1e-4);
}

#[test]
fn rows_of_several_jobs_share_a_pass_for_each_type() {
    let decider = on_cpu("decision");
    let questions =
        json!({"a": {"type": "noul", "instructions": "A?"}, "b": {"type": "score", "criteria": ["x", "y"]}});
    let jobs =
        Vec::from_iter((0..10).map(|n| job(&decider, &json!("word ".repeat(n + 1)), &questions, false).unwrap()));
    let tokens: usize = jobs.iter().map(|job| job.input_tokens()).sum();
    decider.start(jobs).unwrap().into_iter().for_each(|pending| drop(pending.wait().unwrap()));
    let stats = decider.encoder().unwrap().stats();
    assert_eq!((stats.passes, stats.rows, stats.tokens), (2, 20, tokens as u64));
}

#[test]
fn a_job_that_is_dropped_is_not_finished() {
    let (decider, state) = (on_cpu("decision"), json!("word ".repeat(200)));
    let question = json!({"type": "noul", "instructions": "A?"});
    let many = Value::from_iter((0..1024).map(|id| (id.to_string(), question.clone())));
    drop(decider.start(vec![job(&decider, &state, &many, false).unwrap()]).unwrap());
    decide(&decider, &state, &json!({"q": question}));
    assert!(decider.encoder().unwrap().stats().rows < 1024);
}

#[test]
fn the_spelling_of_a_marker_stays_text() {
    for (name, marker) in [("decision", "<mask>"), ("laya", "[MASK]")] {
        let (decider, text) = (on_cpu(name), json!(format!("a {marker} b")));
        let questions = json!({"q": {"type": "choice", "instructions": text, "criteria": {"x": text, "y": null}}});
        let row = job(&decider, &text, &questions, false).unwrap().prompts().remove(0);
        let id = decider.tokenizer().token_id(marker).unwrap();
        assert_eq!(row.tokens.iter().filter(|&&token| token == id).count(), 2);
    }
}
