//! What a server has for any model, be it a chat model or a decision encoder.

use std::num::NonZero;
use std::sync::Arc;
use std::thread;

use rekindle_decide::Decider;
use rekindle_handoff::Context;
use serde::Deserialize;

use crate::Config;
use crate::body::{BodyLimits, JsonBody};
use crate::contexts::Contexts;
use crate::error::Result;
use crate::generation::Queue;
use crate::wire::unix_time;
use crate::workers::{MAX_WORKERS, Workers};

pub struct Service {
    pub decider: Decider,
    pub rotations: bool,
    pub model_name: String,
    pub started: u64,
    pub queue: Queue,
    pub bodies: BodyLimits,
    pub workers: Workers,
    /// An encoder has none.
    pub contexts: Option<Arc<Contexts>>,
}

impl Service {
    pub fn new(decider: Decider, contexts: Option<Arc<Contexts>>, config: &Config) -> Self {
        Self {
            model_name: config.model_name.clone().unwrap_or_else(|| decider.name().to_owned()),
            decider: decider.calibrated(config.calibration.clone()),
            rotations: config.rotations,
            started: unix_time(),
            queue: Queue::new(config.max_queue),
            bodies: BodyLimits::new(config.max_body_bytes),
            workers: Workers::new(thread::available_parallelism().map_or(1, NonZero::get).clamp(2, MAX_WORKERS)),
            contexts,
        }
    }

    /// Whether a stalled client may be holding places or memory that others need.
    pub fn is_crowded(&self) -> bool {
        self.queue.is_half_full() || self.contexts.as_ref().is_some_and(|contexts| contexts.waiting() > 0)
    }

    /// Opens the context that a request names, if it names one, and hands its body back.
    pub async fn named_context(&self, body: JsonBody) -> Result<(Option<Arc<Context>>, JsonBody)> {
        #[derive(Deserialize)]
        struct Naming {
            context: Option<String>,
        }
        let (Naming { context }, body) = self.workers.run(|| Ok((body.parse()?, body))).await?;
        match (context, &self.contexts) {
            (Some(id), Some(contexts)) => Ok((Some(Arc::new(contexts.open(&contexts.find(&id).await?).await?)), body)),
            (Some(_), None) => Err(rekindle_decide::Error::context_for_an_encoder().into()),
            (None, _) => Ok((None, body)),
        }
    }
}
