//! The receiver's side: a context that is ready for questions.

use std::sync::Arc;

use rekindle_documents::Collection;
use rekindle_engine::{Owner, Prefix, Request};
use rekindle_models::Conversation;

use crate::agent::without_thinking;
use crate::text::Digest;
use crate::{Agent, ContextFile, Error, Result, Source, SourceKind, kv};

/// What every prompt about one source starts with. Clones share its text and its KV.
#[derive(Clone)]
pub struct Context {
    pub(crate) agent: Agent,
    pub(crate) source: Arc<Source>,
    /// Those that the source was made of, or that are searched in its place.
    pub(crate) files: Option<Arc<Collection>>,
    /// Its source is then only the conversation so far, or an empty document, and it has no opening.
    pub(crate) is_searched: bool,
    /// Whether a request that has no room for the whole text may search the files.
    pub(crate) may_be_searched: bool,
    /// Goes on with a document, but is no part of the opening that prompts share.
    pub(crate) addition: Arc<str>,
    pub(crate) prefix: Option<Prefix>,
    /// The rest of the opening, which the receiver reads itself.
    tokens: Arc<[u32]>,
    digest: Option<Arc<Digest>>,
    kv_bytes: usize,
    kv_unused: bool,
}

/// A context and some turns after it.
#[derive(Default)]
pub struct Prompt {
    pub prefix: Option<Prefix>,
    pub tokens: Vec<u32>,
    /// How many of the `tokens` are the context's. See [`Request::shared_tokens`].
    pub shared_tokens: usize,
    /// The passages of a digest that the model asked for.
    pub fetched_bytes: usize,
    /// `None` for a prompt without a context.
    pub served_from: Option<ServedFrom>,
}

/// How a context gets into a prompt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ServedFrom {
    /// As the KV in its file.
    Kv,
    /// As text, which the model reads unless it is in the prefix cache.
    Text,
    /// As the section of its files that a search found.
    Sections,
}

impl ServedFrom {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Kv => "kv",
            Self::Text => "text",
            Self::Sections => "sections",
        }
    }
}

impl Prompt {
    fn starting_with(prefix: Option<Prefix>, tokens: Vec<u32>) -> Self {
        let has_kv = prefix.as_ref().is_some_and(|prefix| prefix.positions() > 0);
        let served_from = Some(if has_kv { ServedFrom::Kv } else { ServedFrom::Text });
        Self { prefix, shared_tokens: tokens.len(), tokens, fetched_bytes: 0, served_from }
    }

    pub fn positions(&self) -> usize {
        self.prefix.as_ref().map_or(0, Prefix::positions) + self.tokens.len()
    }

    /// `settings` for this prompt.
    pub fn request(self, settings: Request) -> Request {
        Request { prefix: self.prefix, prompt: self.tokens, shared_tokens: self.shared_tokens, ..settings }
    }
}

impl Context {
    /// A context that is read with the first question.
    pub fn of(agent: &Agent, source: Source) -> Result<Self> {
        Ok(Self { tokens: agent.opening(&source)?.into(), ..Self::without_opening(agent, Some(source)) })
    }

    pub(crate) fn without_opening(agent: &Agent, source: Option<Source>) -> Self {
        Self {
            agent: agent.clone(),
            source: Arc::new(source.unwrap_or(Source::Document(String::new()))),
            files: None,
            is_searched: false,
            may_be_searched: false,
            addition: Arc::default(),
            prefix: None,
            tokens: Arc::default(),
            digest: None,
            kv_bytes: 0,
            kv_unused: false,
        }
    }

    /// Uses the file's KV if it is for this agent's weights and its format of tool calls, and otherwise its text. A
    /// document that is too long for this agent is searched.
    pub fn open(agent: &Agent, file: &ContextFile) -> Result<Self> {
        let files = file.files()?.map(Arc::new);
        if let Some(files) = files.clone().filter(|_| file.header().source == SourceKind::Sections) {
            return Ok(Self::searching(agent, files, file.source()?));
        }
        match Self::open_whole(agent, file) {
            Err(error) if error.is_too_long() => Self::searching_instead(agent, files, file.source()?).ok_or(error),
            whole => Ok(Self { may_be_searched: files.is_some(), files, ..whole? }),
        }
    }

    fn open_whole(agent: &Agent, file: &ContextFile) -> Result<Self> {
        let source = file.source()?;
        let Some(header) = &file.header().kv else {
            let source = source.ok_or_else(|| Error::damaged("it has neither text nor KV"))?;
            let digest = file.passages()?.map(|passages| Arc::new(Digest::new(passages, &file.header().recipe)));
            return Ok(Self { digest, ..Self::of(agent, source)? });
        };
        let tokens = file.tokens()?;
        let is_outdated = |source| agent.has_outdated_tools(source, &tokens);
        if agent.has_kv_for(&file.describe())? && !source.as_ref().is_some_and(is_outdated) {
            let kv::Received { prefix, to_recompute, bytes } = kv::receive(agent, file, header)?;
            let (prefix, tokens) = (Some(prefix), to_recompute.into());
            return Ok(Self { prefix, tokens, kv_bytes: bytes, ..Self::without_opening(agent, source) });
        }
        let (theirs, ours) = (header.model.escape_debug(), &agent.model().name);
        let source = source.ok_or_else(|| {
            if !header.serves_under(agent.model().placement.kv) {
                let format = header.cache_format;
                return Error::Refused(format!(
                    "has no text, and was packed with --kv {format}; use --kv {format} with the sender's model \
                     ({theirs}), or pack it again without that"
                ));
            }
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

    /// The same with its text, tokens, passages and files.
    pub fn bytes(&self) -> usize {
        let passages = self.digest.as_deref().map_or(0, Digest::bytes);
        let files = self.files.as_deref().map_or(0, Collection::bytes);
        self.kv_bytes + self.source.bytes() + size_of::<u32>() * self.positions() + passages + files
    }

    /// Its file has KV, but for other weights, another chat template, another format of tool calls or another KV
    /// format, so the text is read instead.
    pub fn kv_unused(&self) -> bool {
        self.kv_unused
    }

    /// Whether making a prompt may wait for the model.
    pub fn waits_for_model(&self) -> bool {
        self.is_digest() || self.files.is_some()
    }

    pub fn is_digest(&self) -> bool {
        self.digest.is_some()
    }

    /// What is left to read before any question. It may have no tokens.
    pub fn opening(&self) -> Prompt {
        Prompt::starting_with(self.prefix.clone(), self.tokens.to_vec())
    }

    /// Another opening of the same text, for which its KV is of no use. Its pages still belong to the context's owner.
    fn reread(&self, tokens: Vec<u32>) -> Prompt {
        Prompt::starting_with(self.empty_prefix(), tokens)
    }

    pub fn ask(&self, question: &str) -> Result<Prompt> {
        self.continued(self.source.asking(question), self.agent.cache_salt.clone())
    }

    /// What follows the opening when the user asks this, up to a reply that starts without thinking. It fetches nothing.
    pub fn question_tokens(&self, question: &str) -> Result<Vec<u32>> {
        let later = Conversation { variables: without_thinking(), ..self.source.asking(question) };
        self.agent.continuation(&self.source, "", later)
    }

    /// The prompt for the `later` turns. With a digest, this waits for the model to choose passages, under `cache_salt`.
    ///
    /// Their system messages and tools go where the template puts them. If that is before the text, the prompt is
    /// served from the text, and not from the file's KV.
    pub fn continued(&self, later: Conversation, cache_salt: Option<String>) -> Result<Prompt> {
        if self.is_searched {
            return Err(Error::invalid("context", "is searched for each question, so it has no prompt of its own"));
        }
        let (addition, fetched_bytes) = self.passages_for(&later, cache_salt)?;
        let (other_opening, rest) = match &*self.source {
            Source::Document(text) if text.is_empty() => (None, self.continuation_without_text(later)?),
            source => self.agent.opening_and_continuation(source, &addition, later)?,
        };
        let mut prompt = other_opening.map_or_else(|| self.opening(), |tokens| self.reread(tokens));
        prompt.tokens.extend(rest);
        let positions = prompt.prefix.as_ref().map_or(0, Prefix::positions) + prompt.tokens.len();
        self.agent.model().check_fits("the document with this question", positions)?;
        Ok(Prompt { fetched_bytes, ..prompt })
    }

    /// What a digest adds to its outline for the last question, and how many bytes of passages that is.
    fn passages_for(&self, later: &Conversation, cache_salt: Option<String>) -> Result<(String, usize)> {
        let Some(digest) = &self.digest else { return Ok((self.addition.to_string(), 0)) };
        let last_turn = later.messages.iter().rfind(|message| message["role"] == "user");
        let question = last_turn.and_then(|turn| turn["content"].as_str()).unwrap_or_default();
        digest.fetch(&self.agent.salted(cache_salt), &self.tokens, question)
    }

    /// A context without its text cannot be read again, so everything has to come after its KV.
    fn continuation_without_text(&self, later: Conversation) -> Result<Vec<u32>> {
        if self.agent.opening_depends_on(&self.source, &later.variables)? {
            let names = later.variables.keys().map(String::as_str).collect::<Vec<_>>().join(" or ");
            let reason = format!(
                "has no text, and its KV cannot serve with this {names}, which the model's template writes before the \
                 text; leave that out, or pack the context with its text"
            );
            return Err(Error::invalid("context", reason));
        }
        if self.source.is_changed_by(&later) {
            self.agent.new_conversation(later)
        } else {
            self.agent.continuation(&self.source, "", later)
        }
    }
}
