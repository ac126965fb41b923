//! Prints a reply.

use std::io::{IsTerminal, stderr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::ProgressBar;
use serde_json::json;

use super::{progress, stdio};
use crate::{Answer, FinishReason, Reply};

/// Makes `reply` draw a bar while its prompt is read.
pub fn with_prefill_bar(reply: Reply) -> (Reply, ProgressBar) {
    let bar = progress::prefill();
    let drawn = bar.clone();
    let update = move |done, total| {
        drawn.set_length(total as u64);
        drawn.set_position(done as u64);
    };
    (reply.on_reading(update), bar)
}

/// Streams the reply's answer, or prints one line of JSON at its end. Its reasoning is shown only on a terminal.
pub fn print(reply: Reply, json: bool) -> anyhow::Result<Answer> {
    let (mut reply, bar) = with_prefill_bar(reply);
    let is_reasoning_shown = Arc::new(AtomicBool::new(false));
    if !json && stderr().is_terminal() {
        let (bar, is_shown) = (bar.clone(), is_reasoning_shown.clone());
        reply = reply.on_reasoning(move |piece| {
            if !is_shown.swap(true, Ordering::Relaxed) {
                bar.finish_and_clear();
                stdio::prompt("[thinking] ");
            }
            stdio::prompt(piece);
        });
    }
    for piece in reply.by_ref() {
        if is_reasoning_shown.swap(false, Ordering::Relaxed) {
            stdio::prompt("\n\n");
        }
        if !bar.is_finished() {
            bar.finish_and_clear();
        }
        if !json {
            stdio::print(piece?)?;
        }
    }
    let answer = reply.wait()?;
    if json {
        stdio::print(format!("{}\n", to_json(&answer)))?;
    } else {
        stdio::print("\n")?;
        if answer.finish_reason == FinishReason::Length {
            stdio::message(format_args!(
                "The reply was cut at {} tokens, by --max-tokens or the end of the context.",
                answer.tokens.len()
            ));
            if answer.text.is_empty() && !answer.reasoning.is_empty() {
                stdio::message("The model was still thinking; raise --max-tokens, or give --thinking off.");
            }
        }
        progress::status(&summary(&answer));
    }
    Ok(answer)
}

fn to_json(answer: &Answer) -> serde_json::Value {
    let mut object = json!({
        "text": answer.text,
        "prompt_tokens": answer.prompt_tokens,
        "cached_tokens": answer.cached_tokens,
        "completion_tokens": answer.tokens.len(),
        "finish_reason": if answer.finish_reason == FinishReason::Stop { "stop" } else { "length" },
        "ttft_ms": answer.first_token_time.as_micros() as f64 / 1e3,
        "total_ms": answer.total_time.as_micros() as f64 / 1e3,
    });
    if !answer.reasoning.is_empty() {
        object["reasoning"] = answer.reasoning.as_str().into();
    }
    if let Some(logprobs) = answer.tokens.iter().map(|token| token.logprob).collect::<Option<Vec<f32>>>() {
        object["token_ids"] = answer.tokens.iter().map(|token| token.id).collect();
        object["logprobs"] = logprobs.into();
    }
    object
}

fn summary(answer: &Answer) -> String {
    let Answer { prompt_tokens, cached_tokens, first_token_time, total_time, .. } = answer;
    let read = prompt_tokens - cached_tokens;
    let start = format!("{read} tokens read, {cached_tokens} reused; first token in {first_token_time:.2?}");
    match answer.tokens.len() {
        0 | 1 => format!("[{start}]"),
        tokens => format!(
            "[{start}, then {:.1} tokens/s]",
            (tokens - 1) as f64 / (*total_time - *first_token_time).as_secs_f64()
        ),
    }
}
