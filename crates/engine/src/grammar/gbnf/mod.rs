//! GBNF, the grammar format of llama.cpp, which vLLM calls EBNF.
//!
//! GBNF has no lexer, and Lark's never backtracks: as two terminals, `[a-z]+ "s"` would match nothing. So a grammar is
//! either one terminal, if it has no recursion, or else rules whose terminals are single characters.

mod parser;

use rekindle_models::Tokenizer;

use self::parser::{Atom, Item, Rule};
use super::budget::{too_large, unusable};
use super::lark::{Lark, literal, repeat};
use super::lark_source::{MAX_DEPTH, MAX_RULE_SYMBOLS};
use crate::Result;

/// With a terminal for each character, the parser works on every prefix of every token of the vocabulary.
const ITEMS_PER_MASK: usize = 1_000_000;
/// Each item is compared with all in its row, so a grammar with many alternatives is allowed fewer.
const COMPARISONS_PER_MASK: usize = 2_000_000_000;
/// How many rules deep a choice among single characters is recognized.
const CHARACTER_ROUNDS: usize = 8;

/// Whether the first rule is defined with `::=`.
pub fn is_gbnf(source: &str) -> bool {
    parser::starts_with_rule(source)
}

/// Defines the grammar in `lark`, and returns the name of its root.
pub fn translate(source: &str, tokenizer: &Tokenizer, lark: &mut Lark) -> Result<String> {
    lark.budget.spend(source.len())?;
    let rules = parser::parse(source, tokenizer).map_err(unusable)?;
    let has_tokens = rules.iter().flatten().flatten().any(|item| matches!(item.atom, Atom::Tokens(_)));
    let mut names = vec![String::new(); rules.len()];
    match dependencies_first(&rules).filter(|_| !has_tokens) {
        Some(order) => {
            for index in order {
                names[index] = lark.terminal(body(&rules[index], &names, literal))?;
            }
        }
        None => define_by_character(rules, &mut names, lark)?,
    }
    Ok(names.swap_remove(parser::ROOT))
}

fn define_by_character(rules: Vec<Rule>, names: &mut [String], lark: &mut Lark) -> Result<()> {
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
                (names[index], is_character[index]) = (lark.terminal(body(rule, names, literal))?, true);
            }
        }
    }
    for name in names.iter_mut().filter(|name| name.is_empty()) {
        *name = lark.rule_name();
    }

    let size: usize = rules.iter().flatten().map(|sequence| 1 + sequence.len()).sum();
    if size > MAX_RULE_SYMBOLS {
        return Err(too_large());
    }
    lark.allow_items_per_mask(ITEMS_PER_MASK.min(COMPARISONS_PER_MASK / size));
    let by_character = |text: &str| match text {
        "" => literal(""),
        _ => text.chars().map(|character| literal(&character.to_string())).collect::<Vec<_>>().join(" "),
    };
    for (index, rule) in rules.into_iter().enumerate().filter(|&(index, _)| !is_character[index]) {
        let (single, longer): (Rule, Rule) = rule.into_iter().partition(|items| matches_one(items, &is_character));
        let mut bodies = vec![body(&longer, names, by_character)];
        if !single.is_empty() {
            bodies.push(lark.terminal(body(&single, names, literal))?);
        }
        bodies.retain(|body| !body.is_empty());
        lark.define(&names[index], &bodies.join(" | "))?;
    }
    Ok(())
}

fn body(rule: &Rule, names: &[String], spell: impl Fn(&str) -> String) -> String {
    let item = |item: &Item| {
        let atom = match &item.atom {
            Atom::Text(text) => spell(text),
            Atom::Class(class) => format!("/{class}/"),
            Atom::Tokens(tokens) => format!("<[{tokens}]>"),
            Atom::Rule(index) => names[*index].clone(),
        };
        item.repeats.map_or_else(|| atom.clone(), |(min, max)| repeat(&format!("({atom})"), min, max))
    };
    let sequence = |items: &Vec<Item>| match &items[..] {
        [] => literal(""),
        items => items.iter().map(item).collect::<Vec<_>>().join(" "),
    };
    rule.iter().map(sequence).collect::<Vec<_>>().join(" | ")
}

/// The rules that the root depends on, each after those that it refers to. `None` if one of them is recursive, or
/// if they are nested too deeply for one terminal.
fn dependencies_first(rules: &[Rule]) -> Option<Vec<usize>> {
    let references = |index: usize| {
        let items = rules[index].iter().flatten();
        items.filter_map(|item| if let Atom::Rule(index) = item.atom { Some(index) } else { None })
    };
    let (mut begun, mut finished) = (vec![false; rules.len()], vec![false; rules.len()]);
    let (mut order, mut path) = (Vec::new(), vec![(parser::ROOT, references(parser::ROOT))]);
    let mut depths = vec![0; rules.len()];
    begun[parser::ROOT] = true;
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
    (depths[parser::ROOT] <= MAX_DEPTH).then_some(order)
}
