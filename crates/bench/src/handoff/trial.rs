//! One document under one condition: the sender packs it, and the receiver answers its questions.

use std::cell::Cell;
use std::env;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::Result;
use rekindle_engine::{Engine, FinishReason, Request};
use rekindle_handoff::{Agent, Context, ContextFile, Packer, Recipe};
use rekindle_models::Conversation;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::conditions::{Condition, IN_MEMORY};
use super::task::Document;
use crate::method::kv_bytes;
use crate::process::ScratchFolder;
use crate::squad::Question;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Trial {
    /// One for each question.
    pub answers: Vec<Answer>,
    /// One, or if the condition is aware, one for each question.
    pub payloads: Vec<Payload>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Answer {
    pub text: String,
    pub tokens: Vec<u32>,
    pub right: bool,
    /// The model stopped by itself.
    pub ended: bool,
    pub fetched_bytes: usize,
}

/// What was sent, and the times of the first question about it, which runs alone.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Payload {
    pub bytes: usize,
    pub kv_bytes: Option<usize>,
    /// What the receiver held while it decoded: its weights, and the KV of that question.
    pub memory_bytes: usize,
    pub packing_ms: f64,
    /// Both run from the moment that the receiver has the payload.
    pub first_token_ms: f64,
    pub answer_ms: f64,
}

impl Trial {
    pub fn right(&self) -> usize {
        self.answers.iter().filter(|answer| answer.right).count()
    }
}

pub(super) struct Bench {
    receiver: Engine,
    answer_tokens: usize,
    folder: ScratchFolder,
    /// Each payload is received under a salt of its own, and so cold.
    received: Cell<u64>,
}

impl Bench {
    pub fn new(receiver: Engine, answer_tokens: usize) -> Result<Self> {
        // Hashing the weights is done once in a process, and is no part of any hand-off.
        receiver.model().fingerprint()?;
        let folder = ScratchFolder::new("rekindle-handoff-", &env::temp_dir())?;
        Ok(Self { receiver, answer_tokens, folder, received: Cell::new(0) })
    }

    pub fn run(&self, packer: &mut Packer, document: &Document, condition: &Condition) -> Result<Trial> {
        let mut trial = Trial::default();
        for questions in document.questions.chunks(if condition.aware { 1 } else { document.questions.len() }) {
            let question = condition.aware.then(|| questions[0].text.clone());
            let recipe = condition.recipe.clone().map(|recipe| Recipe { question, ..recipe });
            let (start, path) = (Instant::now(), self.folder.path().join("payload.ctx"));
            let file = recipe.map(|recipe| packer.pack(&recipe)).transpose()?;
            let through_file = condition.name != IN_MEMORY;
            file.iter().filter(|_| through_file).try_for_each(|file| file.save(&path))?;
            let mut payload = file.as_ref().map_or_else(Payload::default, |file| {
                let described = file.describe();
                Payload {
                    bytes: described.bytes - described.passage_bytes,
                    kv_bytes: described.kv.map(|_| described.kv_bytes),
                    packing_ms: milliseconds(start.elapsed() + packer.time_saved()),
                    ..Payload::default()
                }
            });
            let arrive = || match file {
                Some(_) if through_file => Ok(Some(ContextFile::read(File::open(&path)?)?)),
                file => Ok(file),
            };
            trial.answers.extend(self.receive(arrive, questions, &mut payload)?);
            trial.payloads.push(payload);
        }
        Ok(trial)
    }

    fn receive(
        &self,
        arrive: impl FnOnce() -> Result<Option<ContextFile>>,
        questions: &[Question],
        payload: &mut Payload,
    ) -> Result<Vec<Answer>> {
        let cache_salt = Some(self.received.replace(self.received.get() + 1).to_string());
        let agent = Agent::new(self.receiver.clone()).salted(cache_salt.clone());
        let settings = Request { max_tokens: Some(self.answer_tokens), cache_salt, ..Request::default() };
        let start = Instant::now();
        let context = arrive()?.map(|file| Context::open(&agent, &file)).transpose()?;
        let prepare = |question: &Question| -> Result<_> {
            let Some(context) = &context else { return Ok((self.unaided(question, settings.clone())?, 0)) };
            let prompt = context.ask(&question.text)?;
            let fetched_bytes = prompt.fetched_bytes;
            Ok((prompt.request(settings.clone()), fetched_bytes))
        };

        let (request, fetched_bytes) = prepare(&questions[0])?;
        let (submitted, own_tokens) = (start.elapsed(), request.prompt.len());
        let first = self.receiver.submit(request)?.wait()?;
        let model = self.receiver.model();
        let (format, own_tokens) = (model.placement.format, own_tokens + first.tokens.len());
        payload.first_token_ms = milliseconds(submitted + first.finish.first_token);
        payload.answer_ms = milliseconds(submitted + first.finish.total);
        payload.memory_bytes = model.storage.bytes
            + kv_bytes(&model.kv_groups, format, model.placement.kv, own_tokens)
            + model.placement.layout.state_bytes()
            + context.as_ref().map_or(0, Context::kv_bytes);

        // Batching changes no token, so the others may run together.
        let (requests, fetched): (Vec<_>, Vec<_>) = questions[1..].iter().map(prepare).collect::<Result<_>>()?;
        let others = self.receiver.submit_all(requests)?.into_iter().map(|stream| stream.wait());
        let replies = [Ok(first)].into_iter().chain(others).zip([fetched_bytes].into_iter().chain(fetched));
        let judged = replies.zip(questions).map(|((reply, fetched_bytes), question)| {
            let reply = reply?;
            let (text, tokens) = (reply.text(), reply.tokens.iter().map(|token| token.id).collect());
            let ended = reply.finish.reason == FinishReason::Stop;
            Ok(Answer { right: question.is_answered_by(&text), text, tokens, ended, fetched_bytes })
        });
        judged.collect()
    }

    fn unaided(&self, question: &Question, settings: Request) -> Result<Request> {
        let model = self.receiver.model();
        let conversation = Conversation::new(vec![json!({"role": "user", "content": question.text})]);
        Ok(Request { prompt: model.chat_template()?.encode(&model.tokenizer, &conversation)?, ..settings })
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
