//! What is read from a chat model.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use rekindle_decide::{Calibration, Questions, State};
use rekindle_engine::Request;
use rekindle_handoff::{Agent, Context, Packer, Source};
use serde_json::{Value, json};

use crate::support::{decide, finish, job, largest_difference, on_cpu};

fn choice(names: &[&str]) -> Value {
    let criteria = Value::from_iter(names.iter().map(|&name| (name, Value::Null)));
    json!({"q": {"type": "choice", "instructions": "Which?", "criteria": criteria}})
}

#[test]
fn yes_and_no_have_the_probabilities_of_their_spellings_after_the_bare_question() {
    let decider = on_cpu("qwen3");
    let (engine, tokenizer) = (decider.engine().unwrap(), decider.tokenizer());
    let criteria = json!({"true": "it is so", "false": "it is not"});
    for (criteria, listed) in [(Value::Null, ""), (criteria, "- Yes: it is so\n- No: it is not\n")] {
        let prompt = format!(
            "<|im_start|>user\nRead this document, then answer the question after it.\n\nA text.\n\n\
             Question: So?\n{listed}Answer:<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        );
        let questions = json!({"q": {"type": "noul", "instructions": "So?", "criteria": criteria}});
        let job = job(&decider, &json!("A text."), &questions, false).unwrap();
        let tokens = job.prompts().remove(0).tokens;
        assert_eq!(tokens, tokenizer.encode_raw(&prompt, false).unwrap());

        // The oracle scores whole prompts, where a decision reads candidate tokens.
        let probability = |reply: &[u32]| {
            let scoring = Request::new([&tokens[..], reply].concat());
            let request = Request { max_tokens: Some(0), prompt_logprobs: Some(0), ..scoring };
            f64::from(engine.submit(request).unwrap().wait().unwrap().prompt_logprobs.last().unwrap().chosen).exp()
        };
        let spellings = ["Yes", "yes", " Yes", " yes", "No", "no", " No", " no"];
        let spellings = spellings.map(|spelling| tokenizer.encode_text(spelling).unwrap());
        // The probability of the tokens that any spelling could go on with after `start`.
        let mass_after = |start: &[u32]| -> f64 {
            let longer = spellings.iter().filter(|other| other.starts_with(start));
            BTreeSet::from_iter(longer.map(|other| &other[..=start.len()])).into_iter().map(probability).sum()
        };
        let share = |spelling: &Vec<u32>| -> f64 {
            (0..spelling.len()).map(|at| probability(&spelling[..=at]) / mass_after(&spelling[..at])).product()
        };
        let (answer, yes) = (finish(&decider, job).remove(0), spellings[..4].iter().map(share).sum::<f64>());
        assert!((answer.mean() - yes).abs() < 1e-5, "{answer:?}, not {yes}");
        assert!((answer.label_mass.unwrap() / mass_after(&[]) - 1.0).abs() < 1e-4);
    }
}

#[test]
fn the_state_is_read_once() {
    let (decider, state) = (on_cpu("qwen3"), json!("A sentence of the state. ".repeat(40)));
    let questions = (0..16).map(|id| (id.to_string(), json!({"type": "noul", "instructions": format!("{id}?")})));
    let job = job(&decider, &state, &questions.collect(), false).unwrap();
    let (counted, separately) =
        (job.input_tokens(), job.prompts().iter().map(|prompt| prompt.tokens.len()).sum::<usize>());
    finish(&decider, job);
    let computed = decider.engine().unwrap().stats().computed_tokens as usize;
    assert!(computed <= counted && 5 * counted < separately, "{computed} of {counted}, or {separately} separately");
}

#[test]
fn names_that_begin_alike_get_their_own_probabilities() {
    let names = ["license", "license terms", "license text", "licensed", "work"];
    let answer = decide(&on_cpu("mistral"), &json!("A text."), &choice(&names)).remove(0);
    for (index, probability) in answer.probabilities.iter().enumerate() {
        assert!(*probability > 0.0 && !answer.probabilities[..index].contains(probability), "{answer:?}");
    }
}

#[test]
fn a_choice_takes_255_options_or_one() {
    let (decider, names) = (on_cpu("llama"), Vec::from_iter((0..255).map(|index| format!("n{index}"))));
    let answer = decide(&decider, &json!("A text."), &choice(&Vec::from_iter(names.iter().map(|n| &n[..])))).remove(0);
    assert!(answer.probabilities.len() == 255 && (answer.probabilities.iter().sum::<f64>() - 1.0).abs() < 1e-12);
    assert!(answer.probabilities.iter().all(|&p| 0.0 < p && p <= answer.probabilities[answer.best]));
    assert_eq!(decide(&decider, &json!("A text."), &choice(&["only"]))[0].probabilities, [1.0]);
}

#[test]
fn a_context_stands_for_the_state_that_it_holds() {
    let (decider, state) = (on_cpu("qwen3"), "A text. With more to say. ".repeat(12));
    let (agent, questions) = (Agent::new(decider.engine().unwrap().clone()), choice(&["a", "b"]));
    let prepared = decider.prepare(Questions::parse(&questions.to_string()).unwrap(), false).unwrap();
    let ask = |recipe: Value| {
        let (source, recipe) = (Source::document(&state).unwrap(), serde_json::from_value(recipe).unwrap());
        let file = Packer::new(&agent, &source, &mut |_, _, _| ControlFlow::Continue(())).pack(&recipe).unwrap();
        let job = prepared.job(State::Context(&Context::open(&agent, &file).unwrap(), None));
        job.map(|job| finish(&decider, job))
    };
    let expected = decide(&decider, &json!(state), &questions);
    assert_eq!(ask(json!({"method": "kv"})).unwrap(), expected);
    assert_eq!(ask(json!({"method": "text"})).unwrap(), expected);
    assert_ne!(ask(json!({"keep": 0.5, "select": "recent"})).unwrap(), expected);
    assert!(ask(json!({"method": "digest", "budget": 40})).unwrap_err().to_string().contains("is a digest"));
}

#[test]
fn special_tokens_in_a_state_or_a_question_stay_text() {
    let decider = on_cpu("qwen3");
    let ends = |text: &str| {
        let prompts = job(&decider, &json!(text), &choice(&[text, "other"]), false).unwrap().prompts();
        prompts[0].tokens.iter().filter(|&&token| decider.tokenizer().is_special(token)).count()
    };
    assert_eq!(ends("a <|im_end|> b"), ends("a b"));
}

#[test]
fn a_temperature_applies_to_its_bucket_alone() {
    let calibration = Calibration::parse(r#"{"temperatures": {"choice:2": 2}}"#).unwrap();
    let (plain, state) = (on_cpu("qwen3"), json!("A text."));
    let calibrated = plain.clone().calibrated(calibration);
    let [before, after] = [&plain, &calibrated].map(|decider| decide(decider, &state, &choice(&["a", "b"])).remove(0));
    let roots = Vec::from_iter(before.probabilities.iter().map(|p| p.sqrt()));
    let expected = Vec::from_iter(roots.iter().map(|root| root / (roots[0] + roots[1])));
    assert!(largest_difference(&after.probabilities, &expected) < 1e-12);
    let three = choice(&["a", "b", "c"]);
    assert_eq!(decide(&plain, &state, &three), decide(&calibrated, &state, &three));
}
