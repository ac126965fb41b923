//! `bench perplexity`: how well the model predicts a text, to compare weight formats and engines.
//!
//! The method is that of llama.cpp's `llama-perplexity`, so that both give a figure for the same tokens.

use anyhow::{Result, ensure};
use rekindle_engine::{Engine, Options, Request};
use rekindle_models::Checkpoint;
use serde_json::json;

use crate::method::{self, bracketed, mean, mean_interval};
use crate::report::{Line, Lines, Report, Row, Subject, Table};

/// The first half of each chunk of `context` tokens is not scored.
pub fn run(
    checkpoint: &Checkpoint,
    options: &Options,
    text: &str,
    context: usize,
    most_chunks: Option<usize>,
) -> Result<Report> {
    let tokenizer = checkpoint.tokenizer()?;
    let opening = tokenizer.leading_tokens()?;
    // A file's last line break is no part of its text.
    let tokens = [opening.clone(), tokenizer.encode_text(text.strip_suffix('\n').unwrap_or(text))?].concat();
    let count = (tokens.len() / context).min(most_chunks.unwrap_or(usize::MAX));
    ensure!(
        count > 0,
        "the text has {} tokens, and a chunk takes {context}; lengthen it or lower --chunk-tokens",
        tokens.len()
    );

    eprintln!("loading {}", checkpoint.name());
    let engine = Engine::load(checkpoint, &method::without_lower_tiers(options))?;
    engine.model().check_fits("a chunk", context)?;
    let mut chunk_losses = Vec::new();
    for chunk in tokens.chunks_exact(context).take(count) {
        let prompt = opening.iter().chain(chunk.iter().skip(opening.len())).copied().collect();
        let request = Request { max_tokens: Some(0), prompt_logprobs: Some(0), ..Request::new(prompt) };
        let scored = &engine.submit(request)?.wait()?.prompt_logprobs[context / 2..];
        chunk_losses.push(-scored.iter().map(|token| f64::from(token.chosen)).sum::<f64>() / scored.len() as f64);
        eprintln!("chunk {} of {count}: {:.4} so far", chunk_losses.len(), perplexity(&chunk_losses));
    }
    Ok(report(Subject::new(engine.model()), context, &chunk_losses))
}

fn perplexity(losses: &[f64]) -> f64 {
    mean(losses).exp()
}

/// `losses` has each chunk's mean negative log-probability.
fn report(subject: Subject, context: usize, losses: &[f64]) -> Report {
    let (chunks, scored_tokens) = (losses.len(), losses.len() * (context - 1 - context / 2));
    // It says how the figure depends on the text, not how two formats differ on it.
    let interval = mean_interval(losses).map(|ends| ends.map(f64::exp));
    let figures = json!({
        "context": context,
        "scored_tokens": scored_tokens,
        "perplexity": perplexity(losses),
        "interval_95": interval,
        "chunk_losses": losses,
    });
    let row = Row::new("chunks", format!("{chunks} of {context} tokens"))
        .cell("scored tokens", scored_tokens)
        .cell("perplexity", format!("{:.4}{}", perplexity(losses), bracketed(interval)));
    let notes = vec!["Lower is better. Compare only figures for the same text, chunks and tokenizer.".to_owned()];
    // The axis is logarithmic, and has a tick at each point.
    let counts = (1..=chunks).filter(|&count| count == chunks || (count.is_power_of_two() && 3 * count <= 2 * chunks));
    let points = counts.map(|count| (count as f64, perplexity(&losses[..count]))).collect();
    let lines = vec![Line { name: subject.model.clone(), points }];
    Report::new(subject, figures, Table::of([row]), notes, Lines { x_axis: "chunks read", y_axis: "perplexity", lines })
}
