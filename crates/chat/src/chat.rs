//! The way into the conversation layer.

use rekindle_engine::Engine;
use rekindle_handoff::{Agent, Prompt};

use crate::plan::plan;
use crate::prompt::ChatPrompt;
use crate::{ChatRequest, Prepared, Result};

/// Holds conversations with one model. Clones share the engine.
#[derive(Clone)]
pub struct Chat {
    agent: Agent,
}

impl Chat {
    pub fn new(engine: Engine) -> Self {
        Self { agent: Agent::new(engine) }
    }

    /// Makes and opens the contexts that a request may go on from.
    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    /// Checks a request, and makes the engine's request of it. With a digest as its context, this waits for the model.
    pub fn prepare(&self, request: ChatRequest) -> Result<Prepared> {
        let model = self.agent.engine().model();
        let (constraint, settings) = (request.constraint.clone(), request.settings.clone());
        plan(model, ChatPrompt::of(request, model)?, constraint, settings)
    }

    /// The prompt alone. It may be a few times as long as the model's context, unless the request has a context.
    pub fn prompt(&self, request: ChatRequest) -> Result<Prompt> {
        Ok(ChatPrompt::of(request, self.agent.engine().model())?.prompt)
    }
}
