//! The way from questions to a decision, as far as it is the same for every model.
//!
//! A *listing* is one question with its candidates in one order. A model gives a *reading* of each listing, and a
//! question's logits are the mean of its readings.

use std::sync::Arc;

use rekindle_handoff::Context;
use serde_json::Value;

use crate::answer::ordered_sum;
use crate::decider::Model;
use crate::question::has_content;
use crate::{Answer, Decider, Decision, Error, Question, Questions, Result, chat, encoder};

/// Bounds the memory and the tokenizing that one request can ask for, which rotations multiply.
const MAX_QUESTION_TOKENS: usize = 1 << 20;

/// What the questions are about.
pub enum State<'a> {
    /// A string, an object or an array, and the salt of the cache entries that it may share.
    Content(&'a Value, Option<String>),
    /// A document or a conversation that a chat model has read, and the salt.
    Context(&'a Context, Option<String>),
}

#[derive(Clone, Copy)]
pub(crate) struct Listing<'a> {
    pub question: &'a Question,
    /// Indices of its candidates.
    pub order: &'a [usize],
}

/// One logit for each candidate of a listing, in its order.
pub(crate) struct Reading {
    pub logits: Vec<f64>,
    pub label_mass: Option<f64>,
}

/// Questions, tokenized for one model. Clones share them.
#[derive(Clone)]
pub struct Prepared(Arc<Shared>);

struct Shared {
    questions: Questions,
    /// For each question.
    orders: Vec<Vec<Vec<usize>>>,
    temperatures: Vec<f64>,
    plan: Plan,
}

enum Plan {
    Chat(Arc<chat::Plan>),
    Encoder(Arc<encoder::Plan>),
}

/// Questions and a state that are known to fit the model.
pub struct Job {
    pub(crate) prepared: Prepared,
    pub(crate) asked: Asked,
}

pub(crate) enum Asked {
    Chat(Box<chat::Job>),
    Encoder(encoder::Rows),
}

/// One input of the model, as another engine would have to run it.
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// A chat model's candidate tokens, or the positions of an encoder's markers.
    pub read: Vec<u32>,
}

/// A job under way. Dropping it cancels the job.
pub struct Pending {
    pub(crate) prepared: Prepared,
    pub(crate) running: Running,
    pub(crate) input_tokens: usize,
}

pub(crate) enum Running {
    Chat(Box<chat::Running>),
    Encoder(encoder::Running),
}

/// Tokenizes each listing with `tokenize`, whose result has `length` tokens.
pub(crate) fn tokenize_all<'a, T>(
    listings: impl Iterator<Item = Listing<'a>>,
    tokenize: impl Fn(Listing) -> Result<T>,
    length: impl Fn(&T) -> usize,
) -> Result<Vec<T>> {
    let mut total = 0;
    let counted = |listing: Listing| {
        let tokenized = tokenize(listing)?;
        spend(&mut total, length(&tokenized), listing.question)?;
        Ok(tokenized)
    };
    listings.map(counted).collect()
}

/// Adds the `tokens` of `question` to a request's `total`, which has a limit.
fn spend(total: &mut usize, tokens: usize, question: &Question) -> Result<()> {
    *total += tokens;
    if *total > MAX_QUESTION_TOKENS {
        let reason = format!("takes the questions beyond {MAX_QUESTION_TOKENS} tokens in all; ask fewer at a time");
        return Err(Error::too_long(question.path(), reason));
    }
    Ok(())
}

impl Prepared {
    pub(crate) fn new(decider: &Decider, questions: Questions, rotations: bool) -> Result<Self> {
        // An encoder is given the options as listed, as it was in training.
        let sorted = decider.engine().is_some();
        let (mut orders, mut fewest_tokens) = (Vec::new(), 0);
        for question in questions.iter() {
            let own = question.orders(sorted, rotations);
            // Each listed candidate takes a token at least, so too many rotations are refused before they fill memory.
            spend(&mut fewest_tokens, own.len() * question.candidates.len(), question)?;
            orders.push(own);
        }
        let listings = questions.iter().zip(&orders);
        let listings =
            listings.flat_map(|(question, orders)| orders.iter().map(move |order| Listing { question, order }));
        let plan = match &decider.model {
            Model::Chat(engine) => Plan::Chat(Arc::new(chat::Plan::new(engine, listings)?)),
            Model::Encoder(encoder) => Plan::Encoder(Arc::new(encoder::Plan::new(encoder, listings)?)),
        };
        let temperatures =
            questions.iter().map(|question| decider.calibration.temperature(&question.bucket())).collect();
        Ok(Self(Arc::new(Shared { questions, orders, temperatures, plan })))
    }

    pub fn questions(&self) -> &[Question] {
        &self.0.questions
    }

    /// How many inputs of the model a job has in memory at once.
    pub fn width(&self) -> usize {
        match &self.0.plan {
            Plan::Chat(plan) => plan.width(),
            Plan::Encoder(_) => self.0.orders.iter().map(Vec::len).sum(),
        }
    }

    pub fn job(&self, state: State) -> Result<Job> {
        if let State::Content(content, _) = state
            && !has_content("state", content)?
        {
            return Err(Error::invalid("state", "is empty"));
        }
        let asked = match (&self.0.plan, state) {
            (Plan::Chat(plan), state) => Asked::Chat(Box::new(plan.job(state)?)),
            (Plan::Encoder(plan), State::Content(content, _)) => Asked::Encoder(plan.rows(content)?),
            (Plan::Encoder(_), State::Context(..)) => return Err(Error::context_for_an_encoder()),
        };
        Ok(Job { prepared: self.clone(), asked })
    }

    fn answers(&self, readings: &[Reading]) -> Vec<Answer> {
        let Shared { questions, orders, temperatures, .. } = &*self.0;
        let mut rest = readings;
        let answer = |((question, orders), &temperature): ((&Question, &Vec<Vec<usize>>), &f64)| {
            let readings = rest.split_off(..orders.len()).expect("each listing has a reading");
            let mut terms = vec![Vec::new(); question.candidates.len()];
            for (order, reading) in orders.iter().zip(readings) {
                order.iter().zip(&reading.logits).for_each(|(&candidate, &logit)| terms[candidate].push(logit));
            }
            let mean = |terms: Vec<f64>| ordered_sum(terms.into_iter()) / orders.len() as f64;
            let label_mass = readings.iter().map(|reading| reading.label_mass).collect::<Option<_>>().map(mean);
            Answer::new(question, terms.into_iter().map(mean).collect(), temperature, label_mass)
        };
        questions.iter().zip(orders).zip(temperatures).map(answer).collect()
    }
}

impl Job {
    pub fn input_tokens(&self) -> usize {
        match &self.asked {
            Asked::Chat(job) => job.input_tokens(),
            Asked::Encoder(rows) => rows.input_tokens(),
        }
    }

    /// The inputs that hold the state.
    pub fn prompts(&self) -> Vec<Prompt> {
        match &self.asked {
            Asked::Chat(job) => job.prompts(),
            Asked::Encoder(rows) => rows.prompts(),
        }
    }
}

impl Pending {
    pub async fn finish(self) -> Result<Decision> {
        let readings = match self.running {
            Running::Chat(running) => running.finish().await?,
            Running::Encoder(running) => running.finish().await?,
        };
        Ok(Decision { answers: self.prepared.answers(&readings), input_tokens: self.input_tokens })
    }

    /// [`finish`](Self::finish), for a thread.
    pub fn wait(self) -> Result<Decision> {
        futures_executor::block_on(self.finish())
    }
}
