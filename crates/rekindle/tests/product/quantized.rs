//! Quantized weights and GGUF files from the command line.

use std::fs;

use serde_json::Value;

use crate::support::{Desk, Outcome, document, fixture, said};

fn read_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

#[test]
fn each_format_keeps_cached_contexts_of_its_own() {
    let (desk, folder, file) = (Desk::new(), fixture("llama"), fixture("gguf/qwen3-Q4_K_M.gguf"));
    desk.save("document.txt", document(10));
    let choices: [&[&str]; 5] =
        [&[&folder], &[&folder, "--weights=q8"], &[&folder, "--weights=q4"], &[&file], &[&file, "--weights=bf16"]];
    for choice in choices {
        let [cold, warm] = [(); 2].map(|()| desk.ask(&[&["--cache-always-load", "-m"], choice].concat()));
        assert!(cold["cached_tokens"] == 0 && warm["cached_tokens"].as_u64() > Some(100), "{choice:?}: {cold} {warm}");
        assert_eq!(said(&cold), said(&warm));
    }
}

#[test]
fn a_context_file_gives_its_kv_only_to_the_same_quantization() {
    let (desk, model) = (Desk::new(), fixture("llama"));
    desk.save("source.txt", document(10));
    let packed = desk.run(&["pack", "source.txt", "-o", "document.txt", "-m", &model, "--weights=q8", "--no-text"]);
    assert_eq!(packed.status, 0, "{}", packed.stderr);
    assert!(desk.ask(&["-m", &model, "--weights=q8"])["cached_tokens"].as_u64() > Some(100));
    for other in ["--weights=q4", "--weights=bf16"] {
        Outcome::of(&mut desk.asking(&["-m", &model, other]), "").assert_refused(1, &["other weights"]);
    }
}

#[test]
fn a_file_without_a_chat_template_asks_for_one_and_then_answers_as_with_its_own() {
    let (desk, original) = (Desk::new(), fixture("gguf/qwen3-Q4_K_M.gguf"));
    let (mut bytes, key) = (fs::read(&original).unwrap(), b"tokenizer.chat_template");
    let start = bytes.windows(key.len()).position(|window| window == key).unwrap();
    bytes[start] = b'_';
    desk.save("sha256-0123", bytes);
    desk.save("document.txt", document(3));
    desk.run(&["chat", "Hello", "-m", "sha256-0123"]).assert_refused(1, &["no chat template", "--chat-template"]);

    let snapshot = desk.cache_model("acme/original", "qwen3");
    fs::remove_file(snapshot.join("model.safetensors")).unwrap();
    let absent = snapshot.join("../../.no_exist/0123abcd");
    fs::create_dir_all(absent.join("additional_chat_templates")).unwrap();
    fs::write(absent.join("additional_chat_templates/tool_use.jinja"), "").unwrap();
    let expected = desk.ask(&["-m", &original]);
    for source in [&fixture("qwen3"), "acme/original"] {
        assert_eq!(said(&desk.ask(&["-m", "sha256-0123", "--chat-template", source])), said(&expected));
    }
}

#[test]
fn a_damaged_file_is_refused_by_name() {
    let (desk, whole) = (Desk::new(), fs::read(fixture("gguf/qwen2-Q4_0.gguf")).unwrap());
    desk.save("cut.gguf", &whole[..whole.len() / 2]);
    desk.run(&["chat", "Hello", "-m", "cut.gguf"]).assert_refused(1, &["cut.gguf", "it is cut"]);
}

#[test]
fn quantized_replies_are_exact_under_every_condition() {
    let (folder, file) = (fixture("llama"), fixture("gguf/qwen3-Q4_K_M.gguf"));
    let choices: [&[&str]; 3] = [&[&folder, "--weights=q8"], &[&folder, "--weights=q4"], &[&file]];
    for (choice, name) in choices.into_iter().zip(["q8", "q4", "Q4_K_M"]) {
        let outcome =
            Desk::new().run(&[&["bench", "exact", "--prompts=4", "--tokens=6", "--json", "-m"], choice].concat());
        assert_eq!(outcome.status, 0, "{}", outcome.stderr);
        assert_eq!(serde_json::from_str::<Value>(&outcome.stdout).unwrap()["weights"], name);
    }
}

#[test]
fn perplexity_is_that_of_transformers_over_a_chunks_second_half() {
    let (desk, model) = (Desk::new(), fixture("llama"));
    desk.save("text.txt", read_json("inputs.json")["passage"].as_str().unwrap());
    let run =
        |more: &[&str]| desk.run(&[&["bench", "perplexity", "text.txt", "--weights=f32", "-m", &model], more].concat());
    let outcome = run(&["--chunk-tokens=100", "--chunks=1", "--json", "--out=out"]);
    let report: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);

    let logprobs: Vec<f64> = serde_json::from_value(read_json("llama/expected.json")["logprobs"].take()).unwrap();
    let expected = (-logprobs[50..99].iter().sum::<f64>() / 49.0).exp();
    assert!((report["perplexity"].as_f64().unwrap() / expected - 1.0).abs() < 1e-4, "{report} against {expected}");
    assert!(report["scored_tokens"] == 49 && desk.path("out/perplexity.html").is_file());
    assert!(std::fs::read_to_string(desk.path("out/perplexity.svg")).unwrap().starts_with("<svg"));
    run(&["--chunk-tokens=4000"]).assert_refused(1, &["a chunk takes 4000", "lower --chunk-tokens"]);
}
