//! JSON schemas as rules of a Lark grammar.

use rekindle_engine::{Grammar, Model};
use serde::Deserialize;
use serde_json::json;

use crate::body::JsonBody;
use crate::error::{ApiError, Result};
use crate::wire::Object;

/// What may stand between two pieces of JSON. It allows indentation, but a reply cannot run on in it.
const WHITESPACE: &str = r" |\n[ \t]{0,40}";

/// How a text completion is constrained.
pub struct TextPlan {
    pub grammar: Option<Grammar>,
    /// The request field to name if the grammar fails during the reply.
    pub grammar_field: &'static str,
}

impl TextPlan {
    pub fn read(body: &JsonBody, model: &Model) -> Result<Self> {
        let grammar_field = "response_format";
        let grammar = body.parse::<Constraint>()?.rule()?.map(|rule| model.lark_grammar(format!("start: {rule}")));
        let grammar = grammar.transpose().map_err(|error| ApiError::from_engine(error, "prompt", grammar_field))?;
        Ok(Self { grammar, grammar_field })
    }
}

/// The request's fields that constrain the answer.
#[derive(Deserialize)]
pub struct Constraint {
    response_format: Option<ResponseFormat>,
}

impl Constraint {
    /// The rule that the answer must match, unless it is free text.
    pub fn rule(&self) -> Result<Option<String>> {
        self.response_format.as_ref().map_or(Ok(None), ResponseFormat::rule)
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ResponseFormat {
    r#type: String,
    json_schema: Option<NamedSchema>,
    /// Where llama-server's clients put the schema of a `json_object`.
    schema: Option<Object>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct NamedSchema {
    schema: Object,
}

impl ResponseFormat {
    fn rule(&self) -> Result<Option<String>> {
        let schema = match (self.r#type.as_str(), &self.json_schema) {
            ("text", _) => return Ok(None),
            ("json_object", _) => self.schema.clone().unwrap_or(Object::from_iter([("type".into(), "object".into())])),
            ("json_schema", Some(named)) => named.schema.clone(),
            ("json_schema", None) => return Err(ApiError::invalid("response_format.json_schema", "is required")),
            _ => return Err(ApiError::invalid("response_format.type", "must be text, json_object or json_schema")),
        };
        Ok(Some(json_rule(schema, Keywords::All)))
    }
}

/// Which of a schema's keywords are enforced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keywords {
    /// A schema with one that no grammar can enforce, such as `uniqueItems`, is refused.
    All,
    Supported,
}

pub fn json_rule(mut schema: Object, keywords: Keywords) -> String {
    let options = json!({"whitespace_pattern": WHITESPACE, "lenient": keywords == Keywords::Supported});
    schema.insert("x-guidance".into(), options);
    format!("%json {}", serde_json::Value::Object(schema))
}
