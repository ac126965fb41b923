//! Context-free grammars over characters, and their translation to Lark.
//!
//! Lark's lexer never backtracks: as two terminals, `[a-z]+ "s"` would match nothing. So a grammar is either one
//! terminal, if it has no recursion, or else rules whose terminals are single characters.

use std::collections::HashMap;

use super::budget::too_large;
use super::lark::{Lark, literal, repeat};
use super::lark_source::{MAX_DEPTH, MAX_RULE_SYMBOLS};
use super::regex::{Regex, Spelling};
use crate::Result;

/// The index of the rule that a text starts at.
pub const ROOT: usize = 0;
/// With a terminal for each character, the parser works on every prefix of every token of the vocabulary.
const ITEMS_PER_MASK: usize = 1_000_000;
/// Each item is compared with all in its row, so a grammar with many alternatives is allowed fewer.
const COMPARISONS_PER_MASK: usize = 2_000_000_000;
/// How many rules deep a choice among single characters is recognized.
const CHARACTER_ROUNDS: usize = 8;

/// Alternatives, each a sequence. A group in parentheses is a rule without a name.
pub type Rule = Vec<Vec<Item>>;

pub struct Item {
    pub atom: Atom,
    /// The least and the most times that it occurs, if not once.
    pub repeats: Option<(u64, Option<u64>)>,
}

pub enum Atom {
    Text(String),
    /// One character.
    Class(Regex),
    /// One token, as Lark lists ids between `<[` and `]>`.
    Tokens(String),
    Rule(usize),
}

/// The name that a grammar has in Lark.
pub enum Root {
    Terminal(String),
    /// Its terminals are single characters.
    Rule(String),
}

pub fn has_tokens(rules: &[Rule]) -> bool {
    rules.iter().flatten().flatten().any(|item| matches!(item.atom, Atom::Tokens(_)))
}

/// Defines the grammar in `lark`, with each character in that `spelling`.
pub fn define(rules: &[Rule], spelling: Spelling, lark: &mut Lark) -> Result<Root> {
    let mut writer = Writer { lark, spelling, names: vec![String::new(); rules.len()], classes: HashMap::new() };
    let Some(order) = dependencies_first(rules).filter(|_| !has_tokens(rules)) else {
        define_by_character(rules, &mut writer)?;
        return Ok(Root::Rule(writer.names.swap_remove(ROOT)));
    };
    for index in order {
        writer.names[index] = writer.terminal(&rules[index])?;
    }
    Ok(Root::Terminal(writer.names.swap_remove(ROOT)))
}

fn define_by_character(rules: &[Rule], writer: &mut Writer) -> Result<()> {
    // The parser can reuse its work between tokens whose characters match the same terminals. So alternatives of one
    // character each, such as `letter | digit`, become one terminal.
    let mut is_character = vec![false; rules.len()];
    let matches_one = |sequence: &Vec<Item>, is_character: &[bool]| match &sequence[..] {
        [Item { atom: Atom::Text(text), repeats: None }] => text.chars().count() == 1,
        [Item { atom: Atom::Class(_), repeats: None }] => true,
        [Item { atom: Atom::Rule(index), repeats: None }] => is_character[*index],
        _ => false,
    };
    for _ in 0..CHARACTER_ROUNDS {
        for (index, rule) in rules.iter().enumerate() {
            if !is_character[index] && rule.iter().all(|sequence| matches_one(sequence, &is_character)) {
                (writer.names[index], is_character[index]) = (writer.terminal(rule)?, true);
            }
        }
    }
    for name in writer.names.iter_mut().filter(|name| name.is_empty()) {
        *name = writer.lark.rule_name();
    }

    let size: usize = rules.iter().flatten().map(|sequence| 1 + sequence.len()).sum();
    if size > MAX_RULE_SYMBOLS {
        return Err(too_large());
    }
    writer.lark.allow_items_per_mask(ITEMS_PER_MASK.min(COMPARISONS_PER_MASK / size));
    for (index, rule) in rules.iter().enumerate().filter(|&(index, _)| !is_character[index]) {
        let (single, longer): (Vec<_>, Vec<_>) = rule.iter().partition(|items| matches_one(items, &is_character));
        let mut bodies = longer.into_iter().map(|items| writer.sequence(items, true)).collect::<Result<Vec<_>>>()?;
        if !single.is_empty() {
            bodies.push(writer.terminal(single)?);
        }
        writer.lark.define(&writer.names[index], &bodies.join(" | "))?;
    }
    Ok(())
}

struct Writer<'a> {
    lark: &'a mut Lark,
    spelling: Spelling,
    /// What each rule is called in Lark.
    names: Vec<String>,
    /// The terminal of each class. Spelling one such as `\w` with escapes takes more work than the budget counts.
    classes: HashMap<Regex, String>,
}

impl Writer<'_> {
    fn terminal<'r>(&mut self, alternatives: impl IntoIterator<Item = &'r Vec<Item>>) -> Result<String> {
        let bodies = alternatives.into_iter().map(|items| self.sequence(items, false)).collect::<Result<Vec<_>>>()?;
        self.lark.terminal(bodies.join(" | "))
    }

    fn class(&mut self, class: &Regex) -> Result<String> {
        if let Some(name) = self.classes.get(class) {
            return Ok(name.clone());
        }
        let name = self.lark.regex(class, self.spelling)?;
        self.classes.insert(class.clone(), name.clone());
        Ok(name)
    }

    fn sequence(&mut self, items: &[Item], by_character: bool) -> Result<String> {
        let mut parts = Vec::new();
        for item in items {
            let atom = match &item.atom {
                Atom::Text(text) if by_character => self.lark.characters(text, self.spelling)?,
                Atom::Text(text) => self.lark.text(text, self.spelling)?,
                Atom::Class(class) => self.class(class)?,
                Atom::Tokens(tokens) => format!("<[{tokens}]>"),
                Atom::Rule(index) => self.names[*index].clone(),
            };
            parts.push(item.repeats.map_or_else(|| atom.clone(), |(min, max)| repeat(&format!("({atom})"), min, max)));
        }
        Ok(if parts.is_empty() { literal("") } else { parts.join(" ") })
    }
}

/// The rules that the root depends on, each after those that it refers to. `None` if one of them is recursive, or
/// if they are nested too deeply for one terminal.
fn dependencies_first(rules: &[Rule]) -> Option<Vec<usize>> {
    let references = |index: usize| {
        let items = rules[index].iter().flatten();
        items.filter_map(|item| if let Atom::Rule(index) = item.atom { Some(index) } else { None })
    };
    let (mut begun, mut finished) = (vec![false; rules.len()], vec![false; rules.len()]);
    let (mut order, mut path) = (Vec::new(), vec![(ROOT, references(ROOT))]);
    let mut depths = vec![0; rules.len()];
    begun[ROOT] = true;
    while let Some((index, unvisited)) = path.last_mut() {
        match unvisited.find(|&next| !finished[next]) {
            Some(next) if begun[next] => return None,
            Some(next) => {
                begun[next] = true;
                path.push((next, references(next)));
            }
            None => {
                depths[*index] = 1 + references(*index).map(|inner| depths[inner]).max().unwrap_or(0);
                finished[*index] = true;
                order.push(*index);
                path.pop();
            }
        }
    }
    (depths[ROOT] <= MAX_DEPTH).then_some(order)
}
