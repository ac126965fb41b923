//! Packs a source by the method that a recipe names.

use crate::{ContextFile, Error, Method, Packer, Recipe, Result, Source, kv, text};

impl Packer<'_> {
    pub fn pack(&mut self, recipe: &Recipe) -> Result<ContextFile> {
        self.start_recipe();
        let recipe = recipe.resolved()?;
        match (recipe.method, self.source) {
            (Method::Kv, Source::Conversation(_)) if recipe.no_text => {
                Err(Error::invalid("no_text", "goes with a document, not with messages"))
            }
            (Method::Kv, _) => kv::pack(self, recipe),
            (Method::Text, source) => ContextFile::of_text(source, self.files, &recipe),
            (_, Source::Document(document)) => text::pack(self, document, recipe),
            (method, Source::Conversation(_)) => {
                Err(Error::invalid("method", format!("must be kv or text for messages, not {method}")))
            }
        }
    }
}
