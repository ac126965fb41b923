//! Writes value sets as Lark rules.

use std::collections::HashSet;

use super::members::Members;
use super::options::{JsonOptions, whitespace};
use super::shape::{Array, Count, Object, SetId, Shape, ValueSet};
use crate::Result;
use crate::grammar::lark::{Lark, literal, repeat};
use crate::grammar::regex::{Escapes, Regex, Spelling};
use crate::grammar::syntax::ArgumentSyntax;

/// What may stand between two pieces of JSON. It allows indentation, but a reply cannot run on in it.
const WHITESPACE: &str = r" |\n[ \t]{0,40}";

/// Writes a member of an object, given its keys and its values.
type WriteMember<'a> = fn(&mut Writer<'a>, &Regex, SetId) -> Result<String>;

pub struct Writer<'a> {
    pub lark: &'a mut Lark,
    pub sets: &'a [ValueSet<'a>],
    inhabited: &'a [bool],
    any_order: bool,
    pub syntax: ArgumentSyntax,
    pub punctuation: Punctuation,
    /// The rule of each set that has been referred to.
    names: Vec<Option<String>>,
    unwritten: Vec<(SetId, String)>,
}

/// Terminals that include the whitespace beside them.
pub struct Punctuation {
    comma: String,
    colon: String,
    pub braces: [String; 2],
    brackets: [String; 2],
}

impl Punctuation {
    fn new(lark: &mut Lark, options: &JsonOptions, syntax: ArgumentSyntax) -> Result<Self> {
        if let Some(separators) = syntax.separators() {
            let [comma, colon] = separators.map(literal);
            return Ok(Self { comma, colon, braces: ["{", "}"].map(literal), brackets: ["[", "]"].map(literal) });
        }
        let space = whitespace(options.whitespace.as_deref().unwrap_or(WHITESPACE), &mut lark.budget)?;
        let space = lark.regex(&space.optional(), Spelling::Raw)?;
        let mut pair = |open: char, close: char| -> Result<[String; 2]> {
            Ok([lark.terminal(format!(r#""{open}" {space}"#))?, lark.terminal(format!(r#"{space} "{close}""#))?])
        };
        Ok(Self {
            braces: pair('{', '}')?,
            brackets: pair('[', ']')?,
            comma: lark.terminal(format!(r#"{space} "," {space}"#))?,
            colon: lark.terminal(format!(r#"{space} ":" {space}"#))?,
        })
    }
}

impl<'a> Writer<'a> {
    pub fn new(
        lark: &'a mut Lark,
        sets: &'a [ValueSet],
        inhabited: &'a [bool],
        options: &JsonOptions,
        syntax: ArgumentSyntax,
    ) -> Result<Self> {
        let punctuation = Punctuation::new(lark, options, syntax)?;
        let (names, unwritten) = (vec![None; sets.len()], Vec::new());
        Ok(Self { lark, sets, inhabited, any_order: options.any_order, syntax, punctuation, names, unwritten })
    }

    /// Defines the rules of `root` and of all that it refers to, and returns its name.
    pub fn write(mut self, root: SetId) -> Result<String> {
        let root = self.refer_to(root)?;
        self.finish().map(|()| root)
    }

    /// Defines the rules that have been referred to.
    pub fn finish(mut self) -> Result<()> {
        while let Some((id, name)) = self.unwritten.pop() {
            let body = self.alternatives(id)?;
            self.lark.define(&name, &body)?;
        }
        Ok(())
    }

    pub fn refer_to(&mut self, id: SetId) -> Result<String> {
        if let Some(name) = &self.names[id] {
            return Ok(name.clone());
        }
        let name = if self.sets[id].variants.iter().all(|variant| self.is_terminal(&variant.shape)) {
            self.alternatives(id)?
        } else {
            let name = self.lark.rule_name();
            self.unwritten.push((id, name.clone()));
            name
        };
        Ok(self.names[id].insert(name).clone())
    }

    fn alternatives(&mut self, id: SetId) -> Result<String> {
        let (mut terminals, mut rules, mut raw_strings) = (Vec::new(), Vec::new(), Vec::new());
        for variant in self.sets[id].variants.iter().filter(|variant| variant.shape.is_inhabited(self.inhabited)) {
            match &variant.shape {
                shape if self.is_terminal(shape) => terminals.push(self.shape(shape)?),
                Shape::String(texts) => raw_strings.push(texts.clone()),
                shape => rules.push(self.shape(shape)?),
            }
        }
        // As one terminal, an enum of any length is a single item to the parser.
        if !raw_strings.is_empty() {
            rules.push(self.shape(&Shape::String(Regex::any_of(raw_strings)))?);
        }
        if !terminals.is_empty() {
            rules.push(self.lark.terminal(terminals.join(" | "))?);
        }
        self.lark.allow_alternatives(rules.len());
        Ok(rules.join(" | "))
    }

    pub fn is_terminal(&self, shape: &Shape) -> bool {
        match shape {
            Shape::Null | Shape::Boolean(_) => true,
            Shape::Number(numbers) => numbers.multiples.is_none(),
            // A terminal cannot have a token in it.
            Shape::String(_) => !matches!(self.syntax, ArgumentSyntax::Delimited { .. }),
            Shape::Array(_) | Shape::Object(_) => false,
        }
    }

    pub fn shape(&mut self, shape: &Shape) -> Result<String> {
        match shape {
            Shape::Null => self.word(self.syntax, None),
            Shape::Boolean(value) => self.word(self.syntax, Some(*value)),
            Shape::Number(numbers) => match &numbers.multiples {
                Some(schema) => {
                    let multiple = self.lark.rule(&format!("%json {schema}"))?;
                    match numbers.padding() {
                        Some(padding) => Ok(format!("{multiple} {}?", self.lark.regex(&padding, Spelling::Raw)?)),
                        None => Ok(multiple),
                    }
                }
                None => self.lark.regex(&numbers.numerals(), Spelling::Raw),
            },
            Shape::String(regex) => match self.syntax {
                ArgumentSyntax::Delimited { quote } => {
                    Ok(format!("<[{quote}]> {} <[{quote}]>", self.lark.regex(regex, Spelling::Raw)?))
                }
                _ => self.lark.quoted(regex, self.syntax.quotes(), Escapes::Value),
            },
            Shape::Array(array) => {
                let items = if array.unique.is_some() { self.distinct_items(array)? } else { self.items(array)? };
                Ok(format!("{} {items}", self.punctuation.brackets[0]))
            }
            Shape::Object(object) => self.object(object),
        }
    }

    /// A boolean, or null for `None`.
    pub fn word(&mut self, syntax: ArgumentSyntax, value: Option<bool>) -> Result<String> {
        self.lark.terminal(syntax.words(value).iter().copied().map(literal).collect::<Vec<_>>().join(" | "))
    }

    /// The items of an array, and its closing bracket.
    fn items(&mut self, array: &Array) -> Result<String> {
        let count = array.possible_count(self.inhabited);
        let prefix = &array.prefix[..count.max.map_or(array.prefix.len(), |max| array.prefix.len().min(max as usize))];
        let comma = self.punctuation.comma.clone();
        // The items from some index on, built from the last index to the first.
        let mut items = None;
        if count.less(prefix.len()).max != Some(0) {
            let item = self.refer_to(array.rest)?;
            items = Some(list(&item, &comma, count.less(prefix.len())));
        }
        for (index, &item) in prefix.iter().enumerate().rev() {
            let may_end = if index as u64 + 1 >= count.min { "?" } else { "" };
            let later = items.map(|later| format!(" ({comma} {later}){may_end}")).unwrap_or_default();
            let body = self.refer_to(item)? + &later;
            items = Some(self.lark.rule(&body)?);
        }
        Ok(closed(items, count, &self.punctuation.brackets[1]))
    }

    fn distinct_items(&mut self, array: &Array) -> Result<String> {
        let (mut listed, mut seen) = (Vec::new(), HashSet::new());
        for variant in self.sets[array.rest].variants.iter().filter(|variant| seen.insert(variant.shape.constant())) {
            listed.push((self.shape(&variant.shape)?, false));
        }
        let Punctuation { comma, brackets: [_, close], .. } = &self.punctuation;
        Members { listed, other: None, count: array.count, any_order: true, comma, close }.write(self.lark)
    }

    pub fn object(&mut self, object: &Object) -> Result<String> {
        let (comma, [open, close]) = (self.punctuation.comma.clone(), self.punctuation.braces.clone());
        Ok(format!("{open} {}", self.members(object, Self::member, &comma, &close)?))
    }

    /// The members of an object with a `comma` between them, and then `close`.
    pub fn members(&mut self, object: &Object, member: WriteMember<'a>, comma: &str, close: &str) -> Result<String> {
        let mut listed = Vec::new();
        for property in object.properties.iter().filter(|property| self.inhabited[property.value]) {
            listed.push((member(self, &Regex::literal(&property.name), property.value)?, property.is_needed()));
        }
        let mut others = Vec::new();
        for (keys, value) in object.others.iter().filter(|(_, value)| self.inhabited[*value]) {
            others.push(member(self, keys, *value)?);
        }
        let other = (!others.is_empty()).then(|| self.lark.rule(&others.join(" | "))).transpose()?;

        if listed.is_empty() {
            let other = other.filter(|_| object.count.max != Some(0));
            return Ok(closed(other.map(|other| list(&other, comma, object.count)), object.count, close));
        }
        let has_one_order = !self.any_order || listed.len() == 1;
        if other.is_none() && has_one_order && listed.iter().all(|(_, required)| *required) {
            let members: Vec<String> = listed.into_iter().map(|(member, _)| member).collect();
            return Ok(format!("{} {close}", members.join(&format!(" {comma} "))));
        }
        Members { listed, other, count: object.count, any_order: self.any_order, comma, close }.write(self.lark)
    }

    fn member(&mut self, keys: &Regex, value: SetId) -> Result<String> {
        Ok(format!("{} {}", self.key(keys)?, self.refer_to(value)?))
    }

    /// One of `keys`, and its colon.
    pub fn key(&mut self, keys: &Regex) -> Result<String> {
        let escapes = if keys.is_any_text() { Escapes::Value } else { Escapes::Key };
        let key = match self.syntax {
            ArgumentSyntax::Delimited { .. } => self.lark.regex(keys, Spelling::Raw)?,
            _ => self.lark.quoted(keys, self.syntax.quotes(), escapes)?,
        };
        Ok(format!("{key} {}", self.punctuation.colon))
    }
}

/// At least one `item`, and as many as `count` allows, with a `comma` between them.
fn list(item: &str, comma: &str, count: Count) -> String {
    let Count { min, max } = count.less(1);
    format!("{item} {}", repeat(&format!("({comma} {item})"), min, max))
}

/// The `entries`, which may be left out if `count` allows none, and a closing bracket.
fn closed(entries: Option<String>, count: Count, close: &str) -> String {
    match entries {
        Some(entries) if count.min == 0 => format!("({entries})? {close}"),
        Some(entries) => format!("{entries} {close}"),
        None => close.to_owned(),
    }
}
