//! What is refused, by name and before any model work.

use rekindle_decide::{Calibration, Error, Questions};
use rekindle_models::EncoderCheckpoint;
use serde_json::{Value, json};

use crate::support::{edited, job, on_cpu};

#[track_caller]
fn assert_says(error: impl ToString, words: &str) {
    assert!(error.to_string().contains(words), "{:?} lacks {words:?}", error.to_string());
}

#[test]
fn a_wrong_question_is_named() {
    let many = Value::from_iter((0..256).map(|index| (index.to_string(), Value::Null)));
    for (question, words) in [
        (r#""Is it?""#, "questions.q is wrong: invalid type: string"),
        (r#"{"instructions": "?"}"#, "questions.q.type is null"),
        (r#"{"type": "box"}"#, "images are not supported"),
        (r#"{"type": "noul", "instructions": " "}"#, "questions.q asks nothing"),
        (r#"{"type": "noul", "instruction": "?"}"#, "questions.q has the field \"instruction\""),
        (r#"{"type": "noul", "instructions": 1}"#, "questions.q.instructions is 1"),
        (r#"{"type": "noul", "criteria": {"yes": "a"}}"#, "questions.q.criteria has the key \"yes\""),
        (r#"{"type": "choice"}"#, "questions.q.criteria is required"),
        (r#"{"type": "choice", "criteria": {}}"#, "has 0 options"),
        (r#"{"type": "choice", "criteria": ["a"]}"#, "expected an object"),
        (r#"{"type": "choice", "criteria": {"": null}}"#, "without a name"),
        (r#"{"type": "choice", "criteria": {"a": null, "a": "again"}}"#, "it has \"a\" twice"),
        (&json!({"type": "choice", "criteria": many}).to_string(), "has 256 options, but takes 1 to 255"),
        (r#"{"type": "score", "criteria": ["a", null]}"#, "questions.q.criteria[1] is empty"),
        (&json!({"type": "score", "criteria": vec!["a"; 11]}).to_string(), "has 11 levels"),
    ] {
        let questions = format!(r#"{{"fine": {{"type": "noul", "instructions": "?"}}, "q": {question}}}"#);
        assert_says(Questions::parse(&questions).unwrap_err(), words);
    }
    assert_says(Questions::parse("{}").unwrap_err(), "questions has 0 entries");
}

#[test]
fn what_is_too_long_is_refused_and_never_cut() {
    for name in ["qwen3", "decision", "laya"] {
        let decider = on_cpu(name);
        let blamed = |state: &str, instructions: &str| {
            let ask = |text: &str| json!({"type": "noul", "instructions": text});
            match job(&decider, &json!(state), &json!({"short": ask("?"), "long": ask(instructions)}), false) {
                Err(Error::TooLong { field, .. }) => field,
                other => panic!("{name}: {:?}", other.err()),
            }
        };
        let words = |count: usize| " the".repeat(count);
        assert_eq!(blamed(&words(200_000), "?"), "state");
        assert_eq!(blamed("a", &words(200_000)), "questions.long");
        assert_eq!(blamed(&words(decider.context_length() - 130), &words(100)), "questions.long");
        for (state, words) in [(json!(" "), "state is empty"), (json!(3), "state is 3")] {
            assert_says(
                job(&decider, &state, &json!({"q": {"type": "score", "criteria": ["a"]}}), false).err().unwrap(),
                words,
            );
        }
    }
}

#[test]
fn what_layas_own_runtime_would_cut_is_refused() {
    let decider = on_cpu("laya");
    let ask = |instructions: usize, options: usize, length: usize| {
        let criteria = Value::from_iter(('a'..).take(options).map(|c| (format!("{c}{}", " the".repeat(length)), ())));
        let question = json!({"type": "choice", "instructions": " the".repeat(instructions), "criteria": criteria});
        job(&decider, &json!("a"), &json!({"q": question}), false).map(drop)
    };
    ask(1, 1, 47).unwrap();
    assert_says(ask(1, 1, 48).unwrap_err(), "an option of 50 tokens");
    assert_says(ask(1, 20, 9).unwrap_err(), "has room for 8");
    assert_says(ask(190, 2, 1).unwrap_err(), "questions.q has instructions of");
}

#[test]
fn a_checkpoint_that_would_answer_wrongly_is_refused() {
    for (name, file, pointer, value, words) in [
        ("laya", "rl_agent_config.json", "/option_layout", json!("parallel"), "option_layout = \"parallel\""),
        ("laya", "rl_agent_config.json", "/head_layers", json!(1), "has no place in the model"),
        ("laya", "encoder/config.json", "/model_type", json!("bert"), "model_type = \"bert\""),
        ("laya", "encoder/config.json", "/intermediate_size", json!(40), "has the shape"),
        ("laya", "tokenizer/tokenizer_config.json", "/mask_token", Value::Null, "has no mask_token"),
        ("decision", "config.json", "/runtime_family", json!("qwen"), "runtime_family"),
        ("decision", "config.json", "/model_config", json!("../other.json"), "the model's own folder"),
        ("decision", "native/decision_config.json", "/arm", json!("top4"), "arm = \"top4\""),
        ("decision", "native/encoder/config.json", "/rope_scaling/rope_type", json!("linear"), "rope_type"),
    ] {
        let folder = edited(name, file, pointer, value);
        assert_says(EncoderCheckpoint::open(folder.path().to_str().unwrap(), None).unwrap_err(), words);
    }
}

#[test]
fn a_calibration_that_would_do_nothing_or_harm_is_refused() {
    assert_says(Calibration::parse(r#"{"temperatures": {"choice": 2}}"#).unwrap_err(), "the bucket \"choice\"");
    assert_says(Calibration::parse(r#"{"temperatures": {"noul:2": 0}}"#).unwrap_err(), "the temperature 0");
    assert_says(Calibration::parse("{}").unwrap_err(), "missing field `temperatures`");
}

#[test]
fn too_many_rotations_are_refused_by_their_number_alone() {
    let options = serde_json::Map::from_iter((0..255).map(|option| (format!("option {option}"), json!(null))));
    let question = json!({"type": "choice", "instructions": "?", "criteria": options});
    let questions = serde_json::Map::from_iter((1..=20).map(|index| (format!("q{index}"), question.clone())));
    // 17 × 255² is the first such sum above 2²⁰.
    let error = job(&on_cpu("qwen3"), &json!("a"), &questions.into(), true).err().unwrap();
    assert_says(error, "questions.q17 takes the questions beyond 1048576 tokens");
}
