//! The receiver's side: a context that is ready for questions.

use std::sync::Arc;

use rekindle_engine::{Owner, Prefix, Request};
use rekindle_models::Conversation;
use serde_json::{Map, Value};

use crate::agent::without_thinking;
use crate::text::Digest;
use crate::{Agent, ContextFile, Error, Result, Source, kv};

/// What every prompt about one source starts with. Clones share its text and its KV.
#[derive(Clone)]
pub struct Context {
    agent: Agent,
    source: Arc<Source>,
    prefix: Option<Prefix>,
    /// The rest of the opening, which the receiver reads itself.
    tokens: Arc<[u32]>,
    digest: Option<Arc<Digest>>,
    kv_bytes: usize,
    kv_unused: bool,
}

/// A context and some turns after it.
pub struct Prompt {
    pub prefix: Option<Prefix>,
    pub tokens: Vec<u32>,
    /// How many of the `tokens` are the context's. See [`Request::shared_tokens`].
    pub shared_tokens: usize,
    /// The passages of a digest that the model asked for.
    pub fetched_bytes: usize,
}

impl Prompt {
    /// `settings` for this prompt.
    pub fn request(self, settings: Request) -> Request {
        Request { prefix: self.prefix, prompt: self.tokens, shared_tokens: self.shared_tokens, ..settings }
    }
}

impl Context {
    /// A context that is read with the first question.
    pub fn of(agent: &Agent, source: Source) -> Result<Self> {
        let (tokens, agent, source) = (agent.opening(&source)?.into(), agent.clone(), Arc::new(source));
        Ok(Self { agent, source, prefix: None, tokens, digest: None, kv_bytes: 0, kv_unused: false })
    }

    /// Uses the file's KV if it is for this agent's weights, and otherwise its text.
    pub fn open(agent: &Agent, file: &ContextFile) -> Result<Self> {
        let source = file.source()?;
        let Some(header) = &file.header().kv else {
            let source = source.ok_or_else(|| Error::damaged("it has neither text nor KV"))?;
            let digest = file.passages()?.map(|passages| Arc::new(Digest::new(passages, &file.header().recipe)));
            return Ok(Self { digest, ..Self::of(agent, source)? });
        };
        if agent.can_use(&file.describe())? {
            let kv::Received { prefix, to_recompute, bytes } = kv::receive(agent, file, header)?;
            let (agent, source) = (agent.clone(), Arc::new(source.unwrap_or(Source::Document(String::new()))));
            let (prefix, tokens) = (Some(prefix), to_recompute.into());
            return Ok(Self { agent, source, prefix, tokens, digest: None, kv_bytes: bytes, kv_unused: false });
        }
        let (theirs, ours) = (header.model.escape_debug(), &agent.model().name);
        let source = source.ok_or_else(|| {
            Error::Refused(format!(
                "has no text, and its KV is for other weights or another chat template ({theirs}) than those of {ours}; \
                 use the sender's model, --weights and --chat-template, or pack it again with its text"
            ))
        })?;
        Ok(Self { kv_unused: true, ..Self::of(agent, source)? })
    }

    /// The same context, for requests whose pages in the KV cache are `owner`'s. The result holds `owner`, and so does
    /// each of its requests for as long as that needs the context's KV.
    pub fn owned_by(&self, owner: Arc<Owner>) -> Self {
        let prefix = self.prefix.clone().unwrap_or_else(Prefix::empty).owned_by(owner.clone());
        Self { agent: self.agent.owned_by(owner), prefix: Some(prefix), ..self.clone() }
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// The positions that it takes in the model's context.
    pub fn positions(&self) -> usize {
        self.prefix.as_ref().map_or(0, Prefix::positions) + self.tokens.len()
    }

    /// The memory that its file's KV takes, now that it is decoded.
    pub fn kv_bytes(&self) -> usize {
        self.kv_bytes
    }

    /// The same with its text, tokens and passages.
    pub fn bytes(&self) -> usize {
        let passages = self.digest.as_deref().map_or(0, Digest::bytes);
        self.kv_bytes + self.source.bytes() + size_of::<u32>() * self.positions() + passages
    }

    /// Its file has KV, but for other weights or another chat template, so the text is read instead.
    pub fn kv_unused(&self) -> bool {
        self.kv_unused
    }

    /// Whether making a prompt waits for the model.
    pub fn is_digest(&self) -> bool {
        self.digest.is_some()
    }

    /// What is left to read before any question. It may have no tokens.
    pub fn opening(&self) -> Prompt {
        let (tokens, shared_tokens) = (self.tokens.to_vec(), self.tokens.len());
        Prompt { prefix: self.prefix.clone(), tokens, shared_tokens, fetched_bytes: 0 }
    }

    /// The same under the template's `variables`. If they change what precedes the text, its KV is of no use, and the
    /// text is read again.
    fn opening_with(&self, variables: &Map<String, Value>) -> Result<Prompt> {
        let Some(agent) = self.agent.if_opening_changes(&self.source, variables)? else { return Ok(self.opening()) };
        if *self.source == Source::Document(String::new()) {
            let names = variables.keys().map(String::as_str).collect::<Vec<_>>().join(" or ");
            let reason = format!(
                "has no text, and its KV cannot serve with this {names}, which the model's template writes before the \
                 text; leave that out, or pack the context with its text"
            );
            return Err(Error::invalid("context", reason));
        }
        let tokens = agent.opening(&self.source)?;
        let prefix = self.prefix.as_ref().and_then(Prefix::owner).map(|owner| Prefix::empty().owned_by(owner.clone()));
        Ok(Prompt { prefix, shared_tokens: tokens.len(), tokens, fetched_bytes: 0 })
    }

    pub fn ask(&self, question: &str) -> Result<Prompt> {
        self.ask_with(question, Map::new())
    }

    /// The same with `variables` for the chat template, such as `enable_thinking`.
    pub fn ask_with(&self, question: &str, variables: Map<String, Value>) -> Result<Prompt> {
        self.continued(Conversation { variables, ..self.source.asking(question) }, self.agent.cache_salt.clone())
    }

    /// What follows the opening when the user asks this, up to a reply that starts without thinking. It fetches nothing.
    pub fn question_tokens(&self, question: &str) -> Result<Vec<u32>> {
        let later = Conversation { variables: without_thinking(), ..self.source.asking(question) };
        self.agent.continuation(&self.source, "", later)
    }

    /// The prompt for the `later` turns. With a digest, this waits for the model to choose passages, under `cache_salt`.
    pub fn continued(&self, later: Conversation, cache_salt: Option<String>) -> Result<Prompt> {
        let mut prompt = self.opening_with(&later.variables)?;
        let mut addition = String::new();
        if let Some(digest) = &self.digest {
            let last_turn = later.messages.iter().rfind(|message| message["role"] == "user");
            let question = last_turn.and_then(|turn| turn["content"].as_str()).unwrap_or_default();
            (addition, prompt.fetched_bytes) = digest.fetch(&self.agent.salted(cache_salt), &self.tokens, question)?;
        }
        let rest = self.agent.continuation(&self.source, &addition, later)?;
        prompt.tokens.extend(rest);
        let positions = prompt.prefix.as_ref().map_or(0, Prefix::positions) + prompt.tokens.len();
        self.agent.model().check_fits("the document with this question", positions)?;
        Ok(prompt)
    }
}
