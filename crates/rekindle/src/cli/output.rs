//! Prints a reply.

use std::io::{IsTerminal, stderr, stdout};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::ProgressBar;
use serde_json::json;

use super::{progress, stdio};
use crate::{Answer, Document, Error, ErrorKind, FinishReason, Reply};

/// Makes `reply` draw a bar while its prompt is read.
fn with_prefill_bar(reply: Reply) -> (Reply, ProgressBar) {
    let bar = progress::prefill();
    let drawn = bar.clone();
    let update = move |done, total| {
        drawn.set_length(total as u64);
        drawn.set_position(done as u64);
    };
    (reply.on_reading(update), bar)
}

/// Prints replies: as they stream, or each as one line of JSON at its end.
#[derive(Clone, Copy)]
pub struct Printer<'a> {
    pub json: bool,
    /// What the replies are about.
    pub document: Option<&'a Document>,
}

impl Printer<'_> {
    /// Prints the reply that `start` makes, and returns its text. That of an interrupted reply is what was shown.
    pub fn print(self, start: impl FnOnce() -> crate::Result<Reply>) -> anyhow::Result<String> {
        let searching = self.document.filter(|it| it.is_searched()).map(|_| progress::spinner("Searching".to_owned()));
        let (reply, mut shown) = (start(), String::new());
        drop(searching);
        let answer = match reply.map_err(anyhow::Error::from).and_then(|reply| stream(reply, self.json, &mut shown)) {
            Err(error) if error.downcast_ref().is_some_and(|it: &Error| it.kind() == ErrorKind::Interrupted) => {
                stdio::message("\n[stopped]");
                return Ok(shown);
            }
            answer => answer?,
        };
        if self.json {
            let mut object = to_json(&answer);
            if self.document.is_some() {
                object["sources"] = json!(answer.sources);
            }
            stdio::print(format!("{object}\n"))?;
        } else {
            stdio::print("\n")?;
            self.print_sources(&answer)?;
            print_ending(&answer);
        }
        Ok(answer.text)
    }

    /// Of one file that was read whole, only a terminal shows them, so that a script gets the bare answer.
    fn print_sources(self, answer: &Answer) -> anyhow::Result<()> {
        let lines = Vec::from_iter(answer.sources.iter().map(|source| format!("Source: {source}"))).join("\n");
        let has_several_files = self.document.and_then(|it| it.context.files()).is_some_and(|it| it.files().len() > 1);
        if lines.is_empty() {
            if answer.is_from_sections {
                progress::status("The documents are searched by their words, so name what you look for as they might.");
            }
        } else if answer.is_from_sections || has_several_files {
            stdio::print(format!("\n{lines}\n"))?;
        } else {
            progress::status(&format!("\n{lines}"));
        }
        Ok(())
    }
}

/// The reasoning is shown only on a terminal.
fn stream(reply: Reply, json: bool, shown: &mut String) -> anyhow::Result<Answer> {
    let (mut reply, bar) = with_prefill_bar(reply);
    let is_reasoning_shown = Arc::new(AtomicBool::new(false));
    if !json && stderr().is_terminal() {
        let (bar, is_shown) = (bar.clone(), is_reasoning_shown.clone());
        reply = reply.on_reasoning(move |piece| {
            if !is_shown.swap(true, Ordering::Relaxed) {
                bar.finish_and_clear();
                stdio::prompt("[thinking] ");
            }
            stdio::prompt(&without_escapes(piece));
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
            let piece = piece?;
            shown.push_str(&piece);
            print_text(piece)?;
        }
    }
    Ok(reply.wait()?)
}

/// For what a model or a file says.
pub fn print_text(text: String) -> anyhow::Result<()> {
    stdio::print(if stdout().is_terminal() { without_escapes(&text) } else { text })
}

/// A document may have a sequence that a terminal would obey, and the model may repeat it.
fn without_escapes(text: &str) -> String {
    text.replace(|character: char| character.is_control() && !"\n\t".contains(character), "")
}

fn print_ending(answer: &Answer) {
    if answer.finish_reason == FinishReason::Length {
        stdio::message(format_args!(
            "The reply was cut at {} tokens, by --max-tokens or the end of the context.",
            answer.tokens.len()
        ));
        if answer.text.is_empty() && !answer.reasoning.is_empty() {
            stdio::message("The model was still thinking; raise --max-tokens, or give --thinking off.");
        }
    }
    progress::status(&summary(answer));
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

/// Reads a document while its first question is still to come.
pub fn read_ahead(document: &Document) -> crate::Result<()> {
    document.read_ahead()?.map(|prefill| with_prefill_bar(prefill).0.wait()).transpose().map(drop)
}
