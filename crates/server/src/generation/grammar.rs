//! The request fields that constrain an answer: OpenAI's, vLLM's old and new ones, and llama-server's.

use rekindle_chat::{Constraint, ConstraintKind as Kind, ShapeLimit};
use rekindle_engine::{Grammar, GrammarBuilder, JsonOptions, Model};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::body::JsonBody;
use crate::error::{ApiError, Result};
use crate::wire::{Object, TextOr};

const GUIDED_FIELDS: [&str; 7] = [
    "guided_json",
    "guided_json_object",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "guided_whitespace_pattern",
    "guided_decoding_backend",
];
/// Whichever of these a client names, it asks for a reply that matches, and gets one.
const BACKENDS: [&str; 5] = ["auto", "guidance", "xgrammar", "outlines", "lm-format-enforcer"];

/// How a text completion is constrained.
pub struct TextPlan {
    pub grammar: Option<Grammar>,
    /// The request field to name if the grammar fails during the reply.
    pub grammar_field: &'static str,
}

impl TextPlan {
    pub fn read(body: &JsonBody, model: &Model) -> Result<Self> {
        let Some(constraint) = read_constraint(body)? else {
            return Ok(Self { grammar: None, grammar_field: "response_format" });
        };
        let mut builder = GrammarBuilder::new(model);
        let start = constraint.add_to(&mut builder)?;
        let grammar = builder.compile(&start).map_err(|error| blame(error, constraint.field))?;
        Ok(Self { grammar: Some(grammar), grammar_field: constraint.field })
    }
}

/// Names `field` as the source of a grammar that cannot be used.
fn blame(error: rekindle_engine::Error, field: &str) -> ApiError {
    ApiError::from_engine(error, field, field)
}

#[derive(Deserialize)]
struct Fields {
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    // vLLM's before `structured_outputs`.
    guided_json: Option<TextOr<Object>>,
    guided_json_object: Option<bool>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    guided_whitespace_pattern: Option<String>,
    guided_decoding_backend: Option<String>,
    structural_tag: Option<TextOr<Object>>,
    // llama-server's.
    grammar: Option<String>,
    grammar_lazy: Option<bool>,
    json_schema: Option<TextOr<Object>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ResponseFormat {
    r#type: String,
    json_schema: Option<NamedSchema>,
    /// Where llama-server's clients put the schema of a `json_object`.
    schema: Option<Object>,
    // A structural tag has the first, or else the other two.
    format: Option<Value>,
    structures: Option<Value>,
    triggers: Option<Value>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct NamedSchema {
    schema: Object,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object", deny_unknown_fields)]
struct StructuredOutputs {
    json: Option<TextOr<Object>>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
    structural_tag: Option<TextOr<Object>>,
    disable_any_whitespace: Option<bool>,
    disable_additional_properties: Option<bool>,
    whitespace_pattern: Option<String>,
    /// There is one backend, so nothing ever falls back to another.
    #[serde(rename = "disable_fallback")]
    _disable_fallback: Option<bool>,
}

/// The request's constraint, unless its answer is free text.
pub fn read_constraint(body: &JsonBody) -> Result<Option<Constraint>> {
    let mut fields: Fields = body.parse()?;
    fields.refuse_unsupported(body)?;
    let (options, has_structured_outputs) = (fields.json_options()?, fields.structured_outputs.is_some());
    let mut constraints = fields.kinds()?.into_iter();
    match (constraints.next(), constraints.next()) {
        (Some((first, _)), Some((second, _))) => {
            Err(ApiError::invalid(second, format!("cannot stand beside {first}; send one constraint")))
        }
        (Some((field, kind)), None) => Ok(Some(Constraint { field, kind, options })),
        (None, _) if has_structured_outputs => Err(ApiError::invalid(
            "structured_outputs",
            "must have one of json, json_object, regex, choice, grammar and structural_tag",
        )),
        (None, _) => Ok(None),
    }
}

impl Fields {
    fn refuse_unsupported(&self, body: &JsonBody) -> Result<()> {
        let is_unknown = |name: &str| name.starts_with("guided_") && !GUIDED_FIELDS.contains(&name);
        if let Some((name, _)) = body.fields()?.find(|&(name, json)| is_unknown(name) && json != b"null") {
            return Err(ApiError::invalid(name, format!("is not supported; use one of {}", GUIDED_FIELDS.join(", "))));
        }
        if self.guided_decoding_backend.as_deref().is_some_and(|backend| !BACKENDS.contains(&backend)) {
            let reason = format!("must be left out, or be one of {}, with no options", BACKENDS.join(", "));
            return Err(ApiError::invalid("guided_decoding_backend", reason));
        }
        if self.grammar_lazy == Some(true) {
            return Err(ApiError::invalid(
                "grammar_lazy",
                "is not supported; use a structural_tag, which has triggers",
            ));
        }
        Ok(())
    }

    fn json_options(&mut self) -> Result<JsonOptions> {
        let none = StructuredOutputs::default();
        let structured = self.structured_outputs.as_ref().unwrap_or(&none);
        let patterns = [
            ("guided_whitespace_pattern", self.guided_whitespace_pattern.take()),
            ("structured_outputs.whitespace_pattern", structured.whitespace_pattern.clone()),
            (
                "structured_outputs.disable_any_whitespace",
                (structured.disable_any_whitespace == Some(true)).then(String::new),
            ),
        ];
        let mut patterns = patterns.into_iter().filter_map(|(field, pattern)| Some((field, pattern?)));
        let whitespace = match (patterns.next(), patterns.next()) {
            (Some((first, _)), Some((second, _))) => {
                return Err(ApiError::invalid(second, format!("cannot stand beside {first}; send one of them")));
            }
            (Some((field, pattern)), None) => {
                JsonOptions::check_whitespace(&pattern).map_err(|error| blame(error, field))?;
                Some(pattern)
            }
            (None, _) => None,
        };
        let closed_objects = structured.disable_additional_properties == Some(true);
        Ok(JsonOptions { whitespace, closed_objects, ..JsonOptions::default() })
    }

    /// Every constraint that the request has, with its field.
    fn kinds(self) -> Result<Vec<(&'static str, Kind)>> {
        let structured = self.structured_outputs.unwrap_or_default();
        let any_object = |wanted: Option<bool>| (wanted == Some(true)).then(|| Kind::Json(json!({"type": "object"})));
        let mut kinds = vec![
            ("response_format", self.response_format.map(ResponseFormat::kind).transpose()?.flatten()),
            ("structured_outputs.json_object", any_object(structured.json_object)),
            ("structured_outputs.regex", structured.regex.map(Kind::Regex)),
            ("structured_outputs.choice", structured.choice.map(Kind::Choice)),
            ("structured_outputs.grammar", structured.grammar.map(Kind::Grammar)),
            ("guided_json_object", any_object(self.guided_json_object)),
            ("guided_regex", self.guided_regex.map(Kind::Regex)),
            ("guided_choice", self.guided_choice.map(Kind::Choice)),
            ("guided_grammar", self.guided_grammar.map(Kind::Grammar)),
            // Front ends for llama-server send an empty string for a grammar that was left blank.
            ("grammar", self.grammar.filter(|source| !source.trim().is_empty()).map(Kind::Grammar)),
        ];
        for (field, value, kind) in [
            ("structured_outputs.json", structured.json, Kind::Json as fn(Value) -> Kind),
            ("structured_outputs.structural_tag", structured.structural_tag, Kind::StructuralTag),
            ("guided_json", self.guided_json, Kind::Json),
            ("structural_tag", self.structural_tag, Kind::StructuralTag),
            ("json_schema", self.json_schema, Kind::Json),
        ] {
            kinds.push((field, value.map(|value| inline_json(value, field)).transpose()?.map(kind)));
        }
        Ok(kinds.into_iter().filter_map(|(field, kind)| Some((field, kind?))).collect())
    }
}

impl ResponseFormat {
    fn kind(self) -> Result<Option<Kind>> {
        Ok(Some(match (self.r#type.as_str(), self.json_schema) {
            ("text", _) => return Ok(None),
            ("json_object", _) => Kind::Json(self.schema.map_or_else(|| json!({"type": "object"}), Value::Object)),
            ("json_schema", Some(named)) => Kind::Json(named.schema.into()),
            ("json_schema", None) => return Err(ApiError::invalid("response_format.json_schema", "is required")),
            ("structural_tag", _) => Kind::StructuralTag(
                json!({"format": self.format, "structures": self.structures, "triggers": self.triggers}),
            ),
            _ => {
                let reason = "must be text, json_object, json_schema or structural_tag";
                return Err(ApiError::invalid("response_format.type", reason));
            }
        }))
    }
}

/// An object, which may have been sent as JSON in a string.
fn inline_json(value: TextOr<Object>, field: &str) -> Result<Value> {
    match value {
        TextOr::Other(object) => Ok(object.into()),
        TextOr::Text(text) => {
            ShapeLimit::default().check(text.as_bytes()).map_err(|reason| ApiError::invalid(field, reason))?;
            serde_json::from_str(&text).map_err(|error| ApiError::invalid(field, format!("is not valid JSON: {error}")))
        }
    }
}
