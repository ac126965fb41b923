//! The library's JSON grammar. The server's tests hold its translation of schemas against a validator.

mod arguments;
mod calls;
mod text_arguments;

use rekindle_engine::{Device, FinishReason, Request};
use serde_json::{Value, json};

use crate::support::{complete, engine, fixture, on, request, tokens};

#[test]
fn the_librarys_json_grammar_takes_what_pydantic_writes() {
    let engine = engine(&fixture("qwen3"), &on(Device::Cpu));
    let properties = json!({
        "id": {"type": "integer", "minimum": i64::MAX - 1, "maximum": i64::MAX},
        "file": {"type": "string", "format": "path", "pattern": "^(?!b)[ab]$"},
    });
    let schema =
        json!({"type": "object", "properties": properties, "required": ["id", "file"], "additionalProperties": false});
    let grammar = engine.model().json_grammar(schema).unwrap();
    for seed in 0..4 {
        let request =
            Request { grammar: Some(grammar.clone()), ignore_eos: false, ..request(tokens(seed, 8), 400, seed) };
        let reply = complete(&engine, &request);
        assert_eq!(reply.finish.reason, FinishReason::Stop);
        let value: Value = serde_json::from_str(&reply.text()).unwrap();
        assert!(value["id"].as_i64().unwrap() >= i64::MAX - 1 && value["file"] == "a", "{value}");
    }
}

#[test]
fn the_librarys_json_grammar_names_the_path_that_it_cannot_enforce() {
    let engine = engine(&fixture("qwen3"), &on(Device::Cpu));
    let schema = json!({"properties": {"tags": {"type": "array", "uniqueItems": true}}});
    let error = engine.model().json_grammar(schema).err().unwrap().to_string();
    assert!(error.contains("#/properties/tags/uniqueItems"), "{error}");
}
