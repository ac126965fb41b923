//! The methods that send text.

use rekindle_engine::{Device, Engine};
use rekindle_handoff::{Error, Source};
use serde_json::{Value, json};

use super::{answer, from_text, open, pack};
use crate::support::{bits, document, engine, fixture, on};

const FACT: &str = "Zebras keep the key under a flowerpot.";

fn on_cpu(model: &str) -> Engine {
    engine(&fixture(model), &on(Device::Cpu))
}

fn with_fact() -> String {
    let lines = document(30);
    let middle = lines.find("Line 15").unwrap();
    format!("{}{FACT}\n{}", &lines[..middle], &lines[middle..])
}

fn sent(engine: &Engine, fields: Value) -> String {
    let Some(Source::Document(text)) = pack(engine, &with_fact(), fields).unwrap().source().unwrap() else { panic!() };
    text
}

#[test]
fn every_method_keeps_its_budget_and_another_model_answers_from_it() {
    let (sender, receiver) = (on_cpu("qwen3"), on_cpu("llama"));
    for method in ["truncate", "extract", "summary", "notes", "digest", "prune"] {
        for (budget, question) in
            [(90, None), (200, Some("Where?").filter(|_| !["truncate", "digest"].contains(&method)))]
        {
            let file =
                pack(&sender, &with_fact(), json!({"method": method, "budget": budget, "question": question})).unwrap();
            let Some(Source::Document(text)) = file.source().unwrap() else { panic!() };
            let tokens = sender.model().tokenizer.encode_text(&text).unwrap().len();
            let least = if ["summary", "notes"].contains(&method) { 1 } else { budget * 2 / 3 };
            assert!((least..=budget).contains(&tokens), "{method}: {tokens} of {budget}");
            assert_eq!(answer(&receiver, &open(&receiver, &file).unwrap()).tokens.len(), 12);
        }
    }
}

#[test]
fn the_whole_text_and_the_text_of_a_kv_file_give_the_documents_own_answer() {
    let (sender, receiver, text) = (on_cpu("qwen3"), on_cpu("llama"), with_fact());
    let expected = bits(&answer(&receiver, &from_text(&receiver, &text)));
    let files =
        [json!({"method": "text"}), json!({"method": "text", "codec": "zstd"}), json!({"keep": 0.2, "bits": 2})]
            .map(|fields| pack(&sender, &text, fields).unwrap());
    for (file, read_instead) in files.iter().zip([false, false, true]) {
        let context = open(&receiver, file).unwrap();
        assert_eq!((context.kv_unused(), bits(&answer(&receiver, &context))), (read_instead, expected.clone()));
    }
    assert!(files[1].as_bytes().len() < files[0].as_bytes().len() / 2);

    let refusal = open(&receiver, &pack(&sender, &text, json!({"no_text": true})).unwrap()).err().unwrap();
    assert!(
        matches!(&refusal, Error::Refused(why) if why.contains("other weights") && why.contains("qwen3")),
        "{refusal}"
    );
}

#[test]
fn what_is_sent_is_part_of_the_document() {
    let (engine, document) = (on_cpu("qwen3"), with_fact());
    assert!(document.starts_with(&sent(&engine, json!({"method": "truncate", "budget": 50}))));
    assert_eq!(sent(&engine, json!({"method": "truncate", "budget": 5000})), document.trim());
    assert_eq!(sent(&engine, json!({"method": "prune", "budget": 5000})), document.trim());

    let mut words = document.split_whitespace();
    let pruned = sent(&engine, json!({"method": "prune", "budget": 100}));
    assert!(pruned.split_whitespace().all(|word| words.any(|later| later == word)), "{pruned}");

    assert!(sent(&engine, json!({"method": "extract", "budget": 40})).contains(FACT));
    let aware = sent(&engine, json!({"method": "extract", "budget": 30, "question": "What does line 27 say?"}));
    assert_eq!(aware, "Line 27 says that the café opens at 21.");
}

#[test]
fn a_digest_gives_its_own_passages_within_its_limits() {
    let (engine, document) = (on_cpu("qwen3"), with_fact());
    let mut fetched = 0;
    for (lookups, bytes) in [(1, 2000), (3, 150), (6, 1000)] {
        let fields = json!({"method": "digest", "budget": 300, "max_lookups": lookups, "max_fetch_bytes": bytes});
        let context = open(&engine, &pack(&engine, &document, fields).unwrap()).unwrap();
        for question in ["Where is the key?", "When?", "Who keeps it?", "Why is that so?"] {
            let prompt = context.ask(question).unwrap();
            let spelled = engine.model().tokenizer.decode(&prompt.tokens[context.positions()..], true);
            let passages: Vec<_> =
                spelled.split("\n\nQuestion: ").next().unwrap().split("\n\nPassage ").skip(1).collect();
            let passages: Vec<_> = passages.iter().map(|passage| passage.split_once(":\n").unwrap().1).collect();
            assert!(
                passages.len() <= lookups && passages.iter().all(|passage| document.contains(passage)),
                "{spelled}"
            );
            assert!(prompt.fetched_bytes <= bytes && prompt.fetched_bytes == passages.concat().len());
            fetched += prompt.fetched_bytes;
        }
    }
    assert!(fetched > 0);
}
