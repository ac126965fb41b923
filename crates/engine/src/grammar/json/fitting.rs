//! Narrows a schema to the values that read back as themselves from a syntax whose keys or strings have no quotes.

use std::collections::{BTreeSet, HashMap};
use std::mem::take;

use serde_json::Value;

use super::members::can_require_in_any_order;
use super::reader::Reader;
use super::shape::{ANYTHING, Count, Object, SetId, Shape, ValueSet, Variant};
use crate::Result;
use crate::grammar::regex::Regex;
use crate::grammar::syntax::{ArgumentSyntax, END_TAG, texts_with_end_tag, unwritable_key};

impl<'a> Reader<'a, '_> {
    /// Returns the objects that the arguments may be. They are copies, because a schema may refer to its own root, and
    /// the outermost object has a syntax of its own.
    pub(super) fn fit(
        &mut self,
        root: SetId,
        inhabited: &mut Vec<bool>,
        syntax: ArgumentSyntax,
    ) -> Result<Vec<Object<'a>>> {
        let bare_keys = syntax.bare_keys();
        let has_bare_keys_throughout = matches!(syntax, ArgumentSyntax::Delimited { .. });
        for id in (0..self.sets.len()).filter(|_| has_bare_keys_throughout) {
            let mut variants = take(&mut self.sets[id].variants);
            for variant in variants.iter_mut().filter(|variant| variant.shape.is_inhabited(inhabited)) {
                let Shape::Object(object) = &mut variant.shape else { continue };
                self.fit_keys(object, self.source(id), &bare_keys, inhabited)?;
                if !can_require_in_any_order(object) {
                    self.skip(self.source(id), "too many properties are required for this model's tool calls")?;
                }
            }
            self.sets[id].variants = variants;
        }

        let mut objects = Vec::new();
        for shape in self.inhabited_shapes(root, inhabited) {
            if let Shape::Object(object) = shape {
                objects.push(object.clone());
            }
        }
        if objects.is_empty() {
            return Err(self.refusal(self.document.root, "a tool's arguments must be an object"));
        }
        for object in objects.iter_mut().filter(|_| !has_bare_keys_throughout) {
            self.fit_keys(object, self.document.root, &bare_keys, inhabited)?;
        }
        if syntax == ArgumentSyntax::Tags {
            self.fit_parameters(&mut objects, inhabited)?;
        }
        Ok(objects)
    }

    fn source(&self, id: SetId) -> &'a Value {
        self.sets[id].source.unwrap_or(self.document.root)
    }

    fn inhabited_shapes(&self, id: SetId, inhabited: &[bool]) -> Vec<&Shape<'a>> {
        let shapes = self.sets[id].variants.iter().map(|variant| &variant.shape);
        shapes.filter(|shape| shape.is_inhabited(inhabited)).collect()
    }

    /// Leaves `object` with only the keys that are among the `bare_keys`.
    fn fit_keys(&mut self, object: &mut Object, source: &Value, bare_keys: &Regex, inhabited: &[bool]) -> Result<()> {
        for property in take(&mut object.properties).into_iter().filter(|property| inhabited[property.value]) {
            if self.matches(bare_keys, &property.name)? {
                object.properties.push(property);
            } else {
                self.skip(source, unwritable_key(&property.name))?;
                object.count = Count::default();
            }
        }
        for (keys, value) in take(&mut object.others).into_iter().filter(|&(_, value)| inhabited[value]) {
            let keys = keys.and(bare_keys.clone());
            if self.solver.is_empty(&keys, self.budget)? == Some(false) {
                object.others.push((keys, value));
            } else {
                self.skip(
                    source,
                    "some of its keys cannot be written in this model's tool calls, which have no quotes",
                )?;
                object.count = Count::default();
            }
        }
        Ok(())
    }

    /// Gives each parameter a set of its own, whose strings can stand between tags.
    fn fit_parameters(&mut self, objects: &mut [Object<'a>], inhabited: &mut Vec<bool>) -> Result<()> {
        // A parser types a value by its key, before it can know which of the objects the arguments are.
        let mut sets_of_key: HashMap<String, Vec<SetId>> = HashMap::new();
        for property in objects.iter().flat_map(|object| &object.properties) {
            sets_of_key.entry(property.name.clone()).or_default().push(property.value);
        }
        for object in objects {
            for property in &mut object.properties {
                property.value = self.fit_parameter(property.value, &sets_of_key[&property.name], inhabited)?;
            }
            for (_, value) in &mut object.others {
                *value = self.fit_parameter(*value, &[*value], inhabited)?;
            }
        }
        Ok(())
    }

    /// A copy of the set `id` without the strings that would be read as a value of a type that the `rivals` have.
    fn fit_parameter(&mut self, id: SetId, rivals: &[SetId], inhabited: &mut Vec<bool>) -> Result<SetId> {
        self.budget.spend(rivals.iter().map(|&rival| self.sets[rival].variants.len()).sum())?;
        let (mut strings, mut shapes) = (Vec::new(), Vec::new());
        for shape in self.inhabited_shapes(id, inhabited) {
            match shape {
                Shape::String(texts) => strings.push(texts.clone()),
                other => shapes.push(other.clone()),
            }
        }
        // Any text covers the other types too, but it does not hold them to their schemas.
        let has_nothing_to_enforce = self.options.lenient || (id == ANYTHING && rivals.len() == 1);
        if has_nothing_to_enforce && strings.iter().any(Regex::is_any_text) {
            shapes = vec![Shape::String(Regex::any_text())];
        } else if !strings.is_empty() {
            let rivals = rivals.iter().flat_map(|&rival| self.inhabited_shapes(rival, inhabited));
            let strings = Regex::any_of(strings).except(texts_read_as(rivals));
            let writable = strings.clone().except(texts_with_end_tag());
            let is_unconstrained = strings.is_any_text();
            match if is_unconstrained { Some(false) } else { self.solver.is_empty(&writable, self.budget)? } {
                Some(false) => shapes.push(Shape::String(strings)),
                Some(true) if !shapes.is_empty() => {}
                is_empty => {
                    let cause = match is_empty {
                        Some(_) => format!("they would read as another type, or have a line with {}", END_TAG.trim()),
                        None => "their keywords are too complex".to_owned(),
                    };
                    let cause = format!("its strings cannot be written in this model's tool calls, because {cause}");
                    self.skip(self.source(id), cause)?;
                    shapes = vec![Shape::String(Regex::any_text())];
                }
            }
        }
        self.budget.spend(shapes.iter().map(|shape| 1 + shape.width()).sum())?;
        let variants = shapes.into_iter().map(|shape| Variant { shape, one_of: Vec::new() }).collect();
        self.sets.push(ValueSet { source: self.sets[id].source, variants });
        inhabited.push(true);
        Ok(self.sets.len() - 1)
    }
}

/// The raw texts that would be taken for a value of the same type as one of `shapes`, other than a string.
///
/// The lexer has to choose between a string and a rule at their first character, so a rule claims all that begin like it.
fn texts_read_as<'s, 'a: 's>(shapes: impl Iterator<Item = &'s Shape<'a>>) -> Regex {
    let (mut wholes, mut prefixes) = (BTreeSet::new(), BTreeSet::new());
    for shape in shapes {
        match shape {
            Shape::Null => wholes.insert("null|None"),
            Shape::Boolean(_) => wholes.insert("true|True|false|False"),
            Shape::Number(numbers) if numbers.multiples.is_some() => prefixes.insert(r"[-\d]"),
            Shape::Number(_) => wholes.insert(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?"),
            Shape::Array(_) => prefixes.insert(r"\["),
            Shape::Object(_) => prefixes.insert(r"\{"),
            Shape::String(_) => continue,
        };
    }
    let space = r"[ \t\n\r\x0C]*";
    let parse = |pattern: String| Regex::full_match(&pattern).expect("the pattern is valid");
    let wholes = wholes.iter().map(|whole| parse(format!("{space}(?:{whole}){space}")));
    let prefixes = prefixes.iter().map(|prefix| parse(format!("{space}{prefix}")).as_excluded_prefix());
    Regex::any_of(wholes.chain(prefixes))
}
