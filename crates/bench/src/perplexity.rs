//! `bench perplexity`: how well the model predicts a text, to compare weight formats and engines.
//!
//! The method is that of llama.cpp's `llama-perplexity`, so that both give a figure for the same tokens.

use anyhow::{Result, ensure};
use rekindle_engine::{Engine, Options, Request};
use rekindle_models::Checkpoint;
use serde::Serialize;

use crate::method::{self, BOOTSTRAP};
use crate::report::{Chart, Line, Lines, Report, Subject, Table};

/// How the text is cut.
#[derive(Clone, Copy)]
pub struct Plan {
    /// Tokens in a chunk. Its first half is only context.
    pub context: usize,
    pub most_chunks: Option<usize>,
}

#[derive(Serialize)]
pub struct Results {
    #[serde(flatten)]
    subject: Subject,
    context: usize,
    scored_tokens: usize,
    perplexity: f64,
    /// From resampling whole chunks. It says how the figure depends on the text, not how two formats differ on it.
    interval_95: Option<[f64; 2]>,
    /// Each chunk's mean negative log-probability.
    chunk_losses: Vec<f64>,
}

pub fn run(checkpoint: &Checkpoint, options: &Options, text: &str, plan: Plan) -> Result<Results> {
    let (tokenizer, context) = (checkpoint.tokenizer()?, plan.context);
    let opening = tokenizer.leading_tokens()?;
    // A file's last line break is no part of its text.
    let tokens = [opening.clone(), tokenizer.encode_text(text.strip_suffix('\n').unwrap_or(text))?].concat();
    let count = (tokens.len() / context).min(plan.most_chunks.unwrap_or(usize::MAX));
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
    Ok(Results {
        subject: Subject::new(engine.model()),
        context,
        scored_tokens: count * (context - 1 - context / 2),
        perplexity: perplexity(&chunk_losses),
        interval_95: BOOTSTRAP.interval(std::slice::from_ref(&chunk_losses), |losses| perplexity(&losses)),
        chunk_losses,
    })
}

fn perplexity(losses: &[f64]) -> f64 {
    (losses.iter().sum::<f64>() / losses.len() as f64).exp()
}

impl Report for Results {
    const NAME: &str = "perplexity";

    fn subject(&self) -> &Subject {
        &self.subject
    }

    fn table(&self) -> Table {
        let row = vec![
            format!("{} of {} tokens", self.chunk_losses.len(), self.context),
            self.scored_tokens.to_string(),
            format!("{:.4}", self.perplexity),
            self.interval_95.map_or(String::new(), |[low, high]| format!("{low:.2} to {high:.2}")),
        ];
        Table {
            headings: ["chunks", "scored tokens", "perplexity", "95% interval"].map(String::from).into(),
            rows: vec![row],
        }
    }

    fn notes(&self) -> Vec<String> {
        vec!["Lower is better. Compare only figures for the same text, chunks and tokenizer.".to_owned()]
    }

    fn chart(&self) -> impl Chart {
        // The axis is logarithmic, and has a tick at each point.
        let total = self.chunk_losses.len();
        let counts = (1..=total).filter(|&count| count == total || (count.is_power_of_two() && 3 * count <= 2 * total));
        let points = counts.map(|count| (count as f64, perplexity(&self.chunk_losses[..count]))).collect();
        Lines {
            x_axis: "chunks read",
            y_axis: "perplexity",
            lines: vec![Line { name: self.subject.model.clone(), points }],
        }
    }
}
