//! Files that releases wrote, which every later one must open and answer from as they did. Never write them anew.

use std::fs;

use rekindle_engine::{Device, Options};
use rekindle_handoff::ContextFile;
use rekindle_kernels::Format;
use serde_json::Value;

use super::open;
use crate::support::{complete, engine, fixture, on, request};

#[test]
fn every_released_file_still_gives_its_answer() {
    let engine = engine(&fixture("qwen2"), &Options { format: Some(Format::F32), ..on(Device::Cpu) });
    let mut checked = 0;
    for version in fs::read_dir(fixture("contexts")).unwrap() {
        let folder = version.unwrap().path();
        for line in fs::read_to_string(folder.join("answers.jsonl")).unwrap().lines() {
            let expected: Value = serde_json::from_str(line).unwrap();
            let name = expected["file"].as_str().unwrap();
            let context =
                open(&engine, &ContextFile::read(&fs::read(folder.join(name)).unwrap()[..]).unwrap()).unwrap();
            assert!(!context.kv_unused(), "{name}: the fingerprint of its weights has changed");

            let prompt = context.ask(expected["question"].as_str().unwrap()).unwrap();
            let reply = complete(&engine, &prompt.request(request(Vec::new(), 4, 0)));
            assert_eq!(reply.finish.prompt_tokens, expected["prompt_tokens"], "{name}");
            for (index, token) in reply.tokens.iter().enumerate() {
                let error =
                    f64::from(token.logprobs.as_ref().unwrap().chosen) - expected["logprobs"][index].as_f64().unwrap();
                assert!(token.id == expected["token_ids"][index] && error.abs() < 1e-3, "{name}, token {index}");
            }
            checked += 1;
        }
    }
    assert!(checked >= 10);
}
