//! Packs a stored context with further messages, prefilling only those where the stored KV allows it.

use rekindle_engine::Prefix;

use crate::{
    Agent, Context, ContextFile, Description, Error, Method, Packer, Progress, Recipe, Result, Source, Stored,
};

impl Stored {
    /// Refuses a context that does not hold all of its own text, since an extension must hold the whole conversation.
    pub fn check_extensible(&self) -> Result<()> {
        let Recipe { method, no_text, .. } = self.description.recipe;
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
    /// Packs this context, which was opened from `stored`, with the `later` conversation after it.
    pub fn pack_extended(
        &self,
        stored: &Stored,
        later: &Source,
        agent: &Agent,
        recipe: &Recipe,
        progress: Progress,
    ) -> Result<ContextFile> {
        stored.check_extensible()?;
        let opening = self.opening();
        let own_tokens = [opening.prefix.as_ref().map_or(&[][..], Prefix::tokens), &opening.tokens].concat();
        let whole = self.source().extended(later)?;
        let tokens = agent.extended_opening(self.source(), &own_tokens, later, &whole)?;
        // Lossy KV is not built on, so the new context loses only what its own recipe says. And KV that this process
        // computed for the stored context, and still has, needs no copy from the file.
        let is_cached = agent.engine.is_cached_by(&stored.owner, own_tokens, agent.cache_salt.clone())?;
        // Full KV that is rounded afterwards differs from what a q8 cache computes, so it counts as lossy here.
        let Description { recipe: stored_recipe, kv, .. } = &stored.description;
        let same_format = kv.as_ref().is_none_or(|kv| kv.cache_format == agent.model().placement.kv);
        let agent = match opening.prefix {
            Some(prefix) if stored_recipe.is_lossless() && same_format && !is_cached => agent.reusing(prefix),
            _ => agent.clone(),
        };
        Packer::new(&agent, &whole, progress).tokenized_as(tokens).pack(recipe)
    }
}
