//! A schema with its references and combinators resolved: a graph of value sets, each a union of plain shapes.

use serde_json::Value;

use super::number_set::Numbers;
use crate::grammar::regex::Regex;

/// The index of a [`ValueSet`].
pub type SetId = usize;
/// The set of all JSON values.
pub const ANYTHING: SetId = 0;

#[derive(Default)]
pub struct ValueSet<'a> {
    /// The schema to name if nothing matches it.
    pub source: Option<&'a Value>,
    pub variants: Vec<Variant<'a>>,
}

pub struct Variant<'a> {
    pub shape: Shape<'a>,
    /// Each `oneOf` on the way to this shape, and the index of the branch that was taken.
    pub one_of: Vec<(&'a Value, usize)>,
}

#[derive(Clone)]
pub enum Shape<'a> {
    Null,
    Boolean(bool),
    Number(Numbers),
    String(Regex),
    Array(Array<'a>),
    Object(Object<'a>),
}

#[derive(Clone)]
pub struct Array<'a> {
    pub prefix: Vec<SetId>,
    /// The items after the prefix.
    pub rest: SetId,
    pub count: Count,
    /// The `uniqueItems` that asks for it.
    pub unique: Option<&'a Value>,
}

#[derive(Clone)]
pub struct Object<'a> {
    pub properties: Vec<Property>,
    /// The keys that are not listed, in disjoint groups, and their values.
    pub others: Vec<(Regex, SetId)>,
    pub count: Count,
    /// The `minProperties` or `maxProperties` that bounds the count.
    pub count_source: Option<&'a Value>,
}

#[derive(Clone)]
pub struct Property {
    pub name: String,
    pub value: SetId,
    pub required: bool,
    /// It tells the branches of a `oneOf` apart, so a reply has it even if the schema does not require it.
    pub discriminates: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Count {
    pub min: u64,
    pub max: Option<u64>,
}

impl Count {
    pub fn exactly(count: usize) -> Self {
        Self { min: count as u64, max: Some(count as u64) }
    }

    pub fn and(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    pub fn at_most(self, max: usize) -> Self {
        self.and(Self { min: 0, max: Some(max as u64) })
    }

    pub fn is_empty(self) -> bool {
        self.max.is_some_and(|max| max < self.min)
    }

    /// What is left after `taken`.
    pub fn less(self, taken: usize) -> Self {
        Self { min: self.min.saturating_sub(taken as u64), max: self.max.map(|max| max.saturating_sub(taken as u64)) }
    }
}

impl Shape<'_> {
    /// The JSON text of its value, if it is a single scalar.
    pub fn constant(&self) -> Option<String> {
        match self {
            Self::Null => Some("null".to_owned()),
            Self::Boolean(value) => Some(value.to_string()),
            Self::Number(numbers) => numbers.constant().map(ToString::to_string),
            Self::String(regex) => regex.as_literal().map(|text| Value::from(text).to_string()),
            Self::Array(_) | Self::Object(_) => None,
        }
    }

    /// How many sets it refers to, which measures the work of visiting it.
    pub fn width(&self) -> usize {
        match self {
            Self::Array(array) => array.prefix.len(),
            Self::Object(object) => object.properties.len() + object.others.len(),
            _ => 0,
        }
    }

    /// Whether some value has this shape, given which sets are `inhabited` by some value.
    pub fn is_inhabited(&self, inhabited: &[bool]) -> bool {
        match self {
            Self::Array(array) => !array.possible_count(inhabited).is_empty(),
            Self::Object(object) => object.is_inhabited(inhabited),
            _ => true,
        }
    }
}

impl Array<'_> {
    /// An array ends before the first item that nothing matches.
    pub fn possible_count(&self, inhabited: &[bool]) -> Count {
        let first_impossible = self.prefix.iter().chain([&self.rest]).position(|&item| !inhabited[item]);
        first_impossible.map_or(self.count, |index| self.count.at_most(index))
    }
}

impl Object<'_> {
    fn is_inhabited(&self, inhabited: &[bool]) -> bool {
        let mut needed = self.properties.iter().filter(|property| property.is_needed());
        let mut count = self.count.and(Count { min: needed.clone().count() as u64, max: None });
        if !self.others.iter().any(|&(_, value)| inhabited[value]) {
            count = count.at_most(self.properties.iter().filter(|property| inhabited[property.value]).count());
        }
        !count.is_empty() && needed.all(|property| inhabited[property.value])
    }
}

impl Property {
    pub fn is_needed(&self) -> bool {
        self.required || self.discriminates
    }
}
