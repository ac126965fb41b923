//! The sound requests of a soak, each with what an idle server answered.

use std::time::{Duration, Instant};

use reqwest::Method;
use serde_json::{Value, json};

use super::findings::{Check, Outcome};
use super::server::{Server, parse};
use crate::http::with;
use crate::text::{PASSAGES, QUESTIONS};

pub const CHAT: &str = "/v1/chat/completions";
pub const DECIDE: &str = "/v1/systemone";
pub const CONTEXTS: &str = "/v1/contexts";
pub const IMPORT: &str = "/v1/contexts/import";

const DOCUMENTS: usize = 12;
/// Each document has so many more characters than the one before it.
const DOCUMENT_STEP: usize = 130;
const WIDE_N: usize = 16;

pub struct Case {
    pub route: &'static str,
    pub body: Value,
    expected: Value,
}

pub struct ContextCase {
    pub creation: Value,
    pub file: Vec<u8>,
    /// Lacks the context's id.
    pub question: Case,
}

#[derive(Default)]
pub struct Cases {
    pub chats: Vec<Case>,
    pub wide_chats: Vec<Case>,
    pub decisions: Vec<Case>,
    pub contexts: Vec<ContextCase>,
    /// Two that do not fit the server's memory for contexts together.
    pub large_contexts: Vec<ContextCase>,
    /// The most tokens in a chat's prompt and reply.
    pub longest: usize,
    pub slowest: Duration,
}

impl Cases {
    /// Sends each request to the `idle` server, one at a time.
    pub fn answered_by(idle: &Server) -> Outcome<Self> {
        let mut cases = Self::default();
        let recipes = [json!({}), json!({"bits": 4}), json!({"keep": 0.5}), json!({"method": "text"})];
        for index in 0..DOCUMENTS {
            let (text, start) = (document(index), Instant::now());
            for (variant, settings) in samplings(index).into_iter().enumerate() {
                let body = with(&chat(&format!("{text}{}", QUESTIONS[(index + variant) % QUESTIONS.len()])), settings);
                let case = cases.learn(idle, CHAT, body, json!({}))?;
                cases.chats.push(case);
            }
            let case = cases.learn(idle, DECIDE, json!({"state": text, "questions": questions()}), json!({}))?;
            cases.decisions.push(case);
            if let Some(recipe) = recipes.get(index) {
                let case = cases.learn_context(idle, with(recipe, json!({"text": text})), index)?;
                cases.contexts.push(case);
            }
            cases.slowest = cases.slowest.max(start.elapsed());
        }
        for index in 0..2 {
            let body = with(&chat(&document(index)), json!({"seed": index, "temperature": 1, "n": WIDE_N}));
            let (longest, case) = (cases.longest, cases.learn(idle, CHAT, body, json!({}))?);
            // Its usage is that of all its replies, none of which is long.
            cases.longest = longest;
            cases.wide_chats.push(case);
            let case = cases.learn_context(idle, json!({"text": document(DOCUMENTS - 1 - index)}), index)?;
            cases.large_contexts.push(case);
        }
        Ok(cases)
    }

    fn learn_context(&mut self, idle: &Server, creation: Value, seed: usize) -> Outcome<ContextCase> {
        let id = context_id(&idle.call(Method::POST, CONTEXTS, bytes(&creation))?)?;
        let file = idle.call(Method::GET, &format!("{CONTEXTS}/{id}/file"), Vec::new())?;
        let asking = with(&chat("What is it about?"), json!({"seed": seed, "temperature": 0.8}));
        let question = self.learn(idle, CHAT, asking, json!({"context": id}))?;
        idle.call(Method::DELETE, &format!("{CONTEXTS}/{id}"), Vec::new())?;
        Ok(ContextCase { creation, file, question })
    }

    fn learn(&mut self, idle: &Server, route: &'static str, body: Value, more: Value) -> Outcome<Case> {
        let answer: Value = parse(&idle.call(Method::POST, route, bytes(&with(&body, more)))?)?;
        self.longest = self.longest.max(answer["usage"]["total_tokens"].as_u64().unwrap_or(0) as usize);
        Ok(Case { route, body, expected: said(&[answer]) })
    }
}

impl Case {
    /// Sends it with `more` fields, which must change nothing that it says.
    pub fn check(&self, server: &Server, more: Value) -> Outcome {
        let body = with(&self.body, more);
        let answer = server.call(Method::POST, self.route, bytes(&body))?;
        let parts = if body["stream"] == true { events(&answer)? } else { vec![parse(&answer)?] };
        let (got, expected) = (said(&parts), &self.expected);
        Check::Exactness.require(got == *expected, || {
            format!("{} said {:.200}, and when idle {:.200}", self.route, got.to_string(), expected.to_string())
        })
    }
}

fn document(index: usize) -> String {
    let passages = PASSAGES.chars().cycle().skip(index * 211).take((index + 2) * DOCUMENT_STEP);
    format!("Report {index}.\n{}", passages.collect::<String>())
}

pub fn chat(content: &str) -> Value {
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 12, "logprobs": true, "top_logprobs": 2})
}

/// The first is long enough to outgrow its pages, which is what makes a full server preempt.
fn samplings(seed: usize) -> [Value; 4] {
    [
        json!({"seed": seed, "temperature": 0.8, "top_p": 0.95, "max_tokens": 40, "ignore_eos": true}),
        json!({"temperature": 0, "repetition_penalty": 1.1}),
        json!({"seed": seed, "temperature": 1, "n": 2}),
        json!({"seed": seed, "temperature": 0.7, "response_format": {"type": "json_object"}}),
    ]
}

fn questions() -> Value {
    json!({
        "topic": {"type": "choice", "instructions": "What is it about?", "criteria": {"nature": null, "work": null}},
        "numbers": {"type": "noul", "instructions": "Does it give a number?"},
    })
}

fn events(stream: &[u8]) -> Outcome<Vec<Value>> {
    let mut data: Vec<&[u8]> = stream.split(|&byte| byte == b'\n').filter_map(|l| l.strip_prefix(b"data: ")).collect();
    Check::ServerErrors.require(data.pop().is_some_and(|last| last == b"[DONE]"), || "a stream broke off".into())?;
    let events: Vec<Value> = data.into_iter().map(parse).collect::<Outcome<_>>()?;
    match events.iter().find_map(|event| event.get("error")) {
        Some(error) => Err(Check::ServerErrors.broken(format!("a stream ended with {error}"))),
        None => Ok(events),
    }
}

/// What a response or its chunks say, without what depends on the cache and the clock.
fn said(parts: &[Value]) -> Value {
    if let [decision] = parts
        && let Some(answers) = decision.get("answers")
    {
        return answers.clone();
    }
    let mut replies: Vec<(String, Value, Vec<Value>)> = Vec::new();
    for choice in parts.iter().filter_map(|part| part["choices"].as_array()).flatten() {
        let index = choice["index"].as_u64().unwrap_or(0) as usize;
        replies.resize_with(replies.len().max(index + 1), Default::default);
        let (text, finish_reason, logprobs) = &mut replies[index];
        let message = choice.get("message").unwrap_or(&choice["delta"]);
        text.extend(["reasoning_content", "content"].iter().filter_map(|field| message[field].as_str()));
        finish_reason.clone_from(&choice["finish_reason"]);
        logprobs.extend(choice["logprobs"]["content"].as_array().into_iter().flatten().cloned());
    }
    json!(replies)
}

pub fn bytes(body: &Value) -> Vec<u8> {
    body.to_string().into_bytes()
}

pub fn context_id(description: &[u8]) -> Outcome<String> {
    let id = parse::<Value>(description)?["id"].as_str().map(str::to_owned);
    id.ok_or_else(|| Check::Contexts.broken("a context was acknowledged without an id"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_say_what_the_whole_does_and_one_bit_makes_a_difference() {
        let part = |field: &str, text: &str, logprobs: &[f64], finish_reason: Option<&str>| {
            let content = Vec::from_iter(logprobs.iter().map(|logprob| json!({"logprob": logprob})));
            let logprobs = json!({"content": content});
            json!({"choices": [{field: {"content": text}, "logprobs": logprobs, "finish_reason": finish_reason}]})
        };
        let whole = said(&[part("message", "ab", &[-0.5, -2.0], Some("stop"))]);
        let chunks = |last| said(&[part("delta", "a", &[-0.5], None), part("delta", "b", &[last], Some("stop"))]);
        assert_eq!(chunks(-2.0), whole);
        assert_ne!(chunks((-2.0_f64).next_up()), whole);
    }

    #[test]
    fn a_stream_that_breaks_off_or_carries_an_error_is_a_fault() {
        assert_eq!(events(b"data: {}\n\n:\n\ndata: [DONE]\n\n").unwrap(), [json!({})]);
        assert!(events(b"data: {}\n\n").is_err());
        assert!(events(b"data: {\"error\": {}}\n\ndata: [DONE]\n\n").is_err());
    }
}
