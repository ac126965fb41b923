//! Reads a document once, then streams one answer and gathers several more as one batch.
//!
//!     cargo run --release --example questions [MODEL]

use rekindle::{Generation, Model};

fn main() -> rekindle::Result<()> {
    let name = std::env::args().nth(1).unwrap_or(rekindle::DEFAULT_MODEL.to_owned());
    let document = Model::load(&name)?.document(include_str!("../../../examples/handbook.md"))?;
    let generation = Generation::default().max_tokens(64);

    for piece in document.ask("How many days of leave do I get?", &generation)? {
        print!("{}", piece?);
    }
    println!();

    // Replies that are started before any is awaited run together, and each is the same as it would be alone.
    let questions = ["When is payday?", "How long is the probation period?", "What is the yearly learning budget?"];
    let replies =
        questions.iter().map(|question| document.ask(question, &generation)).collect::<Result<Vec<_>, _>>()?;
    for reply in replies {
        let answer = reply.wait()?;
        println!("{} ({} of {} tokens reused)", answer.text, answer.cached_tokens, answer.prompt_tokens);
    }
    Ok(())
}
