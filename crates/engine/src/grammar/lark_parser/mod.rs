//! Parses a custom tool's Lark into a grammar over characters, which can then be spelled as the inside of a string.

mod common;
mod scanner;

use std::collections::HashMap;

use self::scanner::{Parsed, Scanner};
use super::budget::{Budget, unusable};
use super::context_free::{Atom, Item, ROOT, Rule};
use super::regex::{Node, Regex};
use crate::Result;

const MAX_NESTING: usize = 64;
/// The indices of the rule `start`, and of one whose alternatives are what `%ignore` names.
const START: usize = ROOT + 1;
const IGNORED: usize = ROOT + 2;

/// What Lark or `llguidance`'s variant of it has that is not carried over, by how it begins.
const UNSUPPORTED: [(&str, &str); 7] = [
    ("<", "a special token"),
    ("@", "a reference to another grammar"),
    ("&", "the operator &"),
    ("~", "the operator ~ for negation"),
    ("::", "a parametric rule"),
    ("{", "a template"),
    ("[", "an attribute of a rule, such as lazy,"),
];

pub fn parse(source: &str, budget: &mut Budget) -> Result<Vec<Rule>> {
    budget.spend(source.len())?;
    let mut parser = Parser {
        scanner: Scanner { rest: source },
        budget,
        rules: Vec::from([ROOT, START, IGNORED].map(|_| Rule::new())),
        indices: HashMap::from([("start", START)]),
        is_in_terminal: false,
    };
    if let Err(cause) = parser.statements() {
        // A pattern may have used up the budget, which has its own error.
        parser.budget.spend(0)?;
        let line = source[..source.len() - parser.scanner.rest.len()].matches('\n').count() + 1;
        return Err(unusable(format!("line {line}: {cause}")));
    }
    let Parser { mut rules, indices, .. } = parser;
    let undefined = indices.iter().filter(|&(_, &index)| rules[index].is_empty());
    if let Some((name, _)) = undefined.min_by_key(|&(_, index)| index) {
        return Err(unusable(format!("{name} is not defined")));
    }
    rules[ROOT] = vec![vec![once(Atom::Rule(START)), ignored()]];
    if rules[IGNORED].is_empty() {
        for sequence in rules.iter_mut().flatten() {
            sequence.retain(|item| !matches!(item.atom, Atom::Rule(IGNORED)));
        }
        rules[IGNORED] = vec![Vec::new()];
    }
    Ok(rules)
}

fn once(atom: Atom) -> Item {
    Item { atom, repeats: None }
}

/// What may stand before each terminal of a rule, and at the end of the text.
fn ignored() -> Item {
    Item { atom: Atom::Rule(IGNORED), repeats: Some((0, None)) }
}

fn is_terminal(name: &str) -> bool {
    name.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase())
}

struct Parser<'a> {
    scanner: Scanner<'a>,
    budget: &'a mut Budget,
    /// One that has been referred to but not defined has no alternatives.
    rules: Vec<Rule>,
    indices: HashMap<&'a str, usize>,
    /// Nothing is ignored between the parts of a terminal.
    is_in_terminal: bool,
}

impl<'a> Parser<'a> {
    fn statements(&mut self) -> Parsed<()> {
        self.scanner.skip_blank_lines();
        while !self.scanner.rest.is_empty() {
            if self.scanner.symbol("%ignore") {
                self.is_in_terminal = true;
                let alternatives = self.alternatives(0)?;
                self.rules[IGNORED].extend(alternatives);
            } else if self.scanner.symbol("%import") {
                self.import()?;
            } else {
                self.definition()?;
            }
            if !self.scanner.rest.is_empty() && !self.scanner.symbol("\n") {
                return Err(self.unexpected("the end of the line"));
            }
            self.scanner.skip_blank_lines();
        }
        Ok(())
    }

    fn definition(&mut self) -> Parsed<()> {
        // These marks and a priority only choose the parse tree.
        self.scanner.symbol("!");
        self.scanner.symbol("?");
        let name = self.scanner.name().map_err(|_| self.unexpected("a rule such as name: \"text\""))?;
        if self.scanner.symbol(".") {
            self.scanner.symbol("-");
            self.scanner.count().ok_or_else(|| self.scanner.expected("a priority"))?;
        }
        if self.scanner.rest.starts_with("::") || !self.scanner.symbol(":") {
            return Err(self.unexpected(":"));
        }
        self.is_in_terminal = is_terminal(name);
        let alternatives = self.alternatives(0)?;
        self.define(name, alternatives)
    }

    /// `common.NAME`, `common.NAME -> ALIAS` or `common (NAME, NAME)`.
    fn import(&mut self) -> Parsed<()> {
        if self.scanner.name() != Ok("common") {
            return Err("%import is supported only from common".to_owned());
        }
        if self.scanner.symbol(".") {
            let name = self.scanner.name()?;
            let alias = if self.scanner.symbol("->") { self.scanner.name()? } else { name };
            return self.import_as(name, alias);
        }
        self.scanner.expect("(")?;
        loop {
            let name = self.scanner.name()?;
            self.import_as(name, name)?;
            if !self.scanner.symbol(",") {
                return self.scanner.expect(")");
            }
        }
    }

    fn import_as(&mut self, name: &str, alias: &'a str) -> Parsed<()> {
        let pattern = common::pattern(name).ok_or_else(|| format!("common has no terminal {name}"))?;
        let item = self.pattern(&pattern)?;
        self.define(alias, vec![vec![item]])
    }

    fn define(&mut self, name: &'a str, alternatives: Rule) -> Parsed<()> {
        let index = self.index(name);
        let earlier = std::mem::replace(&mut self.rules[index], alternatives);
        if earlier.is_empty() { Ok(()) } else { Err(format!("{name} is defined twice")) }
    }

    fn alternatives(&mut self, nesting: usize) -> Parsed<Rule> {
        if nesting > MAX_NESTING {
            return Err(format!("groups are nested more than {MAX_NESTING} deep"));
        }
        let mut alternatives = vec![self.sequence(nesting)?];
        while self.scanner.bar() {
            alternatives.push(self.sequence(nesting)?);
        }
        Ok(alternatives)
    }

    fn sequence(&mut self, nesting: usize) -> Parsed<Vec<Item>> {
        let mut items = Vec::new();
        while !(self.scanner.rest.is_empty() || self.scanner.rest.starts_with(['|', ')', ']', '\n'])) {
            // An alias only names a node of the parse tree.
            if self.scanner.symbol("->") {
                self.scanner.name()?;
                break;
            }
            let (item, is_terminal) = self.atom(nesting)?;
            let mut atom = Vec::from_iter((is_terminal && !self.is_in_terminal).then(ignored));
            atom.push(item);
            match self.repeats()? {
                None => items.extend(atom),
                repeats => items.push(Item { atom: self.group(vec![atom]), repeats }),
            }
        }
        Ok(items)
    }

    /// Also returns whether it is a terminal.
    fn atom(&mut self, nesting: usize) -> Parsed<(Item, bool)> {
        for (open, close, repeats) in [("(", ")", None), ("[", "]", Some((0, Some(1))))] {
            if self.scanner.symbol(open) {
                let alternatives = self.alternatives(nesting + 1)?;
                self.scanner.expect(close)?;
                return Ok((Item { atom: self.group(alternatives), repeats }, false));
            }
        }
        if self.scanner.rest.starts_with('"') {
            return Ok((self.string()?, true));
        }
        if self.scanner.rest.starts_with('/') {
            let pattern = self.scanner.pattern()?;
            return Ok((self.pattern(&pattern)?, true));
        }
        let name = self.scanner.name().map_err(|_| self.unexpected("a string, a pattern, a name or a group"))?;
        Ok((once(Atom::Rule(self.index(name))), is_terminal(name)))
    }

    /// A string, or a range such as `"a".."z"`.
    fn string(&mut self) -> Parsed<Item> {
        let (text, ignores_case) = self.scanner.string()?;
        if self.scanner.symbol("..") {
            return match (text.parse::<char>(), self.scanner.string()?.0.parse::<char>()) {
                (Ok(first), Ok(last)) if first <= last => Ok(once(Atom::Class(Regex::range(first, last)))),
                _ => Err("a range must go from one character up to another".to_owned()),
            };
        }
        if ignores_case {
            self.pattern(&format!("(?i){}", fancy_regex::escape(&text)))
        } else {
            Ok(once(Atom::Text(text)))
        }
    }

    fn pattern(&mut self, pattern: &str) -> Parsed<Item> {
        let regex = Regex::lark_terminal(pattern)?;
        self.budget.spend(regex.size()).map_err(|error| error.to_string())?;
        Ok(self.expand(&regex))
    }

    fn expand(&mut self, regex: &Regex) -> Item {
        let mut all = |parts: &[Regex]| parts.iter().map(|part| self.expand(part)).collect::<Vec<_>>();
        let (alternatives, repeats) = match regex.node() {
            Node::Literal(text) => return once(Atom::Text(text.clone())),
            Node::Concat(parts) => (vec![all(parts)], None),
            Node::Or(parts) if !parts.is_empty() => (all(parts).into_iter().map(|item| vec![item]).collect(), None),
            Node::Repeat(item, min, max) => (vec![vec![self.expand(item)]], Some((*min, *max))),
            Node::Class(_) | Node::Or(_) => return once(Atom::Class(regex.clone())),
            Node::And(..) | Node::Except(..) | Node::AnyBytes => unreachable!("a terminal has no assertions"),
        };
        Item { atom: self.group(alternatives), repeats }
    }

    /// `*`, `+`, `?`, `~2`, `~2..5`, or counts in braces.
    fn repeats(&mut self) -> Parsed<Option<(u64, Option<u64>)>> {
        let scanner = &mut self.scanner;
        let start = scanner.rest;
        let (min, max) = if scanner.symbol("*") {
            (0, None)
        } else if scanner.symbol("+") {
            (1, None)
        } else if scanner.symbol("?") {
            (0, Some(1))
        } else if let Some(min) = scanner.symbol("~").then(|| scanner.count()).flatten() {
            let max = if scanner.symbol("..") { scanner.count() } else { Some(min) };
            (min, Some(max.ok_or_else(|| scanner.expected("a count"))?))
        } else if scanner.symbol("{") && scanner.rest.starts_with(|next: char| next == ',' || next.is_ascii_digit()) {
            let min = scanner.count().unwrap_or(0);
            let max = if scanner.symbol(",") { scanner.count() } else { Some(min) };
            scanner.expect("}")?;
            (min, max)
        } else {
            scanner.rest = start;
            return Ok(None);
        };
        if max.is_some_and(|max| max < min) {
            return Err("the most repeats are fewer than the least".to_owned());
        }
        Ok(Some((min, max)))
    }

    fn index(&mut self, name: &'a str) -> usize {
        *self.indices.entry(name).or_insert_with(|| {
            self.rules.push(Rule::new());
            self.rules.len() - 1
        })
    }

    fn group(&mut self, alternatives: Rule) -> Atom {
        self.rules.push(alternatives);
        Atom::Rule(self.rules.len() - 1)
    }

    /// Names what comes next if it is a feature that is not supported, and otherwise what was `expected`.
    fn unexpected(&self, expected: &str) -> String {
        let rest = self.scanner.rest;
        let directive = rest.strip_prefix('%').and_then(|rest| Scanner { rest }.name().ok());
        let feature = UNSUPPORTED.iter().find(|(start, _)| rest.starts_with(start)).map(|(_, name)| name.to_string());
        match directive.map(|name| format!("%{name}")).or(feature) {
            Some(feature) => format!("{feature} is not supported in a tool's grammar"),
            None => self.scanner.expected(expected),
        }
    }
}
