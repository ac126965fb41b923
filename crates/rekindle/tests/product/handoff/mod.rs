//! Context files, from the sender's engine to the receiver's.

mod commands;
mod damage;
mod hybrids;
mod kv;
mod q8_kv;
mod released;
mod sender;
mod text;
mod windows;

use std::ops::ControlFlow;

use rekindle_engine::{Completion, Engine, Request};
use rekindle_handoff::{Agent, Context, ContextFile, Packer, Recipe, Result, Source};
use serde_json::Value;

use crate::support::{complete, request};

fn recipe(fields: Value) -> Recipe {
    serde_json::from_value(fields).unwrap()
}

/// Packs `text`, and reads the file back from its bytes.
fn pack(engine: &Engine, text: &str, fields: Value) -> Result<ContextFile> {
    let (agent, source, mut go_on) =
        (Agent::new(engine.clone()), Source::document(text)?, |_, _, _| ControlFlow::Continue(()));
    ContextFile::read(Packer::new(&agent, &source, &mut go_on).pack(&recipe(fields))?.as_bytes())
}

fn open(engine: &Engine, file: &ContextFile) -> Result<Context> {
    Context::open(&Agent::new(engine.clone()), file)
}

fn from_text(engine: &Engine, text: &str) -> Context {
    Context::of(&Agent::new(engine.clone()), Source::document(text).unwrap()).unwrap()
}

/// An odd `seed` samples, and an even one is greedy.
fn question(context: &Context, seed: u64) -> Request {
    context.ask(&format!("When does café {seed} open?")).unwrap().request(request(Vec::new(), 12, seed))
}

fn answer(engine: &Engine, context: &Context) -> Completion {
    complete(engine, &question(context, 0))
}

/// How far two contexts' log-probabilities of one long question lie apart, on average.
fn distance((first_engine, first): (&Engine, &Context), (second_engine, second): (&Engine, &Context)) -> f32 {
    let score = |engine, context: &Context| {
        let prompt = context.ask(&crate::support::document(2)).unwrap();
        let asked = prompt.tokens.len() - context.opening().tokens.len();
        let settings = Request { max_tokens: Some(0), prompt_logprobs: Some(0), ..Request::default() };
        let scores = complete(engine, &prompt.request(settings)).prompt_logprobs;
        scores[scores.len() + 1 - asked..].iter().map(|score| score.chosen).collect::<Vec<_>>()
    };
    let (first, second) = (score(first_engine, first), score(second_engine, second));
    assert_eq!(first.len(), second.len());
    first.iter().zip(&second).map(|(a, b)| (a - b).abs()).sum::<f32>() / first.len() as f32
}
