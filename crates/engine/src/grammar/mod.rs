//! Replies that follow a grammar. Each kind of constraint is translated to Lark, which `llguidance` enforces.

mod budget;
mod builder;
mod compiler;
mod context_free;
mod gbnf;
mod json;
mod lark;
mod lark_parser;
mod lark_source;
mod matcher;
mod regex;
mod structural_tag;
mod syntax;
mod text_argument;

pub use self::builder::GrammarBuilder;
pub(crate) use self::compiler::Compiler;
use self::compiler::Vocabulary;
pub use self::json::JsonOptions;
pub use self::matcher::Grammar;
pub use self::syntax::ArgumentSyntax;
pub use self::text_argument::TextConstraint;
use crate::{Model, Result};

impl Model {
    /// A grammar for JSON values that match `schema`. One that cannot be enforced whole is refused with the path at fault.
    pub fn json_grammar(&self, schema: serde_json::Value) -> Result<Grammar> {
        let mut builder = GrammarBuilder::new(self);
        let start = builder.json(&schema, &JsonOptions::default())?;
        builder.compile(&start)
    }

    /// A grammar in `llguidance`'s variant of Lark.
    pub fn lark_grammar(&self, source: String) -> Result<Grammar> {
        self.grammar_vocabulary()?.compile(source, Vec::new(), Default::default())
    }

    fn grammar_vocabulary(&self) -> Result<&Vocabulary> {
        self.grammars
            .get_or_init(|| Compiler::new(&self.tokenizer, self.spec.vocab_size, &self.stop_tokens))
            .vocabulary()
    }
}
