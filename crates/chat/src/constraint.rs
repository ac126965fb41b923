//! What an answer must match.

use rekindle_engine::{GrammarBuilder, JsonOptions};
use serde_json::Value;

use crate::Result;
use crate::error::blame;

#[derive(Debug, Clone)]
pub struct Constraint {
    /// The request field that it came from, to name in an error.
    pub field: &'static str,
    pub kind: ConstraintKind,
    pub options: JsonOptions,
}

#[derive(Debug, Clone)]
pub enum ConstraintKind {
    /// A JSON schema.
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    /// GBNF or Lark.
    Grammar(String),
    StructuralTag(Value),
}

impl Constraint {
    pub fn json(field: &'static str, schema: Value) -> Self {
        Self { field, kind: ConstraintKind::Json(schema), options: JsonOptions::default() }
    }

    /// Adds its rules to a grammar, and returns the name of the first.
    pub fn add_to(&self, builder: &mut GrammarBuilder) -> Result<String> {
        let start = match &self.kind {
            ConstraintKind::Json(schema) => builder.json(schema, &self.options),
            ConstraintKind::Regex(pattern) => builder.regex(pattern),
            ConstraintKind::Choice(choices) => builder.choice(choices),
            ConstraintKind::Grammar(source) => builder.grammar(source),
            ConstraintKind::StructuralTag(tag) => builder.structural_tag(tag, &self.options),
        };
        start.map_err(|error| blame(error, self.field))
    }

    /// Whether it is the format of OpenAI's or Anthropic's API, and not one of vLLM's or llama-server's fields.
    pub(crate) fn is_output_format(&self) -> bool {
        self.field.ends_with("format")
    }
}
