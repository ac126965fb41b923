//! Greedy clients take every place in the queue, every slot in the batch and all memory for contexts, and another
//! client must still be served.

use std::net::TcpStream;
use std::thread;

use reqwest::Method;
use serde_json::{Value, json};

use super::cases::{CHAT, CONTEXTS, Cases, ContextCase, bytes, chat, context_id};
use super::findings::{Check, Findings, Outcome};
use super::server::Server;
use crate::http::with;

/// With the stream that keeps a context busy, these fill the default queue of 1,024.
const WIDE_STREAMS: usize = 7;
const WIDEST_N: usize = 128;
const PROBES: usize = 20;
/// A probe may wait for a page, which some reply frees or needs within 64 steps, and then for the short requests that
/// are ahead of it.
pub const MAX_PROBE_STEPS: u64 = 128;

/// Returns the most steps that a one-token request took meanwhile.
pub fn crowd(server: &Server, cases: &Cases, findings: &Findings) -> Outcome<u64> {
    let store = |case: &ContextCase| context_id(&server.call(Method::POST, CONTEXTS, bytes(&case.creation))?);
    let [busy, waiting] = &cases.large_contexts[..] else { unreachable!("the cases have two large contexts") };
    let [on_busy, on_waiting] = [store(busy)?, store(waiting)?].map(|id| json!({"context": id}));

    let mut unread = vec![endless_stream(server, on_busy.clone())?];
    for _ in 0..WIDE_STREAMS {
        unread.push(endless_stream(server, json!({}))?);
    }
    thread::scope(|scope| {
        let waiter = scope.spawn(|| waiting.question.check(server, on_waiting));
        let steps = (0..PROBES).map(|number| probe(server, number)).collect::<Outcome<Vec<u64>>>();
        findings.record("chats beside a context that waits", busy.question.check(server, on_busy));
        let kind = if waiter.is_finished() { "chats on a context" } else { "contexts that waited for memory" };
        drop(unread);
        findings.record(kind, waiter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));

        let most = steps?.into_iter().max().unwrap_or(0);
        Check::Fairness.require(most <= MAX_PROBE_STEPS, || format!("a one-token request took {most} steps"))?;
        Ok(most)
    })
}

/// A wide request that runs to the end of the context, and whose client reads only the status line.
fn endless_stream(server: &Server, more: Value) -> Outcome<TcpStream> {
    let endless = json!({"n": WIDEST_N, "max_tokens": -1, "ignore_eos": true, "top_logprobs": 20, "stream": true});
    server.leave_unread(CHAT, &bytes(&with(&with(&chat("Tell a story."), endless), more)))
}

fn probe(server: &Server, number: usize) -> Outcome<u64> {
    server.steps_for("/v1/completions", bytes(&json!({"prompt": format!("Question {number}"), "max_tokens": 1})))
}
