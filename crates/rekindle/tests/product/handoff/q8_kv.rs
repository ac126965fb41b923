//! Context files that are packed or opened under `--kv q8`.

use rekindle_engine::{Device, KvFormat};
use serde_json::json;

use super::damage::{assert_refused, forged};
use super::{answer, distance, from_text, open, pack};
use crate::q8_kv::q8_on;
use crate::support::{Desk, bits, document, engine, fixture, on, said};

const MODELS: [&str; 3] = ["qwen3", "families/gemma4", "families/qwen3_5"];

fn assert_a_q8_file_gives_the_bits_of_its_text(device: Device) {
    for model in MODELS.map(fixture) {
        let (sender, receiver, text) = (engine(&model, &q8_on(device)), engine(&model, &q8_on(device)), document(20));
        let received = open(&receiver, &pack(&sender, &text, json!({})).unwrap()).unwrap();
        let reply = answer(&receiver, &received);
        assert!(!received.kv_unused() && reply.finish.cached_tokens >= received.positions(), "{model}");
        assert!(bits(&reply) == bits(&answer(&sender, &from_text(&sender, &text))), "{model}");
    }
}

#[test]
fn a_q8_file_gives_the_bits_of_its_text_under_q8() {
    assert_a_q8_file_gives_the_bits_of_its_text(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn so_it_does_on_the_gpu() {
    assert_a_q8_file_gives_the_bits_of_its_text(Device::Cuda(0));
}

#[test]
fn every_kv_recipe_serves_under_q8_wherever_it_was_packed() {
    for model in MODELS.map(fixture) {
        let (full, q8, text) = (engine(&model, &on(Device::Cpu)), engine(&model, &q8_on(Device::Cpu)), document(20));
        let nearly_all = json!({"keep": 0.995, "select": "attention", "question": document(2)});
        for (sender, fields) in
            [(&full, json!({})), (&full, nearly_all.clone()), (&q8, nearly_all), (&q8, json!({"bits": 8}))]
        {
            let received = open(&q8, &pack(sender, &text, fields.clone()).unwrap()).unwrap();
            let loss = distance((&full, &from_text(&full, &text)), (&q8, &received));
            assert!(!received.kv_unused() && loss > 0.0 && loss < 0.1, "{model}, {fields}: {loss}");
        }
    }
}

#[test]
fn a_q8_file_says_so_and_gives_a_full_cache_only_its_text() {
    let (model, text) = (fixture("qwen3"), document(20));
    let (full, q8) = (engine(&model, &on(Device::Cpu)), engine(&model, &q8_on(Device::Cpu)));
    let file = pack(&q8, &text, json!({})).unwrap();
    let described = file.describe();
    assert_eq!((described.version, described.lossless, described.kv.unwrap().cache_format), (2, false, KvFormat::Q8));
    let received = open(&full, &file).unwrap();
    assert!(received.kv_unused() && bits(&answer(&full, &received)) == bits(&answer(&full, &from_text(&full, &text))));

    assert_refused(&full, pack(&q8, &text, json!({"no_text": true})).unwrap().as_bytes(), "use --kv q8");
    // A release that knows only version 1 would take the KV for whole.
    assert_refused(&q8, &forged(&file, |parts| parts.header["version"] = json!(1)), "its version does not know");
    assert_refused(
        &q8,
        &forged(&file, |parts| parts.header["kv"]["cache_format"] = json!("q3")),
        "its header is wrong",
    );
}

#[test]
fn the_commands_say_when_a_file_needs_the_option() {
    let desk = Desk::new();
    desk.save("document.txt", document(10));
    let packed = desk.run(&["pack", "document.txt", "-o", "a.ctx", "--kv=q8"]);
    assert!(packed.stdout.contains("packed with --kv q8") && packed.stdout.contains("may differ"), "{}", packed.stdout);
    for (kv, uses_kv) in [("--kv=full", false), ("--kv=q8", true)] {
        let outcome =
            desk.run(&["ask", "a.ctx", "Why?", "--json", "--logprobs", "--max-tokens=8", "--cache-disk=0", kv]);
        let reply = outcome.objects().remove(0);
        assert_eq!(said(&reply), said(&desk.ask(&[kv])));
        assert_eq!((reply["cached_tokens"] != 0, outcome.stderr.contains("give --kv q8")), (uses_kv, !uses_kv));
    }
}
