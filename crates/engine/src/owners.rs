//! Requests on behalf of a stored text, and erasing what they leave in the cache.

use std::io;
use std::sync::Arc;

use rekindle_cache::{Erasure, Key, Owner, TextKeys};

use crate::prefix::root_after_prefix;
use crate::worker::Command;
use crate::{Engine, Prefix, Request, Result};

/// A stored text, as requests with no owner may have cached it.
pub struct CachedText {
    pub tokens: Vec<u32>,
    pub cache_salt: Option<String>,
    /// So many first tokens are common to other texts, as a system prompt is. The pages that they fill stay.
    pub common: usize,
    /// The name of the [`Prefix`] that holds its KV.
    pub prefix_name: [u8; 32],
}

impl Engine {
    /// The same engine, whose requests without a prefix add pages to the cache as `owner`'s.
    pub fn owned_by(&self, owner: Arc<Owner>) -> Self {
        Self(self.0.clone(), Some(self.1.clone().unwrap_or_else(Prefix::empty).owned_by(owner)))
    }

    /// The same engine, whose requests without a prefix take from `prefix` the KV of the tokens that they share with it.
    pub fn reusing(&self, prefix: Prefix) -> Self {
        Self(self.0.clone(), Some(Prefix(prefix.0, self.1.as_ref().and_then(|own| own.1.clone()))))
    }

    /// Whether the device has all of `prompt`, as one of `owner`'s requests computed it.
    pub fn is_cached_by(&self, owner: &Owner, prompt: Vec<u32>, cache_salt: Option<String>) -> Result<bool> {
        let (sequence, _) = self.prepare(Request { cache_salt, ..Request::new(prompt) }, 0)?;
        let (owner, root, tokens) = (owner.clone(), sequence.root, sequence.tokens);
        self.ask(|answer| Command::IsCachedBy { owner, root, tokens, answer })
    }

    /// The keys that find the pages of `text` in every group.
    pub fn text_keys(&self, CachedText { tokens, cache_salt, common, prefix_name }: CachedText) -> Vec<TextKeys> {
        let salted = |root: Key| cache_salt.as_ref().map_or(root, |salt| root.with("salt", salt.as_bytes()));
        let roots = &self.0.roots;
        let places = [(salted(roots[0]), common), (salted(root_after_prefix(roots[0], &prefix_name)), 0)];
        places.into_iter().flat_map(|(root, common)| TextKeys::in_groups(roots, root, &tokens, common)).collect()
    }

    /// Erases from every tier `owner`'s pages and the unowned ones of `texts`, and forgets `owner`'s replies.
    /// Running requests go on unchanged, and `owner`'s add nothing more to the cache. The inner error names a tier that
    /// could not be erased. Only the caller waits for the lower tiers.
    pub fn erase(&self, owner: &Owner, texts: impl IntoIterator<Item = TextKeys>) -> Result<io::Result<()>> {
        owner.mark_erased();
        let texts = texts.into_iter().collect();
        let erasures = self.ask(|answer| Command::Erase { owner: owner.clone(), texts, answer })?;
        Ok(erasures.into_iter().map(Erasure::finish).fold(Ok(()), io::Result::and))
    }

    /// Gives `request` this handle's prefix, as far as that serves its first `reusable` tokens, and returns its owner.
    pub(crate) fn resolve_prefix(&self, request: &mut Request, reusable: usize) -> Option<Owner> {
        if let Some(own) = self.1.as_ref().filter(|_| request.prefix.is_none()) {
            let needs_every_logit = request.prompt_logprobs.is_some();
            let reusable = if needs_every_logit { 0 } else { reusable.min(request.prompt.len().saturating_sub(1)) };
            let prefix = own.shared_with(&request.prompt[..reusable], &self.model().kv_groups);
            request.prompt.drain(..prefix.positions());
            request.shared_tokens = request.shared_tokens.saturating_sub(prefix.positions());
            request.prefix = Some(prefix);
        }
        let owner = request.prefix.as_ref()?.1.as_deref().cloned();
        request.prefix.take_if(|prefix| prefix.positions() == 0);
        owner
    }
}
