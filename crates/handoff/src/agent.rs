//! One side of a hand-off: a running model, and the way from conversations to its tokens.

use std::borrow::Cow;
use std::mem::take;
use std::sync::Arc;

use rekindle_engine::{CachedText, Engine, Model, Owner, Prefix, Request, TextKeys};
use rekindle_models::{Conversation, ENABLE_THINKING, Frame, Seam};
use serde_json::{Map, Value, json};

use crate::{Error, FileText, Result, Source};

/// Llama 3's templates take the date from this variable, if it is there.
const DATE_VARIABLE: &str = "date_string";
/// The date that Llama 3.1's template gives by itself. Stored documents start with it.
const DOCUMENT_DATE: &str = "26 Jul 2024";

/// Sends and receives contexts. Clones share the engine.
#[derive(Clone)]
pub struct Agent {
    pub(crate) engine: Engine,
    pub(crate) cache_salt: Option<String>,
    /// For the chat template, beside those of each question.
    variables: Arc<Map<String, Value>>,
    /// False only to find what ordinary conversations have cached, since those have today's date.
    has_fixed_date: bool,
}

impl Agent {
    pub fn new(engine: Engine) -> Self {
        Self { engine, cache_salt: None, variables: Arc::default(), has_fixed_date: true }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The same agent, whose own requests share cached KV only under this salt.
    pub fn salted(&self, cache_salt: Option<String>) -> Self {
        Self { cache_salt, ..self.clone() }
    }

    /// The same agent, whose own requests add pages to the KV cache as `owner`'s.
    pub fn owned_by(&self, owner: Arc<Owner>) -> Self {
        Self { engine: self.engine.owned_by(owner), ..self.clone() }
    }

    /// The same agent, whose own requests take what KV they can from `prefix`.
    pub(crate) fn reusing(&self, prefix: Prefix) -> Self {
        Self { engine: self.engine.reusing(prefix), ..self.clone() }
    }

    /// Whether `variables` change the opening of `source`. SmolLM3's `enable_thinking` and gpt-oss's `reasoning_effort`
    /// do, since both stand in the system prompt.
    pub(crate) fn opening_depends_on(&self, source: &Source, variables: &Map<String, Value>) -> Result<bool> {
        let other = Self { variables: Arc::new(variables.clone()), ..self.clone() };
        Ok(!variables.is_empty() && !self.plain_frame(source)?.has_same_head(&other.plain_frame(source)?))
    }

    /// The keys of the pages that ordinary prompts under this agent's salt may have cached of a text.
    pub fn text_keys(&self, FileText { source, files, checksum }: &FileText) -> Vec<TextKeys> {
        let passages = files.iter().flat_map(|files| files.section_ids().map(|section| files.passage(section)));
        let sources = source.iter().cloned().chain(passages.filter_map(|passage| Source::document(&passage).ok()));
        sources.flat_map(|source| self.source_keys(&source, checksum)).collect()
    }

    fn source_keys(&self, source: &Source, checksum: &[u8; 32]) -> Vec<TextKeys> {
        let mut distinct: Vec<(Self, Frame)> = Vec::new();
        let dates: &[bool] = if matches!(source, Source::Document(_)) { &[true] } else { &[true, false] };
        for &has_fixed_date in dates {
            for variables in [Map::new(), thinking(true)].map(Arc::new) {
                let agent = Self { variables, has_fixed_date, ..self.clone() };
                if let Ok(frame) = agent.plain_frame(source)
                    && !distinct.iter().any(|(_, known)| known.has_same_head(&frame))
                {
                    distinct.push((agent, frame));
                }
            }
        }
        distinct.iter().flat_map(|(agent, _)| agent.opening_keys(source, checksum)).collect()
    }

    fn opening_keys(&self, source: &Source, checksum: &[u8; 32]) -> Vec<TextKeys> {
        // No prompt can have held a text that this model cannot render or fit.
        let Ok(tokens) = self.opening(source) else { return Vec::new() };
        let common = match source.preamble() {
            Some(preamble) => {
                let preamble = self.opening(&preamble).unwrap_or_default();
                common_length(&tokens, &preamble)
            }
            None => tokens.len(),
        };
        self.engine.text_keys(CachedText {
            tokens,
            cache_salt: self.cache_salt.clone(),
            common,
            prefix_name: *checksum,
        })
    }

    /// Erases `owner`'s pages from every tier of the KV cache, and what ordinary prompts have cached of `texts`.
    pub fn erase(&self, owner: &Owner, texts: &[TextKeys]) -> Result<()> {
        Ok(self.engine.erase(owner, texts.iter().cloned())??)
    }

    pub(crate) fn fingerprint(&self) -> Result<String> {
        Ok(blake3::Hash::from_bytes(self.model().fingerprint()?).to_string())
    }

    pub(crate) fn model(&self) -> &Model {
        self.engine.model()
    }

    /// The tokens of `source`, with which every prompt about it starts.
    pub(crate) fn opening(&self, source: &Source) -> Result<Vec<u32>> {
        match source.split_document() {
            Some((document, later)) => self.extended_opening(&document, &self.opening(&document)?, &later, source),
            None => self.tokenize_whole(source),
        }
    }

    /// The opening of `whole`, which is `source` and then `later`. It has the tokens that a request on `source` would
    /// have, so the `opening` of `source` stays as it is, with any date that the template put there.
    pub(crate) fn extended_opening(
        &self,
        source: &Source,
        opening: &[u32],
        later: &Source,
        whole: &Source,
    ) -> Result<Vec<u32>> {
        if source.is_changed_by(&later.to_conversation()) {
            return self.tokenize_whole(whole);
        }
        let question = whole.asking("?");
        let with_question = Conversation::new([later.messages(), &question.messages].concat());
        let (added, ending) = (self.continuation(source, "", with_question)?, self.continuation(whole, "", question)?);
        // Under a template of plain text, one token may span the end of the last message.
        let Some(added) = added.strip_suffix(&ending[..]) else { return self.tokenize_whole(whole) };
        self.model().check_fits("the conversation", opening.len() + added.len())?;
        Ok([opening, added].concat())
    }

    fn tokenize_whole(&self, source: &Source) -> Result<Vec<u32>> {
        let what = if matches!(source, Source::Document(_)) { "the document" } else { "the conversation" };
        self.model().check_text_fits(what, &source.to_text())?;
        let tokens = self.frame(source, "", source.asking("?"))?.context(&self.model().tokenizer, "")?;
        self.model().check_fits(what, tokens.len())?;
        Ok(tokens)
    }

    /// The tokens that follow the opening of `source`: an `addition` to a document, and the `later` turns.
    pub(crate) fn continuation(&self, source: &Source, addition: &str, later: Conversation) -> Result<Vec<u32>> {
        self.check_size(&later)?;
        Ok(self.frame(&without_document_text(source), addition, later)?.question(&self.model().tokenizer, "")?)
    }

    /// The same where `later` may have a system message, tools or variables that the template writes before the text of
    /// `source`. If it does, this first gives the opening that they make.
    pub(crate) fn opening_and_continuation(
        &self,
        source: &Source,
        addition: &str,
        later: Conversation,
    ) -> Result<(Option<Vec<u32>>, Vec<u32>)> {
        // Some of Mistral's templates move even the source's own tools, to before the last question.
        if later.variables.is_empty() && source.tools().is_empty() && !source.is_changed_by(&later) {
            return Ok((None, self.continuation(source, addition, later)?));
        }
        self.check_size(&later)?;
        let (tokenizer, shortened) = (&self.model().tokenizer, without_document_text(source));
        let frame = self.frame(&shortened, addition, later.clone())?;
        let continuation = frame.question(tokenizer, "")?;
        if frame.has_same_head(&self.plain_frame(source)?) {
            return Ok((None, continuation));
        }
        let frame = if matches!(shortened, Cow::Owned(_)) { self.frame(source, addition, later)? } else { frame };
        Ok((Some(frame.context(tokenizer, "")?), continuation))
    }

    /// What follows a document's opening when the user's turn ends there, and `later` starts anew with its own system
    /// message and tools. Small models then lose sight of the document more often than when it is read after those.
    pub(crate) fn new_conversation(&self, later: Conversation) -> Result<Vec<u32>> {
        self.check_size(&later)?;
        let (tokenizer, template) = (&self.model().tokenizer, self.model().chat_template()?);
        let after_user_text = |add_generation_prompt| {
            let seam = Seam::default();
            let turn = Conversation::new(vec![json!({"role": "user", "content": seam.to_string()})]);
            template.cut(tokenizer, &Conversation { add_generation_prompt, ..turn }, &seam)?.question(tokenizer, "")
        };
        // Without a generation prompt, Phi's templates add the end of the whole text.
        let (mut tokens, with_reply) = (after_user_text(false)?, after_user_text(true)?);
        tokens.truncate(common_length(&tokens, &with_reply));

        let conversation = template.encode(tokenizer, &self.arranged(later)?)?;
        let bos = tokenizer.named_tokens().iter().find(|(name, _)| *name == "bos_token");
        // SmolLM2 gives that name to the token that starts every turn.
        let bos = bos.and_then(|(_, spelling)| tokenizer.token_id(spelling)).filter(|bos| !with_reply.contains(bos));
        tokens.extend(conversation.strip_prefix(bos.as_slice()).unwrap_or(&conversation));
        Ok(tokens)
    }

    /// Refuses turns that are too long to be worth tokenizing.
    fn check_size(&self, later: &Conversation) -> Result<()> {
        let text = Value::from_iter(later.messages.iter().chain(&later.tools).cloned()).to_string();
        Ok(self.model().check_text_fits("the question", &text)?)
    }

    /// What follows a document's opening when the user gives `instruction` in place of a question.
    pub(crate) fn instruction(&self, instruction: &str) -> Result<Vec<u32>> {
        let tokenizer = &self.model().tokenizer;
        let frame = self.model().chat_template()?.frame(tokenizer, without_thinking())?;
        Ok(frame.question(tokenizer, &format!("\n\n{instruction}"))?)
    }

    pub(crate) fn request(&self, prompt: Vec<u32>) -> Request {
        Request { cache_salt: self.cache_salt.clone(), ..Request::new(prompt) }
    }

    /// Its head is that of the stored opening, less a document's text.
    fn plain_frame(&self, source: &Source) -> Result<Frame> {
        self.frame(&without_document_text(source), "", source.asking("?"))
    }

    fn frame(&self, source: &Source, addition: &str, mut later: Conversation) -> Result<Frame> {
        // A client may send today's date with each question, which must not cost the text its KV.
        later.variables.remove(DATE_VARIABLE);
        if matches!(source, Source::Document(_)) {
            later.variables.insert(DATE_VARIABLE.to_owned(), DOCUMENT_DATE.into());
        }
        let seam = Seam::default();
        let conversation = self.arranged(source.followed_by(&seam, addition, later)?)?;
        Ok(self.model().chat_template()?.cut(&self.model().tokenizer, &conversation, &seam)?)
    }

    /// `conversation` as the template gets it.
    fn arranged(&self, mut conversation: Conversation) -> Result<Conversation> {
        conversation.variables.extend(Map::clone(&self.variables));
        conversation.has_fixed_date = self.has_fixed_date;
        // A stored conversation may have come from anywhere.
        let messages = serde_json::from_value(take(&mut conversation.messages).into())
            .map_err(|error| Error::invalid("messages", format!("cannot be used: {error}")))?;
        Ok(self.model().dialect().arrange(self.model().chat_template()?, messages, conversation))
    }
}

fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Keeps a reasoning model from spending a summary's budget on its thoughts.
pub(crate) fn without_thinking() -> Map<String, Value> {
    thinking(false)
}

fn thinking(enabled: bool) -> Map<String, Value> {
    Map::from_iter([(ENABLE_THINKING.to_owned(), enabled.into())])
}

/// The template treats every document alike, so its text need not be rendered again.
fn without_document_text(source: &Source) -> Cow<'_, Source> {
    match source {
        Source::Document(_) => Cow::Owned(Source::Document(String::new())),
        Source::Conversation(_) => Cow::Borrowed(source),
    }
}
