//! An answer depends on its question and its state, and on nothing else.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rekindle_engine::{Device, Options};
use rekindle_kernels::Format;
use serde_json::{Value, json};

use crate::support::{decide, finish, fixture, job, load, on, on_cpu};

fn question(index: usize) -> (String, Value) {
    let instructions = format!("What of {index}{}?", " and so on".repeat(index % 5));
    let (kind, criteria) = match index % 3 {
        0 => ("choice", json!({"the work": null, "the works": "all", "any": null})),
        1 => ("noul", Value::Null),
        _ => ("score", json!(["low", "less low", "high"])),
    };
    (index.to_string(), json!({"type": kind, "instructions": instructions, "criteria": criteria}))
}

fn assert_exact(device: Device) {
    let state = json!("The licensor grants the work to any party that asks. ".repeat(4));
    for (name, format) in [("qwen3", Format::Bf16), ("decision", Format::F32), ("laya", Format::Bf16)] {
        let start = |threads| {
            load(&fixture(name), &Options { format: Some(format), threads: NonZeroUsize::new(threads), ..on(device) })
        };
        let (lone, busy, all) = (start(1), start(2), Value::from_iter((0..256).map(question)));
        let alone = Vec::from_iter((0..256).flat_map(|at| decide(&lone, &state, &Value::from_iter([question(at)]))));
        assert!(alone[0] != alone[3] && decide(&busy, &state, &all) == alone, "{name} among 255 others");

        let done = AtomicBool::new(false);
        let under_load = thread::scope(|scope| {
            let (busy, done) = (&busy, &done);
            for client in 0..3 {
                scope.spawn(move || {
                    for round in (0..200).take_while(|_| !done.load(Ordering::Relaxed)) {
                        let state = json!(format!("{client} {round} {}", "word ".repeat(round % 40)));
                        decide(busy, &state, &(client..7).map(question).collect());
                    }
                });
            }
            busy.engine().map(|engine| engine.reset_cache().unwrap());
            (decide(busy, &state, &all), done.store(true, Ordering::Relaxed)).0
        });
        assert!(under_load == alone, "{name} under load");
    }
}

#[test]
fn a_question_has_the_same_bits_alone_among_255_others_and_under_load() {
    assert_exact(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_question_has_the_same_bits_alone_among_255_others_and_under_load_on_the_gpu() {
    assert_exact(Device::Cuda(0));
}

#[test]
fn the_order_of_listing_changes_no_bit() {
    let choice = |names: &[&str]| ("choice", Value::from_iter(names.iter().map(|&name| (name, json!(name.repeat(2))))));
    let score = |levels: &[&str]| ("score", json!(levels));
    let (forward, backward) = (["low", "medium", "high", "top"], ["top", "high", "medium", "low"]);
    for name in ["qwen3", "decision", "laya"] {
        let decider = on_cpu(name);
        let ask = |(kind, criteria): (&str, Value), rotations| {
            let questions = json!({"q": {"type": kind, "criteria": criteria}});
            finish(&decider, job(&decider, &json!("A text."), &questions, rotations).unwrap()).remove(0).probabilities
        };
        let mirrored = |a: Vec<f64>, b: Vec<f64>| a.iter().eq(b.iter().rev());
        assert!(mirrored(ask(choice(&forward), true), ask(choice(&backward), true)), "{name}");
        assert!(mirrored(ask(score(&forward), true), ask(score(&backward), true)), "{name}");
        assert_ne!(ask(choice(&forward), true), ask(choice(&forward), false));
        // Only a chat model's options are sorted without being asked.
        assert_eq!(mirrored(ask(choice(&forward), false), ask(choice(&backward), false)), name == "qwen3");
    }
}
