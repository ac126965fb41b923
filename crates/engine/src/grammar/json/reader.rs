//! Reads a schema into value sets. Each set stands for several schemas that apply to one value at once.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::{fmt, ptr};

use serde_json::Value;

use super::document::Document;
use super::options::JsonOptions;
use super::shape::{ANYTHING, Array, Count, SetId, Shape, ValueSet, Variant};
use crate::grammar::budget::Budget;
use crate::grammar::regex::{Regex, Solver};
use crate::{Error, Result};

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
const STEPS_PER_SHAPE: usize = 8;

/// One condition on a value. Two are equal if they are the same place in the document.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    Schema(&'a Value),
    /// The value of a `const`, an entry of an `enum`, or a piece of either.
    Constant(&'a Value),
}

impl<'a> Part<'a> {
    pub const NOTHING: Self = Self::Schema(&Value::Bool(false));

    pub fn get(self, keyword: &str) -> Option<&'a Value> {
        match self {
            Self::Schema(schema) => schema.get(keyword),
            Self::Constant(_) => None,
        }
    }

    pub fn value(self) -> &'a Value {
        let (Self::Schema(value) | Self::Constant(value)) = self;
        value
    }
}

impl PartialEq for Part<'_> {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.value(), other.value()) && matches!(self, Self::Schema(_)) == matches!(other, Self::Schema(_))
    }
}

impl Eq for Part<'_> {}

impl Hash for Part<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        ptr::hash(self.value(), state);
    }
}

/// The values that `parts` have for a keyword.
pub fn keyword<'a>(parts: &[Part<'a>], name: &str) -> Vec<&'a Value> {
    parts.iter().filter_map(|part| part.get(name)).collect()
}

/// `'a` is the lifetime of the schema.
pub struct Reader<'a, 'b> {
    pub sets: Vec<ValueSet<'a>>,
    pub document: Document<'a>,
    pub options: &'b JsonOptions,
    pub budget: &'b mut Budget,
    pub solver: Solver,
    /// Patterns and formats that have been parsed, by their keyword and its value.
    pub patterns: HashMap<(&'static str, &'a str), Result<Regex, String>>,
    ids: HashMap<Vec<Part<'a>>, SetId>,
    /// The sets that have an id but no variants yet. A queue, unlike recursion, takes any depth of references.
    unread: Vec<(SetId, Vec<Part<'a>>)>,
}

impl<'a, 'b> Reader<'a, 'b> {
    pub fn new(schema: &'a Value, options: &'b JsonOptions, budget: &'b mut Budget) -> Result<Self> {
        Ok(Self {
            sets: vec![ValueSet::default()],
            document: Document::new(schema, budget)?,
            options,
            budget,
            solver: Solver::default(),
            patterns: HashMap::new(),
            ids: HashMap::from([(Vec::new(), ANYTHING)]),
            unread: vec![(ANYTHING, Vec::new())],
        })
    }

    /// Returns the set of the whole schema.
    pub fn read(&mut self) -> Result<SetId> {
        let root = self.set_of(vec![Part::Schema(self.document.root)])?;
        while let Some((id, parts)) = self.unread.pop() {
            for case in self.cases(&parts)? {
                for shape in self.shapes(&case.parts)? {
                    self.budget.spend(STEPS_PER_SHAPE + case.one_of.len())?;
                    self.sets[id].variants.push(Variant { shape, one_of: case.one_of.clone() });
                }
            }
        }
        Ok(root)
    }

    /// The set of the values that meet all of `parts`.
    pub fn set_of(&mut self, parts: Vec<Part<'a>>) -> Result<SetId> {
        self.budget.spend(1 + parts.len() * parts.len())?;
        let mut distinct = Vec::new();
        for part in parts {
            let part = self.without_indirection(part)?;
            if !part.allows_anything() && !distinct.contains(&part) {
                distinct.push(part);
            }
        }
        if let Some(&id) = self.ids.get(&distinct) {
            return Ok(id);
        }
        let id = self.sets.len();
        self.sets.push(ValueSet { source: distinct.first().map(|part| part.value()), variants: Vec::new() });
        self.ids.insert(distinct.clone(), id);
        self.unread.push((id, distinct));
        Ok(id)
    }

    /// Refuses the schema for the value `at`, unless the options say to skip what cannot be enforced.
    pub fn skip(&self, at: &Value, cause: impl fmt::Display) -> Result<()> {
        if self.options.lenient { Ok(()) } else { Err(self.refusal(at, cause)) }
    }

    pub fn refusal(&self, at: &Value, cause: impl fmt::Display) -> Error {
        Error::invalid("grammar", format!("cannot be used at {}: {cause}", self.document.path_of(at)))
    }

    /// The shapes of the values that meet `parts`, whose combinators have been expanded.
    fn shapes(&mut self, parts: &[Part<'a>]) -> Result<Vec<Shape<'a>>> {
        let types = self.types(parts)?;
        let mut shapes = Vec::new();
        for &name in &types {
            match name {
                "null" => shapes.push(Shape::Null),
                "boolean" => {
                    let excluded = |value: bool| {
                        parts.iter().any(|part| matches!(part, Part::Constant(Value::Bool(other)) if *other != value))
                    };
                    shapes.extend([true, false].into_iter().filter(|&value| !excluded(value)).map(Shape::Boolean));
                }
                "integer" if types.contains(&"number") => {}
                "integer" | "number" => shapes.extend(self.numbers(parts, name == "integer")?.map(Shape::Number)),
                "string" => shapes.extend(self.strings(parts)?.map(Shape::String)),
                "array" => shapes.push(Shape::Array(self.array(parts)?)),
                _ => shapes.push(Shape::Object(self.object(parts)?)),
            }
        }
        Ok(shapes)
    }

    pub fn types(&mut self, parts: &[Part<'a>]) -> Result<Vec<&'static str>> {
        let mut types = TYPES.to_vec();
        for &part in parts {
            let named: Vec<Option<&str>> = match (part, part.get("type")) {
                (Part::Constant(value), _) => vec![Some(type_of(value))],
                (_, Some(Value::Array(names))) => names.iter().map(Value::as_str).collect(),
                (_, Some(name)) => vec![name.as_str()],
                (_, None) => continue,
            };
            self.budget.spend(named.len())?;
            if named.iter().all(|name| name.is_some_and(|name| TYPES.contains(&name))) {
                let has = |name| named.contains(&Some(name));
                types.retain(|&name| has(name) || (name == "integer" && has("number")));
            } else {
                self.skip(&part.value()["type"], format_args!("a type must be one of {}", TYPES.join(", ")))?;
            }
        }
        Ok(types)
    }

    /// The bounds that a pair of keywords such as `minItems` and `maxItems` set.
    pub fn count(&self, parts: &[Part<'a>], min: &str, max: &str) -> Result<Count> {
        let mut count = Count::default();
        for (name, is_max) in [(min, false), (max, true)] {
            for value in keyword(parts, name) {
                match value.as_f64().filter(|bound| *bound >= 0.0 && bound.fract() == 0.0) {
                    Some(bound) if is_max => count = count.and(Count { min: 0, max: Some(bound as u64) }),
                    Some(bound) => count = count.and(Count { min: bound as u64, max: None }),
                    None => self.skip(value, "it must be a count")?,
                }
            }
        }
        Ok(count)
    }

    /// Skips the keywords that have no grammar, unless they ask for nothing.
    pub fn skip_unsupported(&self, parts: &[Part<'a>], names: &[&str]) -> Result<()> {
        for name in names {
            for value in keyword(parts, name) {
                let is_empty = value == &Value::Bool(true) || value.as_object().is_some_and(|map| map.is_empty());
                if !is_empty || *name == "contains" {
                    self.skip(value, format_args!("no grammar can enforce {name}; check it after the reply"))?;
                }
            }
        }
        Ok(())
    }

    fn array(&mut self, parts: &[Part<'a>]) -> Result<Array<'a>> {
        self.skip_unsupported(parts, &["contains", "unevaluatedItems"])?;
        let mut count = self.count(parts, "minItems", "maxItems")?;
        // What each part asks of the first items, and of those after them.
        let mut demands: Vec<(Vec<Part>, Option<Part>)> = Vec::new();
        for &part in parts {
            let (prefix, rest) = match (part, part.get("items")) {
                (Part::Constant(Value::Array(items)), _) => {
                    count = count.and(Count::exactly(items.len()));
                    demands.push((items.iter().map(Part::Constant).collect(), None));
                    continue;
                }
                // Tuples as they were written before draft 2020-12.
                (_, Some(items @ Value::Array(_))) => (Some(items), part.get("additionalItems")),
                (_, items) => (part.get("prefixItems"), items),
            };
            let prefix = prefix.map(|prefix| self.list(prefix)).transpose()?.flatten().unwrap_or_default();
            demands.push((prefix.iter().map(Part::Schema).collect(), rest.map(Part::Schema)));
        }
        let length = demands.iter().map(|(prefix, _)| prefix.len()).max().unwrap_or(0);
        let mut item = |index: usize| {
            self.budget.spend(demands.len())?;
            self.set_of(demands.iter().filter_map(|(prefix, rest)| prefix.get(index).copied().or(*rest)).collect())
        };
        let prefix = (0..length).map(&mut item).collect::<Result<_>>()?;
        let unique = keyword(parts, "uniqueItems").into_iter().find(|&unique| unique != &Value::Bool(false));
        Ok(Array { prefix, rest: item(length)?, count, unique })
    }

    /// The entries of a keyword whose value must be an array.
    pub fn list(&mut self, value: &'a Value) -> Result<Option<&'a [Value]>> {
        match value {
            Value::Array(entries) => self.budget.spend(entries.len()).map(|()| Some(&entries[..])),
            _ => self.skip(value, "it must be an array").map(|()| None),
        }
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
