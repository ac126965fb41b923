//! Decisions from an encoder. Each listing is one row, which ends with the state, and the rows of all jobs are packed
//! into passes by the type of their question.

mod engine;
mod heads;
mod queue;

use std::sync::Arc;

pub use engine::{EncoderEngine, EncoderStats};
use heads::Head;
use queue::Task;
use rekindle_kernels::sampling::Fault;
use serde_json::Value;

use crate::listing::{LabelLogits, Listing, tokenize_all};
use crate::{Error, Prompt, Result};

pub struct Plan {
    engine: EncoderEngine,
    heads: Arc<[Head]>,
}

/// A job's rows: each head, followed by the tail.
pub struct Rows {
    plan: Arc<Plan>,
    /// The state and the closing separator.
    tail: Vec<u32>,
}

pub struct Running {
    /// Dropped before `_plan`, so that the job is cancelled before the engine is waited for.
    logits: flume::Receiver<queue::Outcome>,
    _plan: Arc<Plan>,
}

impl Plan {
    pub fn new<'a>(engine: &EncoderEngine, listings: impl Iterator<Item = Listing<'a>>) -> Result<Self> {
        let heads = tokenize_all(listings, |listing| Head::new(engine.model(), listing), |head| head.tokens.len())?;
        Ok(Self { engine: engine.clone(), heads: heads.into() })
    }

    pub fn rows(self: &Arc<Self>, state: &Value) -> Result<Rows> {
        let model = self.engine.model();
        let mut tail = heads::encode(model, "state", &heads::style(model).text(state))?;
        tail.push(model.row_tokens.separator);
        let longest = self.heads.iter().max_by_key(|head| head.tokens.len()).expect("there is a question");
        let (tokens, most) = (longest.tokens.len() + tail.len(), model.config.row_length);
        if tokens > most {
            let reason = format!("and the state have {tokens} tokens, but {} takes {most}; shorten one", model.name);
            return Err(Error::too_long(&longest.path, reason));
        }
        Ok(Rows { plan: self.clone(), tail })
    }
}

impl Rows {
    pub fn input_tokens(&self) -> usize {
        self.plan.heads.iter().map(|head| head.tokens.len() + self.tail.len()).sum()
    }

    pub fn prompts(&self) -> Vec<Prompt> {
        let prompt = |head: &Head| Prompt {
            tokens: [&head.tokens[..], &self.tail].concat(),
            read: head.markers.iter().map(|&marker| marker as u32).collect(),
        };
        self.plan.heads.iter().map(prompt).collect()
    }

    /// Adds its task to those that are about to be submitted.
    pub fn enlist(self, tasks: &mut Vec<Task>) -> Running {
        let (sender, logits) = flume::bounded(1);
        tasks.push(Task::new(self.plan.heads.clone(), self.tail, sender));
        Running { logits, _plan: self.plan }
    }
}

impl Running {
    pub async fn finish(self) -> Result<Vec<LabelLogits>> {
        let rows = self.logits.recv_async().await.unwrap_or(Err(rekindle_engine::Error::Stopped))?;
        if rows.iter().flatten().any(|logit| !logit.is_finite()) {
            return Err(Error::Engine(Fault::NotFinite.into()));
        }
        let found = |row: Vec<f32>| LabelLogits { logits: row.into_iter().map(f64::from).collect(), label_mass: None };
        Ok(rows.into_iter().map(found).collect())
    }
}
