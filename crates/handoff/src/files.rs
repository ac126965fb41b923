//! Contexts that are made of users' files, which are either read whole or searched.

use std::sync::Arc;

use rekindle_documents::{Collection, Reading, TextFile};
use rekindle_engine::Prefix;

use crate::{Agent, Context, Error, Recipe, Result, Source};

/// The whole text of `files`, or `None` if they go into [a file of sections](crate::ContextFile::of_sections).
///
/// They are packed whole if `recipe` has options that need that. Without an `agent`, they are taken to fit.
pub fn source_to_pack(
    agent: Option<&Agent>,
    files: &Collection,
    reading: Reading,
    recipe: &Recipe,
) -> Result<Option<Source>> {
    let may_search = reading != Reading::Whole && recipe.suits_sections();
    if reading == Reading::Sections && !may_search {
        return Err(Error::invalid("read", "cannot be sections beside options that pack the whole text"));
    }
    if may_search && files.is_always_searched(reading) {
        return Ok(None);
    }
    let source = Source::document(&files.whole_text())?;
    let is_too_long = |agent: &Agent| agent.opening(&source).is_err_and(|error| error.is_too_long());
    Ok(if may_search && agent.is_some_and(is_too_long) { None } else { Some(source) })
}

impl Context {
    pub fn of_files(agent: &Agent, files: Arc<Collection>, reading: Reading) -> Result<Self> {
        if files.is_always_searched(reading) {
            return Ok(Self::searching(agent, files, None));
        }
        match Self::of(agent, Source::document(&files.whole_text())?) {
            Err(error) if error.is_too_long() && reading != Reading::Whole => Ok(Self::searching(agent, files, None)),
            whole => Ok(whole?.made_of(files, reading != Reading::Whole)),
        }
    }

    fn made_of(mut self, files: Arc<Collection>, may_be_searched: bool) -> Self {
        (self.files, self.may_be_searched) = (Some(files), may_be_searched);
        self
    }

    /// `conversation` has the turns so far.
    pub(crate) fn searching(agent: &Agent, files: Arc<Collection>, conversation: Option<Source>) -> Self {
        let mut context = Self::without_opening(agent, conversation).made_of(files, true);
        context.is_searched = true;
        context
    }

    /// For a `source` that is too long. `None` if it is no document, and did not go on from one.
    pub(crate) fn searching_instead(
        agent: &Agent,
        files: Option<Arc<Collection>>,
        source: Option<Source>,
    ) -> Option<Self> {
        let (document, conversation) = match source? {
            document @ Source::Document(_) => (document, None),
            whole => {
                let known_document = || whole.split_after(&Source::document(&files.as_ref()?.whole_text()).ok()?);
                whole.split_document().or_else(known_document).map(|(document, later)| (document, Some(later)))?
            }
        };
        let unnamed = || Arc::new(Collection::new(vec![TextFile::new("", document.texts()[0])]));
        Some(Self::searching(agent, files.unwrap_or_else(unnamed), conversation))
    }

    /// The same files and turns, for a request that has no room for the whole text. `None` if they must be read whole.
    pub fn as_searched(&self) -> Option<Self> {
        let source = self.may_be_searched.then(|| Source::clone(&self.source));
        Some(self.with_same_owner(Self::searching_instead(&self.agent, self.files.clone(), source)?))
    }

    pub fn files(&self) -> Option<&Arc<Collection>> {
        self.files.as_ref()
    }

    /// Whether each question is answered from the sections that a search of its files finds.
    pub fn is_searched(&self) -> bool {
        self.is_searched
    }

    /// One `passage` of its files as a document, which is cached by itself whatever the `addition` after it is.
    pub fn of_passage(&self, passage: &str, addition: &str) -> Result<Self> {
        let mut context = Self::of(&self.agent, Source::document(passage)?)?;
        context.addition = addition.into();
        Ok(self.with_same_owner(context))
    }

    /// All that its prompts have of users' text.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.source.texts().into_iter().chain([&*self.addition])
    }

    /// A start for other prompts that serve this context, so that their pages are erased with it.
    pub fn empty_prefix(&self) -> Option<Prefix> {
        let owner = self.prefix.as_ref().and_then(Prefix::owner);
        owner.map(|owner| Prefix::empty().owned_by(owner.clone()))
    }

    fn with_same_owner(&self, mut other: Self) -> Self {
        other.prefix = self.empty_prefix();
        other
    }
}
