//! The way from questions to a decision, as far as it is the same for every model.

use std::sync::Arc;

use rekindle_engine::Engine;

use crate::answer::ordered_sum;
use crate::listing::{LabelLogits, Listing, spend};
use crate::question::has_content;
use crate::{
    Answer, Calibration, Decision, EncoderEngine, Error, Prompt, Question, Questions, Result, State, chat, encoder,
};

#[derive(Clone)]
pub(crate) enum Model {
    Chat(Engine),
    Encoder(EncoderEngine),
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

impl Prepared {
    pub(crate) fn new(model: &Model, calibration: &Calibration, questions: Questions, rotations: bool) -> Result<Self> {
        // An encoder is given the options as listed, as it was in training.
        let sorted = matches!(model, Model::Chat(_));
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
        let plan = match model {
            Model::Chat(engine) => Plan::Chat(Arc::new(chat::Plan::new(engine, listings)?)),
            Model::Encoder(encoder) => Plan::Encoder(Arc::new(encoder::Plan::new(encoder, listings)?)),
        };
        let temperatures = questions.iter().map(|question| calibration.temperature(&question.bucket())).collect();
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

    fn answers(&self, per_listing: &[LabelLogits]) -> Vec<Answer> {
        let Shared { questions, orders, temperatures, .. } = &*self.0;
        let mut rest = per_listing;
        let answer = |((question, orders), &temperature): ((&Question, &Vec<Vec<usize>>), &f64)| {
            let per_listing = rest.split_off(..orders.len()).expect("each listing has logits");
            let mut terms = vec![Vec::new(); question.candidates.len()];
            for (order, found) in orders.iter().zip(per_listing) {
                order.iter().zip(&found.logits).for_each(|(&candidate, &logit)| terms[candidate].push(logit));
            }
            let mean = |terms: Vec<f64>| ordered_sum(terms.into_iter()) / orders.len() as f64;
            let label_mass = per_listing.iter().map(|found| found.label_mass).collect::<Option<_>>().map(mean);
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
        let per_listing = match self.running {
            Running::Chat(running) => running.finish().await?,
            Running::Encoder(running) => running.finish().await?,
        };
        Ok(Decision { answers: self.prepared.answers(&per_listing), input_tokens: self.input_tokens })
    }

    /// [`finish`](Self::finish), for a thread.
    pub fn wait(self) -> Result<Decision> {
        futures_executor::block_on(self.finish())
    }
}
