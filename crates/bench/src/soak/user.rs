//! One client of a soak: what it sends, and which contexts it was promised.

use std::net::TcpStream;

use fastrand::Rng;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::cases::{CHAT, CONTEXTS, Case, Cases, ContextCase, DECIDE, IMPORT, bytes, context_id};
use super::findings::{Check, Findings, Outcome};
use super::server::{Server, answered};
use crate::http::with;

/// Each has its own copy of every document in the cache.
const TENANTS: usize = 3;

pub struct User<'a> {
    cases: &'a Cases,
    rng: Rng,
    /// Its first context, which it keeps to the end, so that it has to outlive the kill.
    kept: Option<Held<'a>>,
    /// Its latest one, which it deletes before it makes another.
    passing: Option<Held<'a>>,
    /// The first and the latest whose deletion was acknowledged.
    deleted: Vec<String>,
    /// The connection of its latest stream that it never reads.
    unread: Option<TcpStream>,
}

#[derive(Clone)]
struct Held<'a> {
    id: String,
    case: &'a ContextCase,
}

impl<'a> User<'a> {
    pub fn new(cases: &'a Cases, seed: u64) -> Self {
        Self { cases, rng: Rng::with_seed(seed), kept: None, passing: None, deleted: Vec::new(), unread: None }
    }

    /// Does one thing, chosen at random.
    pub fn act(&mut self, server: &Server, findings: &Findings) {
        let (kind, outcome) = match self.rng.u32(..100) {
            0..30 => ("chats", self.chat(server, &self.cases.chats)),
            30..33 => ("wide chats", self.chat(server, &self.cases.wide_chats)),
            33..36 => ("unread streams", self.leave_unread(server)),
            36..48 => ("decisions", self.choose(&self.cases.decisions).check(server, self.tenant())),
            48..72 => self.use_contexts(server),
            72..86 => ("disconnects", self.disconnect(server)),
            86..98 => ("malformed requests", self.misbehave(server)),
            _ => ("resets asked for under load", server.call(Method::POST, self.reset_route(), Vec::new()).map(drop)),
        };
        findings.record(kind, outcome);
    }

    /// Checks every context that it holds, and that those it deleted stay deleted.
    pub fn audit(&self, server: &Server, findings: &Findings, kind: &'static str) {
        for held in self.kept.iter().chain(&self.passing) {
            findings.record(kind, held.download(server));
        }
        for id in &self.deleted {
            let gone = server.try_call(Method::GET, &format!("{CONTEXTS}/{id}"), Vec::new()).and_then(|(status, _)| {
                Check::Contexts.require(status == StatusCode::NOT_FOUND, || format!("{id} was deleted, and is back"))
            });
            findings.record("deletions that held", gone);
        }
    }

    fn choose<T>(&mut self, all: &'a [T]) -> &'a T {
        &all[self.rng.usize(..all.len())]
    }

    fn tenant(&mut self) -> Value {
        json!({"cache_salt": format!("tenant {}", self.rng.usize(..TENANTS))})
    }

    fn reset_route(&mut self) -> &'static str {
        if self.rng.bool() { "/reset_prefix_cache" } else { "/reset_prefix_cache?reset_external=true" }
    }

    fn chat(&mut self, server: &Server, cases: &'a [Case]) -> Outcome {
        self.choose(cases).check(server, with(&self.tenant(), json!({"stream": self.rng.bool()})))
    }

    fn leave_unread(&mut self, server: &Server) -> Outcome {
        let body = with(&self.choose(&self.cases.wide_chats).body, json!({"stream": true, "top_logprobs": 20}));
        self.unread = Some(server.leave_unread(CHAT, &bytes(&body))?);
        Ok(())
    }

    fn use_contexts(&mut self, server: &Server) -> (&'static str, Outcome) {
        let held = self.passing.clone().filter(|_| self.rng.bool()).or_else(|| self.kept.clone());
        match (held, self.rng.u32(..6)) {
            (Some(held), 0..3) => (
                "chats on a context",
                held.case.question.check(server, with(&self.tenant(), json!({"context": held.id}))),
            ),
            (Some(held), 3) => ("contexts downloaded", held.download(server)),
            _ => match self.passing.take() {
                Some(held) => ("contexts deleted", self.delete(server, held.id)),
                None if self.rng.bool() => ("contexts created", self.store(server, CONTEXTS)),
                None => ("contexts imported", self.store(server, IMPORT)),
            },
        }
    }

    fn store(&mut self, server: &Server, route: &str) -> Outcome {
        let case = self.choose(&self.cases.contexts);
        let body = if route == IMPORT { case.file.clone() } else { bytes(&with(&case.creation, self.tenant())) };
        let held = Held { id: context_id(&server.call(Method::POST, route, body)?)?, case };
        *(if self.kept.is_none() { &mut self.kept } else { &mut self.passing }) = Some(held);
        Ok(())
    }

    fn delete(&mut self, server: &Server, id: String) -> Outcome {
        server.call(Method::DELETE, &format!("{CONTEXTS}/{id}"), Vec::new())?;
        self.deleted.truncate(1);
        self.deleted.push(id);
        Ok(())
    }

    /// Leaves in the middle of a request, right after it, or in the middle of its answer.
    fn disconnect(&mut self, server: &Server) -> Outcome {
        let context = self.choose(&self.cases.contexts);
        let post = |case: &Case, more| server.raw_request(case.route, &bytes(&with(&case.body, more)));
        // Nobody learns the id of a context whose client has left, so it has to expire.
        let (request, listen) = match self.rng.u32(..6) {
            0 => (server.raw_request(&format!("{IMPORT}?ttl=1"), &context.file), 0),
            1 => (server.raw_request(CONTEXTS, &bytes(&with(&context.creation, json!({"ttl": 1})))), 0),
            2 => (post(self.choose(&self.cases.decisions), self.tenant()), 0),
            _ => (post(self.choose(&self.cases.chats), json!({"stream": true})), self.rng.u64(..1500)),
        };
        let cut_short = listen == 0 && self.rng.bool();
        server.hang_up(&request[..if cut_short { self.rng.usize(..request.len()) } else { request.len() }], listen)?;
        Ok(())
    }

    fn misbehave(&mut self, server: &Server) -> Outcome {
        let (chat, context) = (&self.choose(&self.cases.chats).body, self.choose(&self.cases.contexts));
        let (route, body) = match self.rng.u32(..11) {
            0 => (CHAT, bytes(chat)[..self.rng.usize(..100)].to_vec()),
            1 => (CHAT, Vec::from_iter((0..200).map(|_| self.rng.u8(..)))),
            2 => (CHAT, format!(r#"{{"messages": {}"#, "[".repeat(200)).into_bytes()),
            3 => (CHAT, bytes(&with(chat, json!({"temperature": -1})))),
            4 => (CHAT, bytes(&with(chat, json!({"context": "ctx_0"})))),
            5 => (CHAT, bytes(&with(chat, json!({"response_format": {"type": "json_object", "schema": {"type": 7}}})))),
            6 => ("/v1/completions", bytes(&json!({"prompt": [u32::MAX]}))),
            7 => (DECIDE, bytes(&json!({"state": "Hello", "questions": {"mood": {"type": "guess"}}}))),
            8 => (CONTEXTS, bytes(&with(&context.creation, json!({"bits": 5})))),
            9 => {
                let mut damaged = context.file.clone();
                damaged[self.rng.usize(..context.file.len())] ^= 1 << self.rng.u8(..8);
                (IMPORT, damaged)
            }
            _ => {
                let heard = server.hang_up(b"this is not HTTP\r\n\r\n", 12)?;
                return Check::Statuses.require(heard == b"HTTP/1.1 400", || "what is not HTTP got no 400".into());
            }
        };
        let (status, body) = server.try_call(Method::POST, route, body)?;
        Check::Statuses.require(status.is_client_error(), || answered(route, status, &body))
    }
}

impl Held<'_> {
    fn download(&self, server: &Server) -> Outcome {
        let file = server.call(Method::GET, &format!("{CONTEXTS}/{}/file", self.id), Vec::new())?;
        Check::Contexts.require(file == self.case.file, || format!("{} is not the file of an idle server", self.id))
    }
}
