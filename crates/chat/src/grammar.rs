//! The grammar of a whole reply: reasoning, then tool calls or a constrained answer.

use rekindle_dialect::{CUSTOM_INPUT, Syntax};
use rekindle_engine::{ArgumentSyntax, Error, Grammar, GrammarBuilder, JsonOptions, Model, TextConstraint};
use serde_json::{Value, json};

use crate::error::blame;
use crate::layout::{Markup, Parts};
use crate::tools::{Function, InputFormat, Tools};
use crate::{Constraint, ConstraintKind, Result};

/// Each attempt may use up the builder's whole budget.
const MAX_ATTEMPTS: usize = 3;

pub struct ReplyGrammar<'a> {
    pub tools: &'a Tools,
    /// What a reply that calls no tool must match.
    pub answer: Option<&'a Constraint>,
    pub markup: &'a Markup,
}

/// Why an attempt to compile the grammar failed.
enum Failure {
    Refused(crate::Error),
    /// The schema of the tool at this index, which is not strict, cannot be enforced even in part.
    LooseTool(usize),
    /// No one part is at fault.
    Whole(Error),
}

impl<'a> ReplyGrammar<'a> {
    pub fn is_needed(&self) -> bool {
        self.tools.required || self.answer.is_some() || self.tools.has_strict()
    }

    /// Whether whatever begins as a call is a valid one.
    pub fn enforces_calls(&self) -> bool {
        // With no tag around it, a call looks like the start of any other JSON.
        self.is_needed() && (self.tools.required || !self.markup.calls.open.is_empty())
    }

    /// The request field to name if the grammar fails.
    pub fn field(&self) -> &'static str {
        self.answer.map_or("tools", |answer| answer.field)
    }

    /// A tool that is not strict never fails a request: if its schema is too much, its arguments are any object.
    pub fn compile(&self, model: &Model) -> Result<Grammar> {
        let strict: Vec<bool> = self.tools.callable.iter().map(|function| function.strict).collect();
        let (mut enforced, mut attempts) = (vec![true; strict.len()], 0);
        loop {
            attempts += 1;
            match self.attempt(model, &enforced) {
                Ok(grammar) => return Ok(grammar),
                Err(Failure::Refused(error)) => return Err(error),
                Err(Failure::LooseTool(index)) if attempts < MAX_ATTEMPTS - 1 => enforced[index] = false,
                Err(Failure::Whole(error)) if enforced == strict => return Err(blame(error, self.field())),
                Err(Failure::LooseTool(_) | Failure::Whole(_)) => enforced.clone_from(&strict),
            }
        }
    }

    /// `enforced` says, for each tool, whether its arguments are held to its schema.
    fn attempt(&self, model: &Model, enforced: &[bool]) -> Result<Grammar, Failure> {
        let mut builder = GrammarBuilder::new(model);
        let answer = self.answer.map(|answer| answer.add_to(&mut builder)).transpose().map_err(Failure::Refused)?;
        let calls = self.calls(&mut builder, enforced)?;
        let free_text = !self.tools.required && answer.is_none();
        let (rules, start) =
            self.markup.rules(Parts { calls, parallel: self.tools.parallel, answer, free_text }, model);
        rules.iter().try_for_each(|(name, body)| builder.define(name, body)).map_err(Failure::Whole)?;
        builder.compile(&start).map_err(Failure::Whole)
    }

    /// Each tool's name, and the Lark expression for its arguments.
    fn calls(&self, builder: &mut GrammarBuilder, enforced: &[bool]) -> Result<Vec<(&'a str, String)>, Failure> {
        let mut functions: Vec<(usize, &Function)> = self.tools.callable.iter().enumerate().collect();
        // The strict tools have the first claim on the budget.
        functions.sort_by_key(|(_, function)| !function.strict);
        let call = |(index, function): (usize, &'a Function)| match self.arguments(builder, function, enforced[index]) {
            Ok(arguments) => Ok((&*function.name, arguments)),
            Err(Error::Invalid { reason, .. }) if function.strict => {
                let (kind, part) = if function.custom.is_some() { ("custom", "format") } else { ("strict", "schema") };
                Err(Failure::Refused(crate::Error::Tool { kind, name: function.name.clone(), part, reason }))
            }
            Err(_) if enforced[index] => Err(Failure::LooseTool(index)),
            Err(error) => Err(Failure::Whole(error)),
        };
        functions.into_iter().map(call).collect()
    }

    /// Unless they are `enforced`, the arguments are any object.
    fn arguments(&self, builder: &mut GrammarBuilder, function: &Function, enforced: bool) -> Result<String, Error> {
        let syntax = match self.markup.calls.syntax {
            Syntax::Json => ArgumentSyntax::Json,
            Syntax::Tags => ArgumentSyntax::Tags,
            Syntax::Python => ArgumentSyntax::Python,
            Syntax::Delimited(quote) => {
                let reason = format!("cannot be enforced, since the model's tokenizer lacks the token {quote}");
                let quote = self.markup.markers.token(quote).ok_or(Error::Invalid { field: "grammar", reason })?;
                ArgumentSyntax::Delimited { quote }
            }
        };
        let text = match &function.custom {
            Some(InputFormat::Matching(ConstraintKind::Regex(pattern))) => TextConstraint::Regex(pattern),
            Some(InputFormat::Matching(ConstraintKind::Grammar(source))) => TextConstraint::Grammar(source),
            _ => {
                let schema = if enforced { arguments_schema(function) } else { json!({"type": "object"}) };
                let options =
                    JsonOptions { lenient: !function.strict, any_order: !function.strict, ..Default::default() };
                return builder.arguments(&schema, &options, syntax);
            }
        };
        builder.text_argument(CUSTOM_INPUT, text, syntax)
    }
}

/// A tool takes the parameters that it lists and no others, unless its schema says more about that.
fn arguments_schema(function: &Function) -> Value {
    let mut schema = function.parameters.clone().unwrap_or_default();
    let properties = schema.get("properties").and_then(Value::as_object);
    let is_listed =
        |name: &Value| properties.zip(name.as_str()).is_some_and(|(listed, name)| listed.contains_key(name));
    let lists_all = schema.get("required").and_then(Value::as_array).into_iter().flatten().all(is_listed)
        && ["$ref", "allOf", "anyOf", "oneOf", "minProperties"].iter().all(|&keyword| !schema.contains_key(keyword));
    if lists_all && (properties.is_some() || schema.is_empty()) {
        schema.entry("additionalProperties").or_insert(json!(false));
    }
    schema.insert("type".into(), json!("object"));
    schema.into()
}
