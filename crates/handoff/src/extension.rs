//! Packs a stored context with further messages, prefilling only those where the stored KV allows it.

use std::sync::Arc;

use rekindle_engine::{Owner, Prefix};

use crate::{Agent, Context, ContextFile, Description, Error, Method, Packer, Progress, Recipe, Result, Source};

impl Description {
    /// Refuses a context that does not hold all of its own text, since an extension must hold the whole conversation.
    pub fn check_extensible(&self) -> Result<()> {
        let Recipe { method, no_text, .. } = self.recipe;
        let lack = match method {
            _ if no_text => "was stored with no_text".to_owned(),
            Method::Kv | Method::Text => return Ok(()),
            _ => format!("holds only what the {method} method left of its text"),
        };
        let way_out = "store the whole conversation as messages, or extend a context that has its text";
        Err(Error::invalid("context", format!("{lack}, so it cannot be extended; {way_out}")))
    }
}

impl Context {
    /// Packs this context, which was opened from the file that `stored` describes if from any, with the `later`
    /// conversation after it. `owner` is that of the pages which were computed for the file.
    pub fn pack_extended(
        &self,
        stored: Option<&Description>,
        owner: Option<&Owner>,
        later: &Source,
        agent: &Agent,
        recipe: &Recipe,
        progress: Progress,
    ) -> Result<ContextFile> {
        stored.map(Description::check_extensible).transpose()?;
        if let Some(files) = self.files().filter(|_| self.is_searched()) {
            if !recipe.suits_sections() {
                let reason = "is searched, and has no KV or whole text to pack; leave the packing options out";
                return Err(Error::invalid("context", reason));
            }
            let earlier = Some(self.source()).filter(|source| !source.messages().is_empty());
            let whole = earlier.map_or_else(|| Ok(later.clone()), |earlier| earlier.extended(later))?;
            return ContextFile::of_sections(files, Some(&whole));
        }
        let opening = self.opening();
        let own_tokens = [opening.prefix.as_ref().map_or(&[][..], Prefix::tokens), &opening.tokens].concat();
        let whole = self.source().extended(later)?;
        let tokens = match agent.extended_opening(self.source(), &own_tokens, later, &whole) {
            // A conversation that has outgrown the context goes on by searching its files.
            Err(error) if error.is_too_long() && recipe.suits_sections() => {
                return self.as_searched().ok_or(error)?.pack_extended(None, None, later, agent, recipe, progress);
            }
            tokens => tokens?,
        };
        // Lossy KV is not built on, so the new context loses only what its own recipe says. And KV that this process
        // computed for the stored context, and still has, needs no copy from the file.
        let is_cached = match owner {
            Some(owner) => agent.engine.is_cached_by(owner, own_tokens, agent.cache_salt.clone())?,
            None => false,
        };
        // Full KV that is rounded afterwards differs from what a q8 cache computes, so it counts as lossy here.
        let is_exact = stored.is_some_and(|Description { recipe, kv, .. }| {
            recipe.is_lossless() && kv.as_ref().is_none_or(|kv| kv.cache_format == agent.model().placement.kv)
        });
        let agent = match opening.prefix {
            Some(prefix) if is_exact && !is_cached => agent.reusing(prefix),
            _ => agent.clone(),
        };
        Packer::new(&agent, &whole, progress).made_of(self.files().map(Arc::as_ref)).tokenized_as(tokens).pack(recipe)
    }
}
