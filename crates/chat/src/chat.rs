//! The way into the conversation layer.

use rekindle_engine::Engine;
use rekindle_handoff::{Agent, Context, Prompt, ServedFrom};

use crate::plan::plan;
use crate::prompt::ChatPrompt;
use crate::retrieval::{Retrieved, Sources, retrieve};
use crate::{ChatRequest, Error, Prepared, Result, Role, SearchCost};

/// Files are read whole only if that leaves so many positions for the reply, or fewer if the request or the model's
/// context is short.
const REPLY_TOKENS: usize = 256;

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

    /// Checks a request, and makes the engine's request of it. With a digest or files as its context, this may
    /// wait for the model.
    pub fn prepare(&self, request: ChatRequest) -> Result<Prepared> {
        let Some((context, files)) = request.context.as_ref().and_then(|context| Some((context, context.files()?)))
        else {
            return self.prepare_whole(request);
        };
        if context.is_searched() {
            return self.prepare_searched(request);
        }
        let whole = self.prepare_whole(request.clone());
        match self.searched_instead(&request, whole.as_ref().map(|whole| whole.request.positions())) {
            Some(searched) => self.prepare_searched(ChatRequest { context: Some(searched), ..request }),
            None => {
                let question = request.messages.iter().rfind(|message| message.role == Role::User);
                let sources = Sources::new(files.clone(), question.map_or("", |question| &question.content), None);
                Ok(whole?.citing(sources, SearchCost::default()))
            }
        }
    }

    /// Files that fit by themselves may still leave no room for the conversation, or for a reply. `positions` are those
    /// of the prompt that has them whole.
    fn searched_instead(&self, request: &ChatRequest, positions: Result<usize, &Error>) -> Option<Context> {
        let limit = self.agent.engine().model().context_length();
        let reply_tokens = request.settings.max_tokens.unwrap_or(REPLY_TOKENS).min(REPLY_TOKENS).min(limit / 16);
        let is_too_long = positions.map_or_else(Error::is_too_long, |positions| positions + reply_tokens > limit);
        request.context.as_ref().filter(|_| is_too_long)?.as_searched()
    }

    fn prepare_searched(&self, request: ChatRequest) -> Result<Prepared> {
        let Retrieved { request, sources, cost } = retrieve(self, request)?;
        let prepared = self.prepare_whole(request)?.citing(sources, cost);
        Ok(Prepared { served_from: Some(ServedFrom::Sections), ..prepared })
    }

    pub(crate) fn prepare_whole(&self, request: ChatRequest) -> Result<Prepared> {
        let model = self.agent.engine().model();
        let (constraint, settings) = (request.constraint.clone(), request.settings.clone());
        plan(model, ChatPrompt::of(request, model)?, constraint, settings)
    }

    /// The prompt alone. It may be a few times as long as the model's context, unless the request has a context.
    pub fn prompt(&self, request: ChatRequest) -> Result<Prompt> {
        let prompt_of = |request| Ok(ChatPrompt::of(request, self.agent.engine().model())?.prompt);
        match &request.context {
            Some(context) if context.is_searched() => prompt_of(retrieve(self, request)?.request),
            Some(context) if context.files().is_some() => {
                let whole: Result<Prompt> = prompt_of(request.clone());
                match self.searched_instead(&request, whole.as_ref().map(Prompt::positions)) {
                    Some(searched) => self.prompt(ChatRequest { context: Some(searched), ..request }),
                    None => whole,
                }
            }
            _ => prompt_of(request),
        }
    }
}
