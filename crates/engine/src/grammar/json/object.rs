//! The objects that a schema allows.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::reader::{Part, Reader, keyword};
use super::shape::{Object, Property, SetId};
use crate::Result;
use crate::grammar::budget::too_large;
use crate::grammar::regex::Regex;

/// The parser holds one item for each key that may come next.
const MAX_PROPERTIES: usize = 5_000;

/// What one part asks of the value of each key.
struct Demands<'a> {
    listed: Option<&'a Map<String, Value>>,
    /// The values in `listed` are constants, not schemas.
    is_constant: bool,
    patterns: Vec<(Regex, Part<'a>)>,
    /// For a key that is not listed and matches no pattern.
    additional: Option<Part<'a>>,
}

impl<'a> Reader<'a, '_> {
    pub(super) fn object(&mut self, parts: &[Part<'a>]) -> Result<Object<'a>> {
        let unsupported = ["dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"];
        self.skip_unsupported(parts, &unsupported)?;
        let demands = parts.iter().map(|&part| self.demands(part)).collect::<Result<Vec<_>>>()?;
        let required = self.required(parts)?;
        let (key_choices, key_patterns) = self.property_names(parts)?;

        let listed = demands.iter().filter_map(|demands| demands.listed).flat_map(Map::keys).map(String::as_str);
        let mut seen = HashSet::new();
        let mut names: Vec<&str> =
            listed.chain(required.iter().copied()).chain(key_choices.iter().map(String::as_str)).collect();
        self.budget.spend(names.iter().map(|name| 1 + demands.len() + name.len() / 4).sum())?;
        names.retain(|&name| seen.insert(name));
        if names.len() > MAX_PROPERTIES {
            let source = parts.last().map_or(self.document.root, |part| part.value());
            return Err(self.refusal(source, format_args!("an object may list at most {MAX_PROPERTIES} properties")));
        }

        let (required, key_choices): (HashSet<_>, HashSet<_>) =
            (required.into_iter().collect(), key_choices.iter().map(String::as_str).collect());
        let mut properties = Vec::new();
        for &name in &names {
            let is_allowed = key_choices.contains(name) || self.matches(&key_patterns, name)?;
            let parts = if is_allowed { self.parts_for_key(&demands, name)? } else { vec![Part::NOTHING] };
            let (value, required) = (self.set_of(parts)?, required.contains(name));
            properties.push(Property { name: name.to_owned(), value, required, discriminates: false });
        }
        let listed = Regex::any_of(names.into_iter().map(Regex::literal));
        Ok(Object {
            properties,
            others: self.other_keys(&demands, key_patterns, &listed)?,
            count: self.count(parts, "minProperties", "maxProperties")?,
            count_source: ["maxProperties", "minProperties"].iter().find_map(|name| keyword(parts, name).pop()),
        })
    }

    fn demands(&mut self, part: Part<'a>) -> Result<Demands<'a>> {
        if let Part::Constant(value) = part {
            let additional = Some(Part::NOTHING);
            return Ok(Demands { listed: value.as_object(), is_constant: true, patterns: Vec::new(), additional });
        }
        let (listed, by_pattern) = (self.map(part, "properties")?, self.map(part, "patternProperties")?);
        let closed = self.options.closed_objects && (listed.is_some() || by_pattern.is_some());
        let mut additional = part.get("additionalProperties").map(Part::Schema).or(closed.then_some(Part::NOTHING));
        let mut patterns = Vec::new();
        for (pattern, schema) in by_pattern.into_iter().flatten() {
            match self.pattern(pattern, schema)? {
                Some(keys) => patterns.push((keys, Part::Schema(schema))),
                // Without the pattern, there is no telling which keys are additional.
                None => additional = None,
            }
        }
        Ok(Demands { listed, is_constant: false, patterns, additional })
    }

    fn map(&self, part: Part<'a>, name: &str) -> Result<Option<&'a Map<String, Value>>> {
        match part.get(name) {
            Some(value) if !value.is_object() => self.skip(value, "it must be an object").map(|()| None),
            value => Ok(value.and_then(Value::as_object)),
        }
    }

    fn required(&mut self, parts: &[Part<'a>]) -> Result<Vec<&'a str>> {
        let mut required = Vec::new();
        for part in parts {
            if let Part::Constant(Value::Object(members)) = part {
                required.extend(members.keys().map(String::as_str));
            }
        }
        for names in keyword(parts, "required") {
            for name in self.list(names)?.unwrap_or_default() {
                match name.as_str() {
                    Some(name) => required.push(name),
                    None => self.skip(name, "it must be a string")?,
                }
            }
        }
        Ok(required)
    }

    /// The keys that `propertyNames` allows: those that it spells out, and all others.
    fn property_names(&mut self, parts: &[Part<'a>]) -> Result<(Vec<String>, Regex)> {
        let schemas: Vec<Part> = keyword(parts, "propertyNames").into_iter().map(Part::Schema).collect();
        let (mut choices, mut patterns) = (Vec::new(), Vec::new());
        for case in self.cases(&schemas)? {
            if let Some(&(one_of, _)) = case.one_of.first() {
                self.skip(one_of, "a oneOf cannot be enforced on keys; use anyOf")?;
            }
            if self.types(&case.parts)?.contains(&"string")
                && let Some(keys) = self.strings(&case.parts)?
            {
                match keys.as_literal() {
                    Some(key) => choices.push(key.to_owned()),
                    None => patterns.push(keys),
                }
            }
        }
        Ok((choices, Regex::any_of(patterns)))
    }

    fn parts_for_key(&mut self, demands: &[Demands<'a>], key: &str) -> Result<Vec<Part<'a>>> {
        let mut parts = Vec::new();
        for Demands { listed, is_constant, patterns, additional } in demands {
            let before = parts.len();
            let listed = listed.and_then(|listed| listed.get(key));
            parts.extend(listed.map(if *is_constant { Part::Constant } else { Part::Schema }));
            for (keys, part) in patterns {
                if self.matches(keys, key)? {
                    parts.push(*part);
                }
            }
            parts.extend(additional.filter(|_| parts.len() == before));
        }
        Ok(parts)
    }

    /// Splits the `allowed` keys that are not `listed` into groups that match the same patterns.
    fn other_keys(&mut self, demands: &[Demands<'a>], allowed: Regex, listed: &Regex) -> Result<Vec<(Regex, SetId)>> {
        let mut groups = vec![(allowed, Vec::new())];
        for Demands { patterns, additional, .. } in demands {
            // The flag says that one of this part's patterns has matched.
            let mut split: Vec<_> = groups.into_iter().map(|(keys, parts)| (keys, parts, false)).collect();
            for (pattern, part) in patterns {
                for (keys, parts, matched) in std::mem::take(&mut split) {
                    let matching = keys.clone().and(pattern.clone());
                    if self.is_empty(&matching)? {
                        split.push((keys, parts, matched));
                    } else {
                        split.push((matching, [&parts[..], &[*part]].concat(), true));
                        split.push((keys.except(pattern.clone()), parts, matched));
                    }
                }
            }
            groups = Vec::new();
            for (keys, mut parts, matched) in split {
                parts.extend(additional.filter(|_| !matched));
                groups.push((keys, parts));
            }
        }
        let mut others = Vec::new();
        for (keys, parts) in groups {
            let is_forbidden = parts.iter().any(|part| part.value() == &Value::Bool(false));
            let unlisted = keys.clone().except(listed.clone());
            if !is_forbidden && (keys.is_any_text() || !self.is_empty(&unlisted)?) {
                others.push((unlisted, self.set_of(parts)?));
            }
        }
        Ok(others)
    }

    fn is_empty(&mut self, keys: &Regex) -> Result<bool> {
        self.solver.is_empty(keys, self.budget)?.ok_or_else(too_large)
    }
}
