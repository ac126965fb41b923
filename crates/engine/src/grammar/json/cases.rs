//! Expands `$ref`, `allOf`, `anyOf`, `oneOf`, `enum` and `const` into cases, of which a value must meet at least one.

use std::ptr;

use serde_json::Value;

use super::reader::{Part, Reader};
use crate::Result;
use crate::grammar::budget::too_large;

/// How many combinators and references may apply to one value, each inside the last.
const MAX_DEPTH: usize = 128;

/// Every keyword that can rule a value out. All others are annotations.
#[rustfmt::skip]
const ASSERTIONS: [&str; 38] = [
    "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "type",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "minLength", "maxLength", "pattern", "format",
    "items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems",
    "properties", "patternProperties", "additionalProperties", "propertyNames", "required", "minProperties",
    "maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
];

#[derive(Clone, Default)]
pub struct Case<'a> {
    /// A value meets the case if it meets what these ask apart from their combinators.
    pub parts: Vec<Part<'a>>,
    /// Each `oneOf` that was expanded, and the index of the branch that was taken.
    pub one_of: Vec<(&'a Value, usize)>,
}

impl Part<'_> {
    pub fn allows_anything(self) -> bool {
        match self {
            Self::Schema(Value::Object(keywords)) => !ASSERTIONS.iter().any(|&name| keywords.contains_key(name)),
            Self::Schema(schema) => schema == &Value::Bool(true),
            Self::Constant(_) => false,
        }
    }
}

impl<'a> Reader<'a, '_> {
    /// The target of a schema that is only a `$ref`, so that all uses of a definition share its rules.
    pub(super) fn without_indirection(&mut self, part: Part<'a>) -> Result<Part<'a>> {
        match part.get("$ref") {
            Some(reference) if ASSERTIONS.iter().filter(|name| part.get(name).is_some()).count() == 1 => {
                Ok(self.document.resolve(reference, self.budget)?.map_or(part, Part::Schema))
            }
            _ => Ok(part),
        }
    }

    pub(super) fn cases(&mut self, parts: &[Part<'a>]) -> Result<Vec<Case<'a>>> {
        let mut cases = vec![Case::default()];
        for &part in parts {
            let more = match part {
                Part::Schema(schema) => self.expand(schema, &mut Vec::new())?,
                Part::Constant(_) => vec![Case { parts: vec![part], one_of: Vec::new() }],
            };
            cases = self.product(&cases, &more)?;
        }
        Ok(cases)
    }

    /// `enclosing` are the schemas that are being expanded for the same value.
    fn expand(&mut self, schema: &'a Value, enclosing: &mut Vec<&'a Value>) -> Result<Vec<Case<'a>>> {
        self.budget.spend(1)?;
        let forbids_all = schema.get("not").is_some_and(|negated| Part::Schema(negated).allows_anything());
        let is_circular = enclosing.iter().any(|&outer| ptr::eq(outer, schema));
        if schema == &Value::Bool(false) || forbids_all || is_circular {
            return Ok(Vec::new());
        }
        let Value::Object(keywords) = schema else {
            if !schema.is_boolean() {
                self.skip(schema, "a schema must be an object or a boolean")?;
            }
            return Ok(vec![Case::default()]);
        };
        if enclosing.len() == MAX_DEPTH {
            return Err(too_large());
        }

        self.budget.spend(keywords.len())?;
        enclosing.push(schema);
        let mut cases = vec![Case::default()];
        // The schema's own properties keep their place among those that its combinators add.
        let own = [Case { parts: vec![Part::Schema(schema)], one_of: Vec::new() }];
        for (name, value) in keywords {
            if name == "properties" {
                cases = self.product(&cases, &own)?;
            } else if let Some(more) = self.combinator(schema, name, value, enclosing)? {
                cases = self.product(&cases, &more)?;
            }
        }
        enclosing.pop();
        if keywords.contains_key("properties") { Ok(cases) } else { self.product(&cases, &own) }
    }

    /// The cases of one keyword, or `None` if it does not combine schemas.
    fn combinator(
        &mut self,
        schema: &'a Value,
        name: &str,
        value: &'a Value,
        enclosing: &mut Vec<&'a Value>,
    ) -> Result<Option<Vec<Case<'a>>>> {
        let constant = |value| Case { parts: vec![Part::Constant(value)], one_of: Vec::new() };
        match name {
            "const" => Ok(Some(vec![constant(value)])),
            "enum" => Ok(self.list(value)?.map(|values| values.iter().map(constant).collect())),
            "$ref" => match self.document.resolve(value, self.budget)? {
                Some(target) => self.expand(target, enclosing).map(Some),
                None => self.skip(value, "a $ref must point to a part of the same schema").map(|()| None),
            },
            "allOf" => {
                let mut cases = vec![Case::default()];
                for branch in self.list(value)?.unwrap_or_default() {
                    let more = self.expand(branch, enclosing)?;
                    cases = self.product(&cases, &more)?;
                }
                Ok(Some(cases))
            }
            "anyOf" | "oneOf" => {
                let Some(branches) = self.list(value)? else { return Ok(None) };
                let mut cases = Vec::new();
                for (index, branch) in branches.iter().enumerate() {
                    for mut case in self.expand(branch, enclosing)? {
                        case.one_of.extend((name == "oneOf").then_some((value, index)));
                        cases.push(case);
                    }
                }
                Ok(Some(cases))
            }
            "not" if value == &Value::Bool(false) => Ok(None),
            "if" if schema.get("then").is_none() && schema.get("else").is_none() => Ok(None),
            "not" | "if" | "$dynamicRef" | "$recursiveRef" => {
                self.skip(value, format_args!("{name} cannot be enforced; list the allowed cases with anyOf"))?;
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    /// The cases of a value that must meet one of `left` and one of `right`.
    fn product(&mut self, left: &[Case<'a>], right: &[Case<'a>]) -> Result<Vec<Case<'a>>> {
        let mut cases = Vec::new();
        for first in left {
            for second in right {
                let lengths = [first, second].map(|case| case.parts.len() + case.one_of.len());
                self.budget.spend(2 + lengths[0] + lengths[1])?;
                let parts = [&first.parts[..], &second.parts].concat();
                cases.push(Case { parts, one_of: [&first.one_of[..], &second.one_of].concat() });
            }
        }
        Ok(cases)
    }
}
