//! Whether an agent can answer from a file's KV.

use rekindle_dialect::TOOL_PROMPT_START;
use rekindle_dialect::format::{HERMES, LLAMA};

use crate::file::read_source_and_tokens;
use crate::{Agent, ContextStore, Description, Result, Source, SourceKind, Stored};

impl Agent {
    /// Whether a file has KV, and for this agent's weights, chat template and KV format.
    pub(crate) fn has_kv_for(&self, file: &Description) -> Result<bool> {
        let Some(kv) = &file.kv else { return Ok(false) };
        let model = self.model();
        let same_template = kv.chat_template.as_deref() == model.replacement_template();
        Ok(same_template && kv.serves_under(model.placement.kv) && kv.is_for(model.fingerprint()?))
    }

    /// Whether the `tokens` that were stored of `source` fail to ask for calls in the format that is now parsed.
    ///
    /// Release 0.1.0 knew only Hermes' and Llama's formats, and asked every other family for Hermes' by the tool prompt.
    /// No header tells that, so the tokens have to.
    pub(crate) fn has_outdated_tools(&self, source: &Source, tokens: &[u32]) -> bool {
        let format = self.model().dialect().call_format();
        if source.tools().is_empty() || *format == HERMES {
            return false;
        }
        // An extended context has the same text in other tokens.
        let text = |tokens: &[u32]| self.model().tokenizer.decode(tokens, true);
        let stored = text(tokens);
        // Llama's own templates gave those files the date of their day, so they differ for another reason.
        let may_be_outdated = *format != LLAMA || stored.contains(TOOL_PROMPT_START);
        may_be_outdated && !self.opening(source).is_ok_and(|opening| text(&opening) == stored)
    }

    /// Whether [`Context::open`](crate::Context::open) would use a stored context's KV, which this does not read.
    pub fn can_use(&self, store: &ContextStore, stored: &Stored) -> Result<bool> {
        if !self.has_kv_for(&stored.description)? {
            return Ok(false);
        }
        if stored.description.source == SourceKind::Document || *self.model().dialect().call_format() == HERMES {
            return Ok(true);
        }
        // A file that cannot be read is still listed. A request that names it gets the error.
        let read = || read_source_and_tokens(store.file(stored).ok()??).ok()?;
        let is_outdated = || read().is_some_and(|(source, tokens)| self.has_outdated_tools(&source, &tokens));
        Ok(!stored.has_outdated_tools.get_or_init(is_outdated))
    }
}
