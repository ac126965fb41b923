//! Compares a drafter's acceptance length with the one that `scripts/train_drafter.py` measured in the reference code.
//!
//! `cargo run --release -p rekindle-engine --example acceptance FOLDER`

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use rekindle_engine::{Draft, Drafting, Engine, Options, Request};
use rekindle_kernels::Format;
use rekindle_models::Checkpoint;
use serde_json::{Value, from_value};

fn main() -> Result<(), Box<dyn Error>> {
    let folder = env::args().nth(1).ok_or("give the drafter's folder")?;
    let reference: Value = serde_json::from_slice(&fs::read(Path::new(&folder).join("acceptance.json"))?)?;
    let target = Checkpoint::open(&from_value::<String>(reference["target"].clone())?, None)?;
    let (prompts, tokens): (Vec<Vec<u32>>, usize) =
        (from_value(reference["prompts"].clone())?, from_value(reference["tokens"].clone())?);
    let expected: f64 = from_value(reference["acceptance_length"].clone())?;

    for format in [Format::F32, Format::Bf16] {
        let options = Options { format: Some(format), draft: Draft::Model(folder.clone()), ..Options::default() };
        let engine = Engine::load(&target, &options)?;
        for prompt in &prompts {
            let request = Request { max_tokens: Some(tokens), ignore_eos: true, ..Request::new(prompt.clone()) };
            engine.submit(Request { drafting: Drafting::AllModel, ..request })?.wait()?;
        }
        let counts = engine.stats().drafts;
        let length = 1.0 + counts.accepted_tokens() as f64 / counts.drafts as f64;
        println!("{format}: {length:.3} tokens a round over {} rounds; the reference has {expected:.3}", counts.drafts);
        if (length / expected - 1.0).abs() > 0.03 || length <= 1.2 {
            return Err("the two differ by more than 3%, or a round yields no more than 1.2 tokens".into());
        }
    }
    Ok(())
}
