//! Places in a schema: where a `$ref` points, and the path of a value for an error message.

use std::collections::HashMap;
use std::ptr;

use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

use crate::Result;
use crate::grammar::budget::Budget;

/// The keywords whose keys are names that the schema's author chose. OpenAPI's definitions are in `schemas`.
const MAPS: [&str; 5] = ["properties", "patternProperties", "$defs", "definitions", "schemas"];
/// The keywords that hold instances, not schemas.
const INSTANCES: [&str; 4] = ["const", "enum", "default", "examples"];

pub struct Document<'a> {
    pub root: &'a Value,
    /// The schemas that have an `$id` or an `$anchor`, and the root.
    named: HashMap<Url, &'a Value>,
    /// The absolute form of each `$ref`, by the address of its value.
    references: HashMap<*const Value, Url>,
    /// Draft 4 spells it without the `$`.
    id_keyword: &'static str,
}

impl<'a> Document<'a> {
    pub fn new(root: &'a Value, budget: &mut Budget) -> Result<Self> {
        let is_draft_4 = root["$schema"].as_str().is_some_and(|draft| draft.contains("draft-04"));
        let base = Url::parse("json-schema:///").expect("it is a URL");
        let mut document = Self {
            root,
            named: HashMap::from([(base.clone(), root)]),
            references: HashMap::new(),
            id_keyword: if is_draft_4 { "id" } else { "$id" },
        };
        document.index(root, &base, budget)?;
        Ok(document)
    }

    fn index(&mut self, schema: &'a Value, base: &Url, budget: &mut Budget) -> Result<()> {
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Array(schemas) => return schemas.iter().try_for_each(|schema| self.index(schema, base, budget)),
            _ => return Ok(()),
        };
        budget.spend(1 + base.as_str().len() / 16)?;
        let id = schema[self.id_keyword].as_str().and_then(|id| base.join(id.trim_end_matches('#')).ok());
        let base = id.as_ref().unwrap_or(base);
        let anchor = schema["$anchor"].as_str().and_then(|anchor| base.join(&format!("#{anchor}")).ok());
        for name in id.iter().cloned().chain(anchor) {
            self.named.entry(name).or_insert(schema);
        }
        if let Some(target) = schema["$ref"].as_str().and_then(|reference| base.join(reference).ok()) {
            self.references.insert(&schema["$ref"], target);
        }
        for (keyword, value) in keywords {
            match value {
                Value::Object(schemas) if MAPS.contains(&keyword.as_str()) => {
                    schemas.values().try_for_each(|schema| self.index(schema, base, budget))?;
                }
                _ if INSTANCES.contains(&keyword.as_str()) => {}
                _ => self.index(value, base, budget)?,
            }
        }
        Ok(())
    }

    /// The schema that the value of a `$ref` points to, if it is in this document. Nothing is ever fetched.
    pub fn resolve(&self, reference: &Value, budget: &mut Budget) -> Result<Option<&'a Value>> {
        let Some(target) = self.references.get(&ptr::from_ref(reference)) else { return Ok(None) };
        budget.spend(1 + target.as_str().len() / 16)?;
        let pointer = percent_decode_str(target.fragment().unwrap_or_default()).decode_utf8_lossy();
        if !pointer.is_empty() && !pointer.starts_with('/') {
            return Ok(self.named.get(target).copied());
        }
        let mut resource = target.clone();
        resource.set_fragment(None);
        Ok(self.named.get(&resource).and_then(|resource| resource.pointer(&pointer)))
    }

    /// The JSON pointer of a value that is part of this document.
    pub fn path_of(&self, value: &Value) -> String {
        format!("#{}", path_within(self.root, value).unwrap_or_default())
    }
}

fn path_within(parent: &Value, value: &Value) -> Option<String> {
    if ptr::eq(parent, value) {
        return Some(String::new());
    }
    let (step, rest) = match parent {
        Value::Object(children) => {
            children.iter().find_map(|(key, child)| path_within(child, value).map(|rest| (key.clone(), rest)))?
        }
        Value::Array(children) => (0..)
            .zip(children)
            .find_map(|(index, child)| path_within(child, value).map(|rest| (format!("{index}"), rest)))?,
        _ => return None,
    };
    Some(format!("/{}{rest}", step.replace('~', "~0").replace('/', "~1")))
}
